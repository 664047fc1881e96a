"""Replaces all that was recorded by generated text of the same lengths, which prompts share as they did before.

The new text depends on where prompts part from each other, and never on what they say, so no guess can be checked.
"""

import functools
import json
import re
from collections import defaultdict
from typing import Any

from replay.compile.conversation import NO_PART, Conversation, Part, Passage, Tally
from replay.compile.draws import Stream
from replay.compile.prefixes import PrefixTree, TreePlace
from replay.compile.recipe import Traffic
from replay.compile.text.generator import Words, despite_broken_rule, write_text
from replay.compile.tools import CALLS, DEFINITIONS, as_prompt_text, tools_in

_ROLES = ("user", "assistant", "system", "developer", "tool", "function")
_NUMBERS = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "dimensions", "top_n")
_REASONING = ("reasoning_content", "reasoning")
_CARRIED = {*_NUMBERS, *_REASONING, *DEFINITIONS, *CALLS, "tool_call_id", "content"}
# The words of a stand-in, after its first, in the JSON of a tool, of a call, and of reasoning.
_IN_TOOLS = r'"description":"|\\"a\\":\\"'
_COUNTED_WORDS = re.compile(rf"({_IN_TOOLS})[a-z]+((?: [a-z]+)*)")
_ALL_WORDS = re.compile(rf'((?:{_IN_TOOLS}|"reasoning(?:_content)?":")[a-z]+)((?: [a-z]+)*)')
_WHAT_SHOWS = (
    "All text, tools and names were replaced. Lengths, roles, times, the graph and which prompts share a start still "
    "show, and so do the tokenizer and sampling settings. Speculative decoding behaves differently on generated text."
)


@functools.lru_cache(16)
def stand_in_tokens(extra: str | None) -> int:
    """How many of the tool tokens of an anonymized message or request `shorten_stand_ins` can take away."""
    return sum(words.count(" ") for _, words in _COUNTED_WORDS.findall(extra or ""))


def shorten_stand_ins(conversation: Conversation, factor: float) -> None:
    """Its tools have to be counted again."""

    def cut(found: re.Match[str]) -> str:
        words = found[2].split()
        return " ".join([found[1], *words[: int(len(words) * factor)]])

    shortened = functools.cache(lambda extra: extra and _ALL_WORDS.sub(cut, extra))
    for part in conversation.parts:
        part.extra = shortened(part.extra)
    for turn in conversation.turns:
        turn.extra = shortened(turn.extra)


