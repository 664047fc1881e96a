"""Checks what a log holds of each call against what it counted.

Loggers cut long texts, redact them, leave out the tools, or keep only the latest turn, each in a way of its own. None
of those ways is known here. The server counted the whole prompt, so any of them shows as a count that the logged text
cannot explain.
"""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

from replay.compile.conversation import Part, Tally
from replay.compile.sources.call import Call
from replay.compile.sources.dialects import begins_with_a_result, generated_text, instructions_in
from replay.compile.text.tokenizer import Tokenizer
from replay.compile.tools import CALLS, DEFINITIONS, tool_counts
from replay.trace.template import TEMPLATE_TOKENS, TOOLS_PREAMBLE_TOKENS

# A server also counts its chat template. The usual ones add a default system prompt of up to 32 tokens, and 4 tokens
# around each message.
_USUAL_TEMPLATE, _USUAL_MARKS = 32, 4
# Of a verbatim copy nothing can be missing, so the largest templates are allowed for. Those explain tools at length.
_LARGEST_MARKS = 12
# Two current tokenizers differ by about this share on the same text. An old one such as GPT-2's counts more.
_FEWER_SHARE, _MORE_SHARE = 0.1, 0.25
_CHARACTERS_A_TOKEN = 4  # of English, in any current tokenizer
# A reply's count is a placeholder, written before the reply was, if the text has over twice as many tokens and these.
_STRAY_REPLY_TOKENS = 8

_FROM_THE_TOTAL = "Calls whose logged total shows more output than its own count, such as reasoning, and is used: {}."
_FROM_THE_TEXT = "Calls whose logged reply is far longer than its count, so that its text is counted instead: {}."


class Size(NamedTuple):
    """Of some messages, in our tokens."""

    messages: int = 0
    text: int = 0  # recorded and generated
    generated: int = 0
    tools: int = 0
    reasoning: int = 0  # which only some templates put in the prompt
    media: int = 0  # messages with an image or the like, whose tokens we cannot count

    @property
    def tokens(self) -> int:
        return self.text + self.tools

    def plus(self, other: "Size") -> "Size":
        return Size(*[ours + theirs for ours, theirs in zip(self, other, strict=True)])


