"""Notices a server that refuses everything, and guesses the cure from what it says."""

import re
from collections.abc import Callable

from replay.run.shard.call import Call
from replay.run.shard.messages import Stop

_FIRST = 10

_CURES = (  # most specific first
    (r"^HTTP 40[13]", "Set OPENAI_API_KEY, or pass the key with --header."),
    (r"^HTTP 3", "Redirects are not followed: give that address as --url."),
    (r"ignore_eos|min_tokens", "Pass --no-force-length, or name the server's kind with --engine."),
    (r"context|too long|max.model.len", "Filter the trace: replay convert TRACE -o NEW --max-total-tokens N."),
    (r"max_completion_tokens", "Pass --engine openai, which sends max_completion_tokens."),
    (r"temperature", """Leave it out with --extra-body '{"temperature": null}'."""),
    (r"stream_options", """Leave it out with --extra-body '{"stream_options": null}'."""),
    (r"chat.template", "The model has no chat template: pass --endpoint completions."),
    (r"(?i)model", "Check --model."),
    (r"^HTTP 40[45]", "Check --url and --endpoint."),
    (r"^HTTP 4(00|22)", "If it refuses a field, pass --engine or --no-force-length, or null it in --extra-body."),
    (r"", "See the server's log; --wait S waits for one that is starting."),
)


def cure_for(error: str) -> str:
    return next(cure for pattern, cure in _CURES if re.search(pattern, error))


class Refusals:
    def __init__(self, scrub: Callable[[str], str]) -> None:
        self._scrub = scrub
        self._first: list[Call] = []

    def watch(self, call: Call) -> None:
        if len(self._first) < _FIRST:
            self._first.append(call)

    def verdict(self) -> Stop | None:
        """A reason to stop, if the first requests were all refused. Too much load (429) is a finding, not a refusal."""
        refused = sum(
            call.status in ("http_error", "connect_error") and call.http_status != 429 for call in self._first
        )
        if refused < _FIRST:
            return None
        error = self._first[0].error(self._scrub).rstrip(".")
        return Stop("refused", f"The first {_FIRST} requests were all refused: {error}. {cure_for(error)}")
