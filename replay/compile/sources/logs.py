"""Reads rows of production logs: lengths and block ids, for which text will be generated."""

from typing import Any

import xxhash

from replay.compile.conversation import WITHOUT_OUTPUT, Conversation, Part, Passage, Skip, Turn
from replay.compile.sources.reading import Reading, Row
from replay.compile.sources.values import BadRow, column, count, is_blank, label, nested, shown
from replay.errors import InputError, setting


def read_log(row: Row, reading: Reading) -> Conversation:
    tokens = count(row.get("input_tokens"), "input length")
    traffic, output_tokens = reading.traffic, None
    if "output_tokens" in row and not (traffic.default_output_tokens and is_blank(row["output_tokens"])):
        output_tokens = count(row["output_tokens"], "output length")
    elif not (traffic.supplies_lengths or traffic.endpoint in WITHOUT_OUTPUT):
        raise BadRow(f"has no output length ({column('output_tokens')} or {setting('output_tokens')} supplies one)")
    if not tokens or (output_tokens == 0 and traffic.endpoint not in WITHOUT_OUTPUT):
        raise Skip("failed requests, with 0 input or output tokens")
    if not is_blank(images := row.get("images")) and count(images, "number of images"):
        reading.tally.remarks["Requests with images, whose prompts became text of the same length: {}."] += 1
    ids = block_list(row.get("blocks"), tokens, reading.block_tokens)
    name = label(row.get("chat", row.get("session")))
    parent = label(row["parent"]) if "parent" in row else name
    if name and not ids:
        reading.tally.say("It has sessions but no block ids, so a turn shares no text with the turn before.")
    prompt = Part("user", passages=_passages(tokens, ids, reading.block_tokens or 0))
    return Conversation([prompt], [Turn(1, output_tokens=output_tokens or 0)], name=name, parent=parent)


def block_list(value: Any, tokens: int, block_tokens: int | None, *, all_named: bool = True) -> list[Any]:
    """A prompt's block ids. `all_named`: whether every full block must have one, which shows a wrong block size."""
    ids = nested(value, "block ids")
    if ids is None or ids == []:
        return []
    if not isinstance(ids, list):
        raise BadRow(f"has {shown(ids)} as its block ids, which is not a list")
    if not block_tokens:
        raise InputError(f"has block ids of an unknown size. Pass {setting('block_tokens')}.")
    # The last block is partial, and some logs give it no id.
    if not (tokens // block_tokens if all_named else 0) <= len(ids) <= -(-tokens // block_tokens):
        raise BadRow(
            f"has {len(ids)} block ids for {tokens:,} tokens, which does not fit blocks of {block_tokens} "
            f"({setting('block_tokens')} sets their size)"
        )
    return ids


def block_numbers(ids: list[Any], limit: int) -> list[int]:
    """A number from 0 to below `limit` stands for itself, and any other id for its hash."""
    return [each if type(each) is int and 0 <= each < limit else _number(each) for each in ids]


def _passages(tokens: int, ids: list[Any], block_tokens: int) -> list[Passage]:
    named = min(tokens, len(ids) * block_tokens)
    passages = Passage("blocks", named, block_numbers(ids, 2**62), block_tokens), Passage("own", tokens - named)
    return [passage for passage in passages if passage.tokens]


def _number(block_id: Any) -> int:
    if (name := label(block_id)) is None:
        raise BadRow("has an empty block id")
    return int(name) if name.isdecimal() and len(name) < 19 else xxhash.xxh3_64_intdigest(name.encode()) >> 2
