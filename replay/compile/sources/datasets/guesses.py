"""What a column that no format knows probably holds, by its name and the look of its values."""

import re
from collections import Counter
from collections.abc import Sequence

from replay.compile.sources.advice import Cure, column
from replay.compile.sources.dialects import is_message
from replay.compile.sources.values import SourceRecord, is_number, snake, unpacked

LABEL_CHARACTERS = 60  # a longer text is a label only if it is one word, such as a link
_NAMED_LABEL_CHARACTERS = 200  # a longer one is content, even in a column called `title`
_LOG_ROLES = " ".join(map(column, ("time", "input_tokens", "output_tokens")))
_BY_HAND = Cure(f"name the columns yourself: {column('prompt')} for text, or {_LOG_ROLES} for a log")


def _any_word(*words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({'|'.join(words)})(e?s)?\d*(_|$)")


def _last_word(*words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({'|'.join(words)})(e?s)?_?\d*$")


_LABEL = _last_word(
    "id|uuid|hash|name|title|url|source|origin|dataset|subset|split|collection|corpus|benchmark|task|type|kind|tag",
    "categor(y|ie)|class|subject|topic|domain|cluster|level|language|licen[cs]e|model|author|agent|file|path|label",
    "note|comment|citation|date|time",
)
_NOTES = _last_word("meta|metadata|extra_info|header|kwarg|config|moderation")
_MATERIAL = _last_word("context|passage|document|doc|article|paragraph|evidence")
_REPLY = _any_word(
    "answer|solution|response|repl(y|ie)|output|completion|generation|assistant|prediction|reference|ref|target|ideal",
    "gold(en)?|truth|expected|chosen|rejected|rationale|explanation|reasoning|thinking|thought|cot|attempt|test|patch",
    "label|critique|feedback|judg(e?ment|e)|rubric",
)
_REPLY_IF_NO_OTHER = _last_word("code|summar(y|ie)|highlight|abstract|translation|sql|query|proof|program|result")
_QUESTION = re.compile(r"(instruction|question|quer(y|ie)|prompt|text_input)s?")
_LIKE_A_QUESTION = _any_word("instruction|question|prompt|request|user|problem")
_UNIT = r"(_(s|sec|seconds|ms|us|ns))?"
_SHAPING = {  # by the role that would take them
    "session": re.compile(r"(\w+_)?(session|conversation|conv|thread|dialog(ue)?|chat)(_?(id|uuid|key))?"),
    "delay": re.compile(
        rf"(((inter_)?turn_|user_|tool_)?(delay|pause|think(_?time)?)|sleep|tool_wait\w*|wait_for){_UNIT}"
    ),
    "blocks": re.compile(r"(\w+_)?prefix(_(len|tokens|size|id|group|hash|key)\w*)?|\w*(hash_ids|block_ids|hashes)"),
    "time": re.compile(rf"((\w+_)?timestamp|arriv\w+|(sent|received|started|submitted)(_at)?|date){_UNIT}"),
}


def shaping_role(key: str) -> str | None:
    """For a column whose neglect changes the load, however little it holds."""
    return next((role for role, name in _SHAPING.items() if name.fullmatch(snake(key))), None)


def names_question(key: str) -> bool:
    return bool(_QUESTION.fullmatch(snake(key)))


def names_label(key: str) -> bool:
    return bool(_LABEL.search(snake(key)))


def names_notes(key: str) -> bool:
    return bool(_NOTES.search(snake(key)))


def names_reply(key: str, has_other: bool = False) -> bool:
    """Code may be the answer or what the question is about."""
    name = snake(key)
    is_reply = _REPLY.search(name) or (not has_other and _REPLY_IF_NO_OTHER.search(name))
    return bool(is_reply) and not _MATERIAL.search(name)


def is_label(key: str, text: str) -> bool:
    """A name, an id, a link or a date, by its own look or by its column's."""
    if len(text) > _NAMED_LABEL_CHARACTERS:
        return False
    most_words = 1 if names_question(key) or len(text) > LABEL_CHARACTERS else 3
    return names_label(key) or (text.isascii() and len(text.split()) <= most_words)


def likely_columns(records: Sequence[SourceRecord]) -> list[Cure]:
    """For a file in no known format: the roles that would most likely read it."""
    weights: Counter[str] = Counter()
    for record in records:
        for key, value in record.items():
            if isinstance(listed := unpacked(value), list) and listed and is_message(listed[0]):
                return [Cure.naming(messages=key), _BY_HAND]
            if isinstance(value, str) and not is_number(value):
                weights[key] += 0 if is_label(key, value) else len(value)
    roles = {"reply": next(filter(names_reply, weights), None)}
    texts = [key for key, _ in (+weights).most_common() if not names_reply(key)]
    if not texts:
        return [_BY_HAND]
    prompt = next((key for key in texts if _LIKE_A_QUESTION.search(snake(key))), texts[0])
    roles = {"prompt": prompt, "passage": None if prompt == texts[0] else texts[0]} | roles
    return [Cure("pass {}", {"columns": {role: key for role, key in roles.items() if key}}), _BY_HAND]
