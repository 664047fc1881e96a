"""For `--history live`: finds the earlier request whose reply each prompt holds, or says why that cannot be replaced.

A request *continues* an earlier one if it begins with that one's messages, and an assistant's message comes next:

    0  system, question
    1  system, question, answer, question               continues 0
    2  system, task                                     a sub-agent: continues none
    3  system, question, answer, question, call, result  continues 1, which brings 0's reply with it
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from replay.errors import InputError, setting
from replay.run.plan.scan import Integers, Turns
from replay.run.shard import words_cut
from replay.trace.read import TraceFile
from replay.trace.rows import Message

_LIVE, _CURE = setting("history", "live"), f"Replay this trace with {setting('history', 'fixed')}."


class _Prompt(NamedTuple):
    turn: int
    row: int
    agent: str | None
    messages: list[Message]


def continued_rows(trace: TraceFile, turns: Turns | None, notify: Callable[[str], None]) -> Integers:
    """For each row, the position of the one that it continues, or -1."""
    found, recorded = np.full(trace.num_rows, -1), 0
    for prompts in _conversations(trace, turns) if turns else ():
        assert turns
        for prompt, earlier in _link(trace, prompts, turns):
            if earlier:
                found[prompt.row] = earlier.row
            if prompt is not prompts[0]:
                rest = prompt.messages[len(earlier.messages) + 1 :] if earlier else prompt.messages
                if any(message.role == "assistant" for message in rest):
                    recorded += 1
    if found.max() < 0:
        notify(f"{_LIVE} changes nothing here: no request holds the reply to an earlier one of its conversation.")
    elif recorded:
        notify(f"{recorded:,} later turns keep a recorded reply, since it answers no earlier request as that was.")
    return found


def _conversations(trace: TraceFile, turns: Turns) -> Iterator[list[_Prompt]]:
    arriving: dict[int, list[_Prompt]] = defaultdict(list)
    columns = (each.tolist() for each in (trace.integers("turn"), turns.conversation, turns.of))
    agents = trace.values("agent")
    for row, (request, agent, turn, number, size) in enumerate(zip(trace.requests(), agents, *columns, strict=True)):
        arriving[number].append(_Prompt(turn, row, agent, request.messages))
        if len(arriving[number]) == size:
            yield sorted(arriving.pop(number))


def _link(trace: TraceFile, prompts: list[_Prompt], turns: Turns) -> Iterator[tuple[_Prompt, _Prompt | None]]:
    asked: dict[int, list[_Prompt]] = defaultdict(list)  # by the hash of all their messages but the last
    ended: dict[int, int] = {}  # by row: a bit for it, and for each that has ended before it is sent
    bit_of = {prompt.row: 1 << index for index, prompt in enumerate(prompts)}
    for prompt in prompts:
        before = 0
        for row in turns.waits.rows[turns.waits.starts[prompt.row] : turns.waits.starts[prompt.row + 1]].tolist():
            before |= ended[row]
        ended[prompt.row] = before | bit_of[prompt.row]
        hashes = [0]
        for message in prompt.messages:
            hashes.append(hash((hashes[-1], message.role, message.content, message.extra)))
        earlier = None
        for candidates in _answered(prompt.messages, hashes, asked):
            if earlier := next((each for each in reversed(candidates) if before & bit_of[each.row]), None):
                break
            # Agents that work side by side may only look alike, but an agent's own history is no chance.
            if own := next((each for each in candidates if each.agent == prompt.agent), None):
                ours, theirs = (trace.integers("request_id")[each.row] for each in (prompt, own))
                raise InputError(
                    f"{_LIVE} cannot be done: request {ours} holds the reply to request {theirs}, but does not wait "
                    f"for it. {_CURE}"
                )
        if earlier and _is_only_a_call(prompt.messages[len(earlier.messages)]):
            raise InputError(
                f"{_LIVE} cannot be done: in request {trace.integers('request_id')[prompt.row]}, the reply is a tool "
                f"call with no text, and the trace has no result for a call that the server might make. {_CURE}"
            )
        asked[hashes[-2]].append(prompt)
        yield prompt, earlier


def _answered(messages: list[Message], hashes: list[int], asked: dict[int, list[_Prompt]]) -> Iterator[list[_Prompt]]:
    """For each reply, from the last to the first, the earlier prompts that could have had it."""
    for index in range(len(messages) - 1, 0, -1):
        if messages[index].role == "assistant":
            alike = asked.get(hashes[index - 1], ())
            yield [each for each in alike if words_cut(each.messages[-1], messages, index) is not None]


def _is_only_a_call(message: Message) -> bool:
    fields = msgspec.json.decode(message.extra) if message.extra else {}
    has_call = fields.get("tool_calls") or fields.get("function_call")
    has_text = message.content or fields.get("content")
    return bool(has_call) and not has_text