class Anonymizer:
    """Takes measured conversations, in order."""

    def __init__(self, earlier: PrefixTree, words: Words, stream: Stream, tally: Tally) -> None:
        self._earlier, self._words, self._space, self._tally = earlier, words, stream.name, tally
        self._numbers: dict[str, dict[object, int]] = defaultdict(dict)

    def replace_text(self, conversation: Conversation) -> None:
        conversation.opening_chars = None
        places: dict[int, TreePlace] = {NO_PART: self._earlier.root(conversation.turns[0].model)}
        for index, part in enumerate(conversation.parts):
            if part.generated:
                despite_broken_rule(functools.partial(write_text, [part], self._words))
            # A token that stands for the role opens each message, as in a chat template.
            mark = 2**32 - 1 - self._number("role", part.role)
            step = self._earlier.add(places[conversation.before(index)], mark.to_bytes(4, "little") + part.ids)
            edges = [max(1, start) for _, start in step.runs] + [1 + len(part.ids) // 4]
            runs = zip(step.runs, edges, edges[1:], strict=False)
            part.passages = [Passage(self._space, end - start, [run]) for (run, _), start, end in runs if end > start]
            is_empty = part.content is not None and not part.passages
            part.content = "" if is_empty else None
            part.ids = b""
            places[index] = step.place

    def replace_the_rest(self, conversation: Conversation, traffic: Traffic) -> None:
        """Tools, names and other fields. A model or tag that the recipe gives stays."""
        for part in conversation.parts:
            part.role = part.role if part.role in _ROLES else "user"
            part.extra = part.extra and self._message_fields(part, json.loads(part.extra))
        extras = dict.fromkeys(turn.extra for turn in conversation.turns)
        bodies = {extra: extra and self._body(json.loads(extra)) for extra in extras}
        for turn in conversation.turns:
            turn.extra = bodies[turn.extra]
            if turn.tenant_headers:
                self._tally.remarks["Requests whose headers were left out: {}."] += 1
            turn.tenant_headers = None
            turn.agent = turn.agent and f"agent-{self._number('agent', turn.agent)}"
            is_classed = turn.tag or turn.model != traffic.model
            if traffic.tag or not is_classed:
                turn.tag = traffic.tag or None
            else:
                turn.tag = f"class-{self._number('class', (turn.tag, turn.model))}"
            if turn.model != traffic.model:
                self._tally.remarks["Requests whose model is now only a numbered tag: {}."] += 1
            turn.model = traffic.model
        conversation.session_id = None
        self._tally.say(_WHAT_SHOWS)

    def _message_fields(self, part: Part, fields: dict[str, Any]) -> str | None:
        kept: dict[str, Any] = {}
        if calls := tools_in(fields, CALLS):
            kept["tool_calls"] = [self._call(call) for call in calls]
        if "tool_call_id" in fields:
            kept["tool_call_id"] = self._call_id(fields["tool_call_id"])
        if part.role == "function":  # the older form of a result, which must name its function
            kept["name"] = self._name(fields)
        for key in _REASONING:
            if isinstance(fields.get(key), str):
                kept[key] = self._stand_in(fields[key], "")
        pieces = fields["content"] if isinstance(fields.get("content"), list) else []
        media = sum(not (isinstance(piece, dict) and "text" in piece) for piece in pieces)
        self._tally.warnings["Images and other media, which were left out and make their prompts shorter: {}."] += media
        if not (part.passages or calls):
            part.content = ""
        return self._json(kept, fields)

    def _body(self, fields: dict[str, Any]) -> str | None:
        kept: dict[str, Any] = {key: fields[key] for key in _NUMBERS if type(fields.get(key)) in (int, float)}
        if tools := tools_in(fields, DEFINITIONS):
            kept["tools"] = [self._definition(tool) for tool in tools]
        return self._json(kept, fields)

    def _json(self, kept: dict[str, Any], fields: dict[str, Any]) -> str | None:
        for key in sorted(fields.keys() - _CARRIED):
            self._tally.say(f"The field {key!r} was left out.")
        return json.dumps(kept, separators=(",", ":")) if kept else None

    def _definition(self, tool: Any) -> dict[str, Any]:
        function = {"name": self._name(tool), "description": "a", "parameters": {"type": "object", "properties": {}}}
        spelled = {"type": "function", "function": function}
        function["description"] = self._stand_in(as_prompt_text(tool), as_prompt_text(spelled))
        return spelled

    def _call(self, call: Any) -> dict[str, Any]:
        function = {"name": self._name(call), "arguments": '{"a":"a"}'}
        call_id = self._call_id(call.get("id") if isinstance(call, dict) else None)
        spelled = {"id": call_id, "type": "function", "function": function}
        function["arguments"] = f'{{"a":"{self._stand_in(as_prompt_text(call), as_prompt_text(spelled))}"}}'
        return spelled

    def _name(self, tool: Any) -> str:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        return f"tool{self._number('tool', str(function.get('name')) if isinstance(function, dict) else None)}"

    def _call_id(self, recorded: Any) -> str:
        return f"c{self._number('call', str(recorded)):08}"  # nine characters, which Mistral's templates insist on

    def _stand_in(self, text: str, frame: str) -> str:
        """Words that make `frame` as long as `text`, in the place of one token of it. Equal texts get equal words."""
        whole, around = map(len, self._words.tokenizer.encode([text, frame]))
        passage = Passage(f"{self._space}/fields", max(1, whole - max(0, around - 1)), [self._number("text", text)])
        return despite_broken_rule(lambda: self._words.write([passage]))[0]

    def _number(self, kind: str, value: object) -> int:
        """A number for the value among those of its kind: from 1, in order of first sight."""
        numbers = self._numbers[kind]
        return numbers.setdefault(value, len(numbers) + 1)
