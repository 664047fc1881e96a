"""Block ids, by which logs name the fixed-size pieces of a prompt. Equal ids mean equal text."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import xxhash

from replay.compile.conversation import Part, Passage
from replay.compile.sources.advice import Cure, Refusal
from replay.compile.sources.values import BadRow, label, nested, shown

UNSHARED = "It has sessions but no block ids, so a turn shares no text with the turn before."


def block_ids(value: Any, tokens: int, block_tokens: int | None, *, all_named: bool = True) -> Sequence[int]:
    """A prompt's block ids. `all_named`: whether every full block must have one, which shows a wrong block size."""
    ids = nested(value, "block ids")
    if ids is None or ids == []:
        return ()
    if not isinstance(ids, list):
        raise BadRow(f"has {shown(ids)} as its block ids, which is not a list")
    if not block_tokens:
        raise Refusal("has block ids of an unknown size", _likely_size(tokens, len(ids)))
    # The last block is partial, and some logs give it no id.
    fewest = tokens // block_tokens if all_named else 0
    if not fewest <= len(ids) <= math.ceil(tokens / block_tokens):
        fault = f"has {len(ids)} block ids for {tokens:,} tokens, which does not fit blocks of {block_tokens}"
        raise BadRow(fault, _likely_size(tokens, len(ids)))
    try:
        return array("Q", ids)
    except (TypeError, OverflowError):
        return array("Q", [each if type(each) is int and 0 <= each < 2**64 else _number(each) for each in ids])


def message_of_length(tokens: int, ids: Sequence[int] = (), block_tokens: int = 0) -> Part:
    """A user's message that is to be generated: the blocks that have ids, and then text of its own."""
    named = min(tokens, len(ids) * block_tokens)
    passages = [Passage("blocks", named, [each % 2**62 for each in ids], block_tokens)] if named else []
    if named < tokens:
        passages.append(Passage("own", tokens - named))
    return Part("user", passages=passages)


def _likely_size(tokens: int, blocks: int) -> Cure:
    """The least power of two with which so many blocks hold the tokens."""
    least = max(math.ceil(tokens / blocks), 1)
    size = 1 << (least - 1).bit_length()
    return Cure("pass {}", {"block_tokens": size}, "or the size that its blocks have")


def _number(block_id: Any) -> int:
    if (name := label(block_id)) is None:
        raise BadRow("has an empty block id")
    return int(name) if name.isdecimal() and len(name) < 19 else xxhash.xxh3_64_intdigest(name.encode()) >> 2
