"""Rows that hold several requests, as one row a request; and choices in a column each, as one column."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from replay.compile.recipe import Traffic
from replay.compile.sources.dialects import has_speaker
from replay.compile.sources.values import SourceRecord, is_blank, plain

_QUESTIONS = ("instructions", "questions")
_LISTS = {"requests", "turns", "payloads", *_QUESTIONS}
_ANSWERS = ("outputs", "answers")
_PASSAGES = ("input", "context", "story", "passage", "document", "article")
SHARED_BY_ITEMS = {*_PASSAGES, "system", "system_prompt"} - {"input"}  # beside a file's only list of rows
_CHOICE = re.compile(r"(|options?|opt|op|choices?|answers?|ans|endings?|sol|alternative)([a-j]|\d)")
_PROMPTS = {"prompt", "instruction", "question", "query", "messages", "conversations"}


def unfolded(rows: Iterable[tuple[str, Any]], traffic: Traffic) -> Iterator[tuple[str, Any]]:
    is_told = bool(traffic.columns.keys() & {"prompt", "messages"})
    for place, value in rows:
        inner = None
        if isinstance(value, dict) and len(value) > 2 and not is_told:
            value = _with_choices(value)
        if isinstance(value, dict) and not _LISTS.isdisjoint(value):
            inner = _timed_requests(value) or (None if is_told else _turns(value, place) or _questions(value))
        if inner:
            yield from ((f"{place}, item {number}", record) for number, record in enumerate(inner, 1))
        else:
            yield place, value


def _with_choices(record: SourceRecord) -> SourceRecord:
    if not (keys := _choice_columns(tuple(record))):
        return record
    choices = [record[key] for key in keys if not is_blank(record[key])]
    return {key: value for key, value in record.items() if key not in keys} | {"choices": choices}


@functools.lru_cache(256)
def _choice_columns(keys: tuple[str, ...]) -> list[str]:
    """Columns such as A, B, C and D, or option_1 and option_2, beside a question."""
    names = {plain(key): key for key in keys}
    if names.keys().isdisjoint({*_PROMPTS, "input", "text", "problem"}) or names.keys() & {"choices", "options"}:
        return []
    series: dict[str, dict[str, str]] = defaultdict(dict)
    for name, key in names.items():
        if match := _CHOICE.fullmatch(name):
            series[match[1]][match[2]] = key
    for stem, members in series.items():
        marks = "".join(sorted(members))
        is_run = any(run.startswith(marks) for run in ("abcdefghij", "0123456789", "123456789"))
        is_pair_of_replies = stem.startswith("ans") and len(marks) == 2
        if is_run and len(marks) > 1 and (stem or marks.isalpha()) and not is_pair_of_replies:
            return [members[mark] for mark in marks]
    return []


def _list_of(kind: type, value: Any) -> list[Any]:
    return value if isinstance(value, list) and all(isinstance(each, kind) for each in value) else []


def _timed_requests(record: SourceRecord) -> list[SourceRecord]:
    """AIBrix: the requests that arrive in one millisecond."""
    if len(record) != 2 or "timestamp" not in record:
        return []
    return [{"timestamp_ms": record["timestamp"]} | each for each in _list_of(dict, record.get("requests"))]


def _turns(record: SourceRecord, place: str) -> list[SourceRecord]:
    """AIPerf and Arena-Hard: the user's side of a session, each turn with settings of its own."""
    turns = _list_of(dict, record.get("turns"))
    if not turns:
        turns = [{"payload": each} for each in _list_of(dict, record.get("payloads"))]
    has_settings = any(turn.keys() & {"delay", "timestamp", "output_length"} for turn in turns)
    if not turns or (any(map(has_speaker, turns)) and not has_settings):
        return []
    shared = {key: value for key, value in record.items() if key not in ("turns", "payloads")}
    turns = [{"text" if key == "content" else key: value for key, value in turn.items()} for turn in turns]
    return [shared | {"session_id": place} | turn for turn in turns]


def _questions(record: SourceRecord) -> list[SourceRecord]:
    """L-Eval and CoQA: one passage, and a list of questions about it."""
    asked = next((key for key in _QUESTIONS if key in record), None)
    passage = asked and next((key for key in _PASSAGES if key in record), None)
    if not (asked and passage) or record.keys() & _PROMPTS:
        return []
    questions = _list_of(str, record[asked])
    answers: Any = next((record[key] for key in _ANSWERS if key in record), [])
    answers = answers.get("input_text") if isinstance(answers, dict) else answers
    shared = {key: value for key, value in record.items() if key not in (asked, passage, *_ANSWERS)}
    replies = itertools.chain(answers if isinstance(answers, list) else [], itertools.repeat(None))
    return [shared | {"passage": record[passage], "question": each, "answer": next(replies)} for each in questions]