class Counts:
    """Our own counts of the text of some calls."""

    def __init__(self, calls: Sequence[Call], tokenizer: Tokenizer) -> None:
        checked = [call for call in calls if not call.is_exact]
        messages = (part for call in checked for part in (*(call.messages or ()), *call.reply))
        parts = list({id(part): part for part in messages}.values())
        for part, ids in zip(parts, tokenizer.encode(part.content or "" for part in parts), strict=True):
            part.ids = ids.tobytes()
        extras = {part.extra for part in parts if part.extra}
        self._tokenizer = tokenizer
        self._calls = tool_counts(extras, CALLS, tokenizer.encode)
        self._definitions = tool_counts({call.extra for call in checked if call.extra}, DEFINITIONS, tokenizer.encode)
        fields = {extra: json.loads(extra) for extra in extras}
        thoughts = tokenizer.encode(_reasoning_in(each) for each in fields.values())
        self._reasoning: dict[str | None, int] = dict(zip(fields, map(len, thoughts), strict=True))
        self._with_media = {extra for extra, each in fields.items() if _has_media(each)}

    def of_message(self, part: Part) -> Size:
        generated = sum(passage.tokens for passage in part.generated)
        tools, reasoning = self._calls.get(part.extra, 0), self._reasoning.get(part.extra, 0)
        return Size(1, part.tokens, generated, tools, reasoning, part.extra in self._with_media)

    def of_prompt(self, call: Call, messages: Sequence[Part]) -> Size:
        """With the call's tool definitions."""
        definitions = Size(tools=self._definitions.get(call.extra, 0))
        return Size(*map(sum, zip(definitions, *map(self.of_message, messages), strict=True)))

    def is_part(self, call: Call) -> bool:
        """Whether the messages that the log has for a call are not its whole prompt."""
        if call.messages is None or call.is_exact:
            return False
        return call.adds or not call.messages or falls_short(self.of_prompt(call, call.messages), call)

    def in_part(self, calls: Sequence[Call]) -> dict[Call, float]:
        """The calls whose prompt is logged only in part, each with the longest history that could be missing from it.

        Our count may be low only because the server's tokenizer is finer. How much finer is bounded by the size of
        the text, and by the call for which that model's count comes closest to ours.
        """
        ours = {
            call: self.of_prompt(call, call.messages).tokens for call in calls if call.messages and not call.is_exact
        }
        finest: dict[str | None, float] = {}
        for call, tokens in ours.items():
            if tokens and call.input_tokens:
                finest[call.tag] = min(finest.get(call.tag, math.inf), call.input_tokens / tokens)
        missing = {call: math.inf for call in calls if self.is_part(call)}
        for call in missing.keys() & ours.keys():
            if not call.adds:
                characters = sum(len(part.content or "") + len(part.extra or "") for part in call.messages or ())
                by_size = (characters + len(call.extra or "")) / _CHARACTERS_A_TOKEN
                held = min(by_size, ours[call] * finest.get(call.tag, 1))
                hidden = call.input_tokens - max(ours[call], held)
                # The earlier prompt has the same instructions and tools. Twice the rest, since that weight is rough.
                missing[call] = self.of_prompt(call, instructions_in(call.messages or ())).tokens + 2 * hidden
        return missing

    def settle_prompt(self, call: Call) -> None:
        """Sets aside messages that say less than the log's other accounts of the prompt."""
        if not call.messages or call.is_exact:
            return
        call.adds = call.adds or begins_with_a_result(call.messages)
        size = self.of_prompt(call, call.messages)
        # One mark in the place of every text, such as "redacted", would make all conversations look alike.
        is_one_mark = len(call.messages) > 1 and len({part.content for part in call.messages}) == 1
        if call.blocks and size.tokens < (1 - _FEWER_SHARE) * call.input_tokens:  # the ids give the reuse exactly
            call.messages, call.extra, call.adds = None, None, False
        elif is_one_mark and falls_short(size, call):
            call.messages = []

    def settle_replies(self, calls: Sequence[Call], tally: Tally) -> None:
        """Checks each reply's count against the logged total, and against the reply's text."""
        checked = [call for call in calls if call.generates and not call.is_exact]
        for call in checked:
            by_total = (call.total_tokens or 0) - call.input_tokens
            if call.input_tokens and by_total > (call.output_tokens or 0):
                if call.output_tokens is not None:
                    tally.remarks[_FROM_THE_TOTAL] += 1
                call.output_tokens = by_total
        with_text = [call for call in checked if call.reply and call.output_tokens is not None]
        for call, ids in zip(with_text, self._tokenizer.encode(map(reply_text, with_text)), strict=True):
            if len(ids) > 2 * (call.output_tokens or 0) + _STRAY_REPLY_TOKENS or (len(ids) and not call.output_tokens):
                tally.remarks[_FROM_THE_TEXT] += 1
                call.output_tokens = len(ids)


def allowance(size: Size, call: Call) -> float:
    """By how much the log's count may exceed ours, with nothing missing."""
    template = _USUAL_TEMPLATE + _USUAL_MARKS * size.messages
    if call.is_verbatim:
        template = TEMPLATE_TOKENS + _LARGEST_MARKS * size.messages + (TOOLS_PREAMBLE_TOKENS if size.tools else 0)
    return max(template, _FEWER_SHARE * call.input_tokens)


def falls_short(size: Size, call: Call) -> bool:
    return not size.media and call.input_tokens - size.tokens - size.reasoning > allowance(size, call)


def runs_over(size: Size, call: Call) -> bool:
    """Tools are left aside: providers write them more briefly than as the JSON that we count."""
    return size.text > (1 + _MORE_SHARE) * call.input_tokens + _USUAL_TEMPLATE


def reply_text(call: Call) -> str:
    return "\n".join(filter(None, map(generated_text, call.reply)))


def _reasoning_in(fields: dict[str, object]) -> str:
    reasoning = fields.get("reasoning_content") or fields.get("reasoning")
    return reasoning if isinstance(reasoning, str) else ""


def _has_media(fields: dict[str, object]) -> bool:
    content = fields.get("content")
    return isinstance(content, list) and not all("text" in each or "refusal" in each for each in content)
