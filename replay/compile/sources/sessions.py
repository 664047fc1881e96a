"""Joins rows of recorded text that name one session into a conversation."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from replay.compile.calls import Call, Histories
from replay.compile.conversation import WITHOUT_OUTPUT, Conversation, Part, Passage, Turn
from replay.compile.sources.chats import LATER_TURNS, generated_text
from replay.compile.sources.messages import INSTRUCTING, says_something
from replay.compile.sources.reading import LATER_CALLS, Reading, Row
from replay.compile.sources.values import count, is_number, label
from replay.compile.spool import Spool


class Sessions:
    """Holds rows that name a session until the source ends, since any later row may continue it."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._spool = Spool()
        self._rows: defaultdict[str | int, list[tuple[int, int, bool]]] = defaultdict(list)

    def close(self) -> None:
        self._spool.close()

    def holds(self, conversation: Conversation, row: Row) -> bool:
        name = label(row.get("session"))
        if (name is None and not self._rows) or self._reading.traffic.endpoint in WITHOUT_OUTPUT:
            return False
        turn = count(row["turn"], "turn") if is_number(row.get("turn")) else 0
        self._rows[name or len(self._rows)].append((turn, self._spool.put(conversation), "prompt" in row))
        return True

    def joined(self) -> Iterator[Conversation]:
        histories, tally = Histories(), self._reading.tally
        for held in self._rows.values():
            rows = [(self._spool.get(offset), is_bare) for _, offset, is_bare in sorted(held)]
            if all(row.time_ns is not None for row, _ in rows):
                rows.sort(key=lambda pair: pair[0].time_ns or 0)
            if len(rows) == 1 or self._reading.traffic.turns == "first":
                tally.remarks[LATER_CALLS] += len(rows) - 1
                yield rows[0][0]
            else:
                tally.remarks["Rows that continue the session of an earlier row: {}."] += len(rows) - 1
                yield histories.conversation(list(self._calls(rows)), rows[0][0].time_ns, compact=False)

    def _calls(self, rows: list[tuple[Conversation, bool]]) -> Iterator[Call]:
        """Messages are a whole prompt. A bare prompt is what the user adds, unless it repeats the one before."""
        start_ns, last_prompt = rows[0][0].time_ns, ""
        history: list[Part] = []
        prompt: list[Part] = []
        for row, is_bare in rows:
            for turn in self._own_turns(row, prompt):
                prompt = row.parts[: turn.stop]
                said = [part for part in prompt if part.role not in INSTRUCTING]
                text = said[-1].content or "" if said else ""
                repeats = len(text) > len(last_prompt) > 0 and text.startswith(last_prompt)
                if is_bare and history and len(said) == 1 and not repeats:
                    self._reading.tally.say("Each bare prompt of a session is sent after the turns before it.")
                    prompt = history + said
                offset_ns = 0 if start_ns is None or row.time_ns is None else max(0, row.time_ns - start_ns)
                kept = {
                    name: getattr(turn, name) for name in ("reply", "think_ns", "model", "tag", "endpoint", "extra")
                }
                yield Call(prompt, turn.output_tokens, offset_ns=offset_ns, **kept)
                history, last_prompt = prompt + _reply(row, turn), text

    def _own_turns(self, row: Conversation, before: list[Part]) -> list[Turn]:
        """A row stands for its last call, or under `turns` for those that the row before did not have."""
        first = row.turns[0]
        if self._reading.traffic.turns:
            repeated = len(before) if row.parts[: len(before)] == before else 0
            turns = [turn for turn in row.turns if turn.stop > repeated] or row.turns[-1:]
        else:
            stop = 1 + max(index for index, part in enumerate(row.parts) if not index or part.role != "assistant")
            if stop <= first.stop or first.output_tokens:
                return [first]
            sent = (part.role == "user" and says_something(part) for part in row.parts[first.stop :])
            self._reading.tally.remarks[LATER_TURNS] -= sum(sent)
            turns = [replace(first, stop=stop, reply="\n".join(map(generated_text, row.parts[stop:])) or None)]
        turns[0].think_ns = first.think_ns
        return turns


def _reply(row: Conversation, turn: Turn) -> list[Part]:
    """As recorded, or generated to its length. One that has neither gets its stand-in with its length."""
    if turn.reply:
        return [Part("assistant", turn.reply)]
    stand_in = [Part("assistant", passages=[Passage("reply", turn.output_tokens)])] if turn.output_tokens else []
    return [part for part in row.parts[turn.stop : turn.stop + 1] if part.role == "assistant"] or stand_in
