"""Reads what users have (datasets, logs, our own traces) into conversations. Outsiders use only the names below."""

from replay.compile.sources.read import read_source
from replay.compile.sources.traces import is_counted, is_trace, tokenizer_of

__all__ = ["is_counted", "is_trace", "read_source", "tokenizer_of"]
