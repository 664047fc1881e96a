"""Says what each row of a chat dataset asks for, where rows name a session. `link` then joins those calls."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from replay.compile.conversation import WITHOUT_OUTPUT, Conversation, Part, Turn
from replay.compile.sources.call import Boundary, Call, Found, Wait
from replay.compile.sources.datasets.chats import LATER_TURNS
from replay.compile.sources.dialects import INSTRUCTING, generated_text, says_something
from replay.compile.sources.reading import Reading
from replay.compile.sources.values import SourceRow, count, is_number, label
from replay.compile.spool import Spool


class HeldRows:
    """Rows that name a session wait on disk until the source ends, since any later row may be of that session too."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._spool = Spool()
        self._rows: defaultdict[str | int, list[tuple[int, int, bool]]] = defaultdict(list)

    def close(self) -> None:
        self._spool.close()

    def holds(self, conversation: Conversation, row: SourceRow) -> bool:
        name = label(row["session"]) if "session" in row else None
        if (name is None and not self._rows) or self._reading.traffic.endpoint in WITHOUT_OUTPUT:
            return False
        turn = count(row["turn"], "turn") if is_number(row.get("turn")) else 0
        self._rows[name or len(self._rows)].append((turn, self._spool.put(conversation), "prompt" in row))
        return True

    def released(self) -> Iterator[Found]:
        for name, held in self._rows.items():
            rows = [(self._spool.get(offset), is_bare) for _, offset, is_bare in sorted(held)]
            if all(row.time_ns is not None for row, _ in rows):
                rows.sort(key=lambda pair: pair[0].time_ns or 0)
            if len(rows) == 1:
                yield rows[0][0]
            else:
                self._reading.tally.remarks["Rows that continue the session of an earlier row: {}."] += len(rows) - 1
                yield from self._calls(str(name), rows)
                yield Boundary()

    def _calls(self, session: str, rows: list[tuple[Conversation, bool]]) -> Iterator[Call]:
        """Messages are a whole prompt. A bare prompt is what the user adds, unless it repeats the one before."""
        lengths, number, last_text = self._reading.traffic.lengths, 0, ""
        prompt: list[Part] = []
        for row, is_bare in rows:
            for turn in self._own_turns(row, prompt):
                prompt = row.parts[: turn.stop]
                said = [part for part in prompt if part.role not in INSTRUCTING]
                text = (said[-1].content or "") if said else ""
                repeats = len(text) > len(last_text) > 0 and text.startswith(last_text)
                seems_to_add = is_bare and len(said) == 1 and not repeats
                adds = number > 0 and (lengths == "added" if lengths else seems_to_add)
                if adds and not lengths:
                    self._reading.tally.say("Each bare prompt of a session is sent after the turns before it.")
                yield Call(
                    start_ns=row.time_ns or 0,
                    is_timed=row.time_ns is not None,
                    wait=Wait(think_ns=turn.think_ns),
                    session=session,
                    turn=number,
                    messages=said if adds else prompt,
                    adds=adds,
                    is_exact=True,
                    extra=turn.extra,
                    endpoint=turn.endpoint,
                    model=turn.model,
                    tag=turn.tag,
                    output_tokens=turn.output_tokens or None,
                    reply=_reply(row, turn),
                )
                number, last_text = number + 1, text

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
    if turn.reply:
        return [Part("assistant", turn.reply)]
    return [part for part in row.parts[turn.stop : turn.stop + 1] if part.role == "assistant"]
