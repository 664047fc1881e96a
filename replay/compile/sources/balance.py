"""Weighs a file against what is read from it, and refuses when the trace would miss what the file holds."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from replay.compile.sources.formats import Binding
from replay.compile.sources.messages import is_message
from replay.compile.sources.reading import Reading, Record, Row
from replay.compile.sources.values import column, is_blank, is_number, shown, texts_in, unit_in
from replay.errors import InputError, setting

_ALL_WEIGHED = 1000  # of a file's rows; after them, one in `_THEN_EVERY`
_THEN_EVERY = 20
_PROMPT_ROLES = ("prompt", "passage", "context", "choices", "system", "history", "messages", "body")
_MOST_LOOKED_UP = 100  # of a cell's texts, in the prompt
_LABEL_CHARACTERS, _NAMED_LABEL_CHARACTERS = 60, 200


def _names(*patterns: str) -> re.Pattern[str]:
    """Matches a column's name, in snake case, that has one of these words."""
    return re.compile(rf"(^|_)({'|'.join(patterns)})(e?s)?\d*(_|$)")


_LABEL = _names(
    "id|uuid|name|title|url|source|origin|dataset|subset|split|collection|corpus|benchmark|task|type|kind|tag|label",
    "categor(y|ie)|class|subject|topic|domain|cluster|level|language|licen[cs]e|model|author|meta(data)?|info|header",
    "note|comment|citation|date|time",
)
_REFERENCE = _names(
    "answer|solution|response|repl(y|ie)|output|completion|generation|prediction|reference|ref|target|ideal|label",
    "gold(en)?|truth|expected|chosen|rejected|rationale|explanation|reasoning|thinking|thought|cot|attempt|test|patch",
    "critique|feedback|judg(e?ment|e)|rubric|moderation",
)
_REPLY_IF_NO_OTHER = _names("code|summar(y|ie)|highlight|abstract|translation|sql|proof|program|result")
_QUESTION = re.compile(r"(instruction|question|quer(y|ie)|prompt|text_input)s?")
_UNIT = r"(_(s|sec|seconds|ms|us|ns))?"
# By the role that would take them: columns whose neglect changes the load, however little they hold.
_SHAPING = {
    "session": re.compile(r"(\w+_)?(session|conversation|conv|thread|dialog(ue)?|chat)(_?(id|uuid|key))?"),
    "delay": re.compile(rf"((\w+_)?delay|think(_?time)?|pause|sleep|wait|tool_wait(_\w+)?|wait_for){_UNIT}"),
    "blocks": re.compile(
        r"(\w+_)?prefix(_(len|length|tokens|size|id|group|hash|key)\w*)?|\w*(hash_ids|block_ids|hashes)"
    ),
    "time": re.compile(rf"((\w+_)?timestamp|arriv\w+|(sent|received|started|submitted)(_at)?|date){_UNIT}"),
}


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

    def weigh(self, place: str, record: Record, row: Row, binding: Binding) -> None:
        self._rows += 1
        if self._rows > _ALL_WEIGHED and self._rows % _THEN_EVERY:
            return
        self._weighed, self._binding = self._weighed + 1, binding
        used = {key for key, *_ in binding.values()}
        unused = {key: value for key, value in record.items() if key and key not in used}
        if "delay" in row and "session" not in row and "chat" not in row and _is_set(row["delay"]):
            self._ignored["delay"] = binding["delay"][0]
        for key, value in unused.items():
            self._unused[key] += 0
            for role, name in _SHAPING.items():
                if name.fullmatch(_snake(key)) and self._shapes_load(role, key, value, row):
                    self._ignored.setdefault(role, key)
        if "input_tokens" not in row:
            prompt = "\n".join(text for role in _PROMPT_ROLES for text in texts_in(row.get(role)))
            lost = sum(self._weigh_column(key, value, prompt, row) for key, value in unused.items())
            self._prompt_characters += len(prompt.strip())
            self._empty += not prompt.strip()
            if lost and not prompt.strip():
                self._hollow = self._hollow or place

    def _shapes_load(self, role: str, key: str, value: Any, row: Row) -> bool:
        if role in self._named or is_blank(value):
            return False
        if role == "session":
            is_id = isinstance(value, int) or (isinstance(value, str) and len(value) < _NAMED_LABEL_CHARACTERS)
            repeats = is_id and str(value) in self._ids[key]
            self._ids[key].add(str(value) if is_id else "")
            return repeats and not row.keys() & {"session", "chat"}
        if role == "delay":
            return _is_set(value)
        # Recorded text shares what it shares, and a dataset's dates are no arrivals.
        is_settled = role == "blocks" and "input_tokens" in self._named and not isinstance(value, list)
        return "input_tokens" in row and role not in row and not is_settled and _is_set(value)

    def _weigh_column(self, key: str, value: Any, prompt: str, row: Row) -> int:
        name, reply = _snake(key), next(texts_in(row.get("reply")), "").strip()
        if _REFERENCE.search(name) or (_REPLY_IF_NO_OTHER.search(name) and not reply):
            return 0
        asked = next(texts_in(row.get("prompt")), prompt).strip()
        lost = 0
        for index, text in enumerate(map(str.strip, texts_in(value))):
            is_sent = index < _MOST_LOOKED_UP and text in prompt
            is_rendering = bool(reply) and asked in text and reply in text  # the whole exchange, in a template
            if not (is_sent or is_rendering or _is_label(name, text)):
                lost += len(text)
                if len(text) <= _LABEL_CHARACTERS and not _QUESTION.fullmatch(name):
                    self._short[key][text] += 1
        self._unused[key] += lost
        return lost

    def check_in_time(self) -> None:
        """Spares the user the reading of a large file that will be refused."""
        if self._rows == _ALL_WEIGHED:
            self.check()

    def check(self) -> None:
        for role, key in self._ignored.items():
            raise InputError(f"{self._file} has a column {key!r} {self._neglect(role, key)}")
        if not self._named.keys() & {"prompt", "messages"}:
            self._check_text()
        if names := [key for key in self._unused if not _LABEL.search(_snake(key)) or self._unused[key]]:
            self._reading.say(
                f"Columns that are not used: {', '.join(map(shown, names[:12]))}. See {setting('columns')}."
            )

    def _neglect(self, role: str, key: str) -> str:
        without = f"or `{column(role, '')}` to go without."
        if role == "session":
            return f"whose values repeat, so its rows may be conversations. Pass {column(role, key)}, {without}"
        if role == "delay" and not self._binding.keys() & {"session", "chat"}:
            return f"of pauses between turns, but no sessions. Pass {column('session')} {column(role, key)}, {without}"
        if role == "blocks":
            use = f"{column(role, key)} {setting('block_tokens')} N if it lists block ids"
            return f"on shared prefixes, which the prompts would not share. Pass {use}, {without}"
        unit = "" if unit_in(key) or self._reading.traffic.time_unit else f" (and for numbers {setting('time_unit')})"
        return f"of times, which would be ignored. Pass {column(role, key)}{unit}, {without}"

    def _check_text(self) -> None:
        weights = self._unused.copy()
        for key, texts in self._short.items():
            weights[key] -= sum(len(text) * count for text, count in texts.items() if count > 1)
        role = next((role for role in ("messages", "prompt") if role in self._binding), None)
        if role is None:
            return
        taken = ".".join(self._binding[role])
        is_vague = role == "prompt" and not _QUESTION.fullmatch(_snake(taken))
        for key, weight in (+weights).most_common():
            if weight > self._prompt_characters:
                problem = f"holds more text ({weight:,} characters) than the prompts ({self._prompt_characters:,})"
            elif self._hollow:
                problem = f"has text where the prompt is empty, as in {self._hollow}"
            elif is_vague and _QUESTION.fullmatch(_snake(key)):
                problem = "seems to hold what is asked"
            else:
                continue
            raise InputError(
                f"{self._file}: the column {key!r} {problem}, and would be left out. Pass {_cure(role, taken, key)}, "
                f"or {column(role, taken)} to send {taken!r} alone."
            )
        if 2 * self._empty > self._weighed > self._empty:  # where all are, there is nothing to compile anyway
            raise InputError(
                f"{self._file}: most prompts in the column {taken!r} are empty. Name another with {column(role)}, "
                f"or pass {column(role, taken)} to skip those rows."
            )


