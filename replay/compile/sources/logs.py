"""Reads rows of production logs: lengths and block ids, for which text will be generated."""

from typing import Any

import xxhash

from replay.compile.conversation import Conversation, Part, Passage, Skip, Turn
from replay.compile.sources.reading import Reading, Row
from replay.compile.sources.values import BadRow, column, count, is_blank, label, nested, shown
from replay.errors import InputError, setting


def read_log(row: Row, reading: Reading) -> Conversation:
    tokens = count(row.get("input_tokens"), "input length")
    if "output_tokens" not in row and not reading.traffic.output_tokens:
        raise BadRow(f"has no output length ({column('output_tokens')} or {setting('output_tokens')} supplies one)")
    output_tokens = count(row.get("output_tokens", 1), "output length")
    if not (tokens and output_tokens):
        raise Skip("failed requests, with 0 input or output tokens")
    if not is_blank(images := row.get("images")) and count(images, "number of images"):
        reading.tally.remarks["Requests with images, whose prompts became text of the same length: {}."] += 1
    passages = _passages(tokens, nested(row.get("blocks"), "block ids"), reading.block_tokens)
    turn = Turn(stop=1, output_tokens=output_tokens if "output_tokens" in row else 0)
    name = label(row.get("chat", row.get("session")))
    parent = label(row["parent"]) if "parent" in row else name
    return Conversation([Part("user", passages=passages)], [turn], name=name, parent=parent)


def _passages(tokens: int, ids: Any, block_tokens: int | None) -> list[Passage]:
    if ids is None or ids == []:
        return [Passage("own", tokens)]
    if not isinstance(ids, list):
        raise BadRow(f"has {shown(ids)} as its block ids, which is not a list")
    if block_tokens is None:
        raise InputError(f"has block ids of an unknown size. Pass {setting('block_tokens')}.")
    # The last block is partial, and some logs give it no id.
    if not tokens // block_tokens <= len(ids) <= -(-tokens // block_tokens):
        raise BadRow(
            f"has {len(ids)} block ids for {tokens:,} tokens, which does not fit blocks of {block_tokens} "
            f"({setting('block_tokens')} sets their size)"
        )
    numbers = [each if type(each) is int and 0 <= each < 2**62 else _number(each) for each in ids]
    named = min(tokens, len(ids) * block_tokens)
    rest = [Passage("own", tokens - named)] if tokens > named else []
    return [Passage("blocks", named, numbers, block_tokens), *rest]


def _number(block_id: Any) -> int:
    if (name := label(block_id)) is None:
        raise BadRow("has an empty block id")
    return int(name) if name.isdecimal() and len(name) < 19 else xxhash.xxh3_64_intdigest(name.encode()) >> 2
