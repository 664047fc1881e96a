"""Reads the traces of agents, and the logs that people keep of their own traffic. Its face is `STREAMS`.

A reader, one a file, gives each model call as a `LoggedCall`. `conversations` does the rest for them all: `chains`
finds which prompt continues which, and `graph` who made each call and what it waited for.
"""

from collections.abc import Callable, Iterator

from replay.compile.sources.agents import (
    claude_code,
    codex,
    dynamo,
    langfuse,
    litellm,
    mooncake,
    otel,
    recording,
    tracelab,
    weka,
)
from replay.compile.sources.agents.conversations import conversations
from replay.compile.sources.agents.logged import LoggedCall
from replay.compile.sources.reading import File, Reading, Record, StreamFormat

__all__ = ["STREAMS"]


def _log(
    name: str, recognises: Callable[[Record], bool], calls: Callable[[Iterator[File], Reading], Iterator[LoggedCall]]
) -> StreamFormat:
    return StreamFormat(name, recognises, lambda files, reading: conversations(calls(files, reading), reading))


STREAMS = (
    _log("recording", recording.recognises, recording.calls),
    _log("claude-code", claude_code.recognises, claude_code.calls),
    _log("codex", codex.recognises, codex.calls),
    _log("dynamo", dynamo.recognises, dynamo.calls),
    _log("litellm", litellm.recognises, litellm.calls),
    _log("langfuse", langfuse.recognises, langfuse.calls),
    _log("otel", otel.recognises, otel.calls),
    _log("tracelab", tracelab.recognises_rounds, tracelab.round_calls),
    _log("tracelab-csv", tracelab.recognises_table, tracelab.table_calls),
    StreamFormat("weka", weka.recognises, weka.read),
    StreamFormat("mooncake", mooncake.recognises, mooncake.read),
)