def _cure(role: str, taken: str, key: str) -> str:
    if role == "messages":
        return f"{column(role, taken)} {column('system', key)}"
    if not _QUESTION.fullmatch(_snake(key)):
        return f"{column('prompt', taken)} {column('passage', key)}"
    return column("prompt", key) + ("" if _QUESTION.fullmatch(_snake(taken)) else f" {column('passage', taken)}")


def likely_columns(records: Sequence[Record]) -> str:
    """For a file in no known format: the flags that would most likely read it."""
    weights: Counter[str] = Counter()
    for record in records:
        for key, value in record.items():
            if isinstance(value, list) and value and is_message(value[0]):
                return column("messages", key)
            if isinstance(value, str) and not is_number(value):
                weights[key] += 0 if _is_label(_snake(key), value) else len(value)
    replies = [key for key in weights if _REFERENCE.search(_snake(key)) or _REPLY_IF_NO_OTHER.search(_snake(key))]
    if prompt := next((key for key, _ in (+weights).most_common() if key not in replies), None):
        return " ".join([column("prompt", prompt), *(column("reply", key) for key in replies[:1])])
    return (
        f"{column('prompt')} for text, or {column('time')} {column('input_tokens')} {column('output_tokens')} for a log"
    )


def _snake(name: str) -> str:
    return "_".join(_words(name))


def _words(name: str) -> Iterator[str]:
    return map(str.lower, re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]|ID)", " ", name)))


def _is_label(name: str, text: str) -> bool:
    """A name, an id, a link or a date, by its own look or by its column's."""
    if len(text) > _NAMED_LABEL_CHARACTERS:
        return False
    most_words = 1 if _QUESTION.fullmatch(name) or len(text) > _LABEL_CHARACTERS else 3
    return bool(_LABEL.search(name)) or (text.isascii() and len(text.split()) <= most_words)


def _is_set(value: Any) -> bool:
    return bool(re.search("[1-9]", str(value))) if is_number(value) else bool(value)
