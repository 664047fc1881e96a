"""Conversations that come from no source: plain ones, and agents that call tools and start sub-agents."""

import itertools
import json
from collections.abc import Callable, Iterator

from replay.compile import draws
from replay.compile.conversation import NO_PART, Conversation, Part, Passage, Turn
from replay.compile.draws import Stream
from replay.compile.recipe import Traffic
from replay.errors import InputError, setting

_MOST_TURNS = 10_000  # far above real use: a conversation is held whole in memory
_TOOLS = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object", "properties": {}}}}]

CountChat = Callable[[list[dict[str, str]]], int]


def generated(traffic: Traffic, stream: Stream) -> Iterator[Conversation]:
    """Endless conversations. Those without tools have user turns alone, and get their replies when shaped."""
    sizes = draws.lengths(traffic.input_tokens or 1).draws(stream / "input")
    agents = None if traffic.tool_steps is None else _Agents(traffic, stream)
    # The lengths name the text, or a trace of long prompts would find a trace of short ones in the cache.
    space = f"{traffic.input_tokens}"
    questions = (Part("user", None, None, [Passage(space, size)]) for size in sizes)
    for turns in draws.lengths(traffic.turns or 1).draws(stream / "turns"):
        _check_length(turns)
        if agents:
            yield agents.conversation(turns, questions)
        else:
            yield Conversation(list(itertools.islice(questions, turns)), list(map(Turn, range(1, turns + 1))))


def _check_length(turns: int) -> None:
    if turns > _MOST_TURNS:
        raise InputError(f"A conversation came to {turns:,} requests, past {_MOST_TURNS:,}. Lower {setting('turns')}.")


class _Agents:
    """For each user message: sub-agents side by side, if any; then tool steps, one after another; then the answer."""

    def __init__(self, traffic: Traffic, stream: Stream) -> None:
        self._outputs = draws.lengths(traffic.output_tokens or 1).draws(stream / "output")
        self._results = draws.lengths(traffic.tool_result_tokens or 1).draws(stream / "results")
        self._steps = draws.counts(traffic.tool_steps or 0).draws(stream / "steps")
        self._subagents = draws.counts(traffic.subagents or 0).draws(stream / "subagents")
        self._tool_ms = draws.pauses_ms(traffic.tool_time or 0).draws(stream / "tools")
        self._think_ms = draws.pauses_ms(traffic.think_time or 0).draws(stream / "think")
        self._extra = json.dumps({"tools": _TOOLS}, separators=(",", ":"))
        self._made = Conversation([], [])

    def conversation(self, user_turns: int, questions: Iterator[Part]) -> Conversation:
        made = self._made = Conversation([], [], compact=True)
        last = self._ask(NO_PART, next(questions), None, [], 0)
        for number in range(user_turns):
            if number:
                last = self._ask(self._reply(last, calls=0), next(questions), None, [last], next(self._think_ms))
            if children := next(self._subagents):
                names = (f"sub-{child + 1}" for child in range(children))
                ends = [self._tool_loop(self._ask(NO_PART, next(questions), name, [last], 0)) for name in names]
                last = self._step(last, [made.turns[end].output_tokens for end in ends], ends, 0)
            last = self._tool_loop(last)
        return made

    def _tool_loop(self, turn: int) -> int:
        for _ in range(next(self._steps)):
            turn = self._step(turn, [next(self._results)], [turn], next(self._tool_ms))
        return turn

    def _step(self, turn: int, results: list[int], after: list[int], pause_ms: int) -> int:
        """The request that brings `turn` the results of its calls."""
        said = self._reply(turn, len(results))
        *earlier, final = (
            Part("tool", None, json.dumps({"tool_call_id": _call_id(turn, index)}), [Passage("result", tokens)])
            for index, tokens in enumerate(results)
        )
        for part in earlier:
            said = self._say(said, part)
        return self._ask(said, final, self._made.turns[turn].agent, after, pause_ms)

    def _reply(self, turn: int, calls: int) -> int:
        function = {"name": "run", "arguments": "{}"}
        spelled = [{"id": _call_id(turn, index), "type": "function", "function": function} for index in range(calls)]
        answered = self._made.turns[turn]
        extra = json.dumps({"tool_calls": spelled}) if calls else None
        return self._say(answered.stop - 1, Part("assistant", None, extra, [Passage("reply", answered.output_tokens)]))

    def _say(self, follows: int, part: Part) -> int:
        part.follows = follows
        self._made.parts.append(part)
        return len(self._made.parts) - 1

    def _ask(self, follows: int, part: Part, agent: str | None, after: list[int], pause_ms: int) -> int:
        turn = Turn(self._say(follows, part) + 1, output_tokens=next(self._outputs), think_ns=pause_ms * 1_000_000)
        turn.after, turn.agent, turn.extra = after, agent, self._extra
        self._made.turns.append(turn)
        _check_length(len(self._made.turns))
        return len(self._made.turns) - 1


def _call_id(turn: int, index: int) -> str:
    return f"c{turn:05}{index:03}"


def less_template(conversations: Iterator[Conversation], count_chat: CountChat, word: str) -> Iterator[Conversation]:
    """Shortens each user message by what the chat template adds with it. `word` is one token."""
    user, assistant = ({"role": role, "content": word} for role in ("user", "assistant"))
    first = count_chat([user]) - 1
    later = count_chat([user, assistant, user]) - 3 - first
    for conversation in conversations:
        for index, part in enumerate(conversation.parts):
            [passage] = part.passages
            added = later if index else first
            if passage.tokens <= added:
                raise InputError(
                    f"The chat template alone has {added} tokens, so a message cannot have {passage.tokens} with it. "
                    f"Raise {setting('input_tokens')}, or end its distribution with `,min={added + 1}`."
                )
            passage.tokens -= added
        yield conversation
