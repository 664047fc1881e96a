"""Weighs a file against what is read from it, and refuses when the trace would miss what the file holds."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from replay.compile.sources.advice import Cure, Refusal, column
from replay.compile.sources.datasets import guesses
from replay.compile.sources.dialects import unsent_beside
from replay.compile.sources.reading import Binding, Reading
from replay.compile.sources.values import SourceRecord, SourceRow, inside, is_blank, is_number, shown, texts_in
from replay.errors import setting

_ALL_WEIGHED = 1000  # of a file's rows; after them, one in `_THEN_EVERY`
_THEN_EVERY = 20  # weighing costs more than reading, and a sample still finds a file that changes half way
_PROMPT_ROLES = ("prompt", "passage", "context", "choices", "system", "history", "messages", "body")
_MOST_COMPARED = 50  # of a cell's texts, with those of the prompt
_LEAST_QUOTED = 8  # characters of a text that another holds on purpose


class Balance:
    def __init__(self, file: str, reading: Reading) -> None:
        self._file, self._reading, self._named = file, reading, reading.traffic.columns
        self._rows = self._weighed = self._empty = self._prompt_characters = 0
        self._binding: Binding = {}
        self._unused: Counter[str] = Counter()  # characters of text, by column
        self._short: defaultdict[str, Counter[str]] = defaultdict(Counter)  # texts that are labels if they repeat
        self._ids: defaultdict[str, set[str]] = defaultdict(set)
        self._ignored: dict[str, str] = {}  # a role, and the column that should have had it
        self._hollow: str | None = None  # the place of a row that has text, but none in its prompt

    def weigh(self, place: str, record: SourceRecord, row: SourceRow, binding: Binding) -> None:
        self._rows += 1
        if self._rows > _ALL_WEIGHED and self._rows % _THEN_EVERY:
            return
        self._weighed, self._binding = self._weighed + 1, binding
        used = {key for key, *_ in binding.values()}
        unused = [(key, value) for key, value in record.items() if key and key not in used]
        if not row.keys() & {"session", "chat"} and _is_set(row.get("delay")):
            self._ignored["delay"] = binding["delay"][0]
        for key, value in unused:
            self._unused.setdefault(key, 0)  # so that it is named as unused, even if it holds no text
            if (role := guesses.shaping_role(key)) and self._shapes_load(role, key, value, row):
                self._ignored.setdefault(role, key)
        if "input_tokens" in row:
            return
        beside = [(f"{binding['messages'][0]}.{key}", value) for key, value in unsent_beside(row.get("messages"))]
        unsent = set(texts_in([value for _, value in beside]))
        sent = [each for role in _PROMPT_ROLES for text in texts_in(row.get(role)) if (each := text.strip())]
        sent = [text for text in sent if text not in unsent]
        self._prompt_characters += sum(map(len, sent))
        if not sent:
            self._empty += 1
        for key, value in unused + beside:
            for text in _lost(key, value, sent, row):
                self._unused[key] += len(text)
                if len(text) <= guesses.LABEL_CHARACTERS and not guesses.names_question(key):
                    self._short[key][text] += 1
                if not sent:
                    self._hollow = self._hollow or place

    def _shapes_load(self, role: str, key: str, value: Any, row: SourceRow) -> bool:
        if role in self._named or is_blank(value):
            return False
        if role == "session":
            name = str(value) if isinstance(value, int | str) else None
            if name is None or not guesses.is_label("id", name):
                return False
            repeats = name in self._ids[key]
            self._ids[key].add(name)
            return repeats and not row.keys() & {"session", "chat"}
        if role == "delay":
            return _is_set(value)
        # Recorded text shares what it shares, and a dataset's dates are no arrivals.
        is_settled = role == "blocks" and "input_tokens" in self._named and not isinstance(value, list)
        return "input_tokens" in row and role not in row and not is_settled and _is_set(value)

    def check_in_time(self) -> None:
        """Spares the user the reading of a large file that will be refused."""
        if self._rows == _ALL_WEIGHED:
            self.check()

    def check(self) -> None:
        for role, key in self._ignored.items():
            raise self._neglect(role, key)
        for role in self._binding.keys() & {"messages", "prompt"} - self._named.keys():
            self._check_text(role, ".".join(self._binding[role]))
        if names := [key for key, weight in self._unused.items() if weight or not guesses.names_label(key)]:
            listed = ", ".join(map(shown, names[:12]))
            self._reading.tally.say(f"Columns that are not used: {listed}. See {setting('columns')}.")

    def _neglect(self, role: str, key: str) -> Refusal:
        use = Cure("pass {}", {"columns": {role: key}})
        if role == "session":
            problem = "whose values repeat, so its rows may be conversations"
        elif role == "delay" and not self._binding.keys() & {"session", "chat"}:
            problem = "of pauses between turns, but no sessions"
            use = Cure(f"name the column of sessions with {column('session')}")
        elif role == "delay":
            problem = "of pauses between turns, which would be ignored"
        elif role == "blocks":
            problem = "on shared prefixes, which the prompts would not share"
        else:
            problem = "of times, which would be ignored"
        without = Cure("to go without, pass {}", {"columns": {role: ""}})
        return Refusal(f"{self._file} has a column {key!r} {problem}", use, without)

    def _check_text(self, role: str, taken: str) -> None:
        weights = self._unused.copy()
        for key, texts in self._short.items():
            weights[key] -= sum(len(text) * count for text, count in texts.items() if count > 1)
        for key, weight in (+weights).most_common():
            if weight > self._prompt_characters:
                problem = f"holds more text ({weight:,} characters) than the prompts ({self._prompt_characters:,})"
            elif self._hollow:
                problem = f"has text where the prompt is empty, as in {self._hollow}"
            elif role == "prompt" and guesses.names_question(key) and not guesses.names_question(taken):
                problem = "seems to hold what is asked"
            else:
                continue
            raise Refusal(
                f"{self._file}: the column {key!r} {problem}, and would be left out",
                *self._cures(role, taken, key),
                Cure(f"pass {{}} to send {taken!r} alone", {"columns": {role: taken}}),
            )
        if 2 * self._empty > self._weighed > self._empty:  # where all are, there is nothing to compile anyway
            raise Refusal(
                f"{self._file}: most prompts in the column {taken!r} are empty",
                Cure(f"name another with {column(role)}"),
                Cure("pass {} to skip those rows", {"columns": {role: taken}}),
            )

    def _cures(self, role: str, taken: str, key: str) -> Iterator[Cure]:
        if key.startswith(f"{taken}."):
            yield Cure("move that text into each message's `content`")
        elif guesses.names_question(key) and role == "prompt":
            yield Cure.naming(prompt=key) if guesses.names_question(taken) else Cure.naming(prompt=key, passage=taken)
        else:
            yield Cure("pass {}", {"columns": {role: taken, "passage" if role == "prompt" else "system": key}})
            if "reply" not in self._binding:
                yield Cure("if it is the reply, {}", {"columns": {role: taken, "reply": key}})


def _lost(key: str, value: Any, sent: list[str], row: SourceRow) -> Iterator[str]:
    """The texts of an unused cell that are no label, no reference answer, and no copy of what is sent."""
    reply = next(texts_in(row.get("reply")), "").strip()
    is_api_reply = isinstance(value, list) and value and inside(value[0], "message")
    if guesses.names_reply(key, bool(reply)) or guesses.names_notes(key) or is_api_reply:
        return
    quoted = sorted((text for text in sent if len(text) >= _LEAST_QUOTED), key=len, reverse=True)[:_MOST_COMPARED]
    for index, text in enumerate(map(str.strip, texts_in(value))):
        if index < _MOST_COMPARED:
            is_whole_exchange = reply and sent and sent[0] in text and reply in text  # in a template, for training
            if is_whole_exchange or any(text in each for each in sent):
                continue
            for each in quoted:
                text = text.replace(each, "")
        if not guesses.is_label(key, text):
            yield text


def _is_set(value: Any) -> bool:
    return bool(re.search("[1-9]", str(value))) if is_number(value) else bool(value)
