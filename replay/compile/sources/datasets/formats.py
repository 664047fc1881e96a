"""The formats that we know, and which column plays which role in each."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from replay.compile.conversation import Conversation
from replay.compile.sources.call import Call
from replay.compile.sources.datasets.chats import (
    REQUEST_FIELDS,
    is_transcript,
    read_chat,
    read_prompt,
    read_rounds,
    read_transcript,
)
from replay.compile.sources.datasets.lengths import read_lengths
from replay.compile.sources.datasets.requests import BODY_FIELDS, is_bare_request, read_bare_request, read_request
from replay.compile.sources.dialects import api_of, is_message
from replay.compile.sources.reading import Binding, Reading
from replay.compile.sources.values import BadRow, SourceRecord, SourceRow, inside, is_number, plain, shown, unpacked

_ADDITIONS = ("passage", "choices")  # not guessed once the user has said what the prompt is


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    read: Callable[[SourceRow, Reading], Conversation | Call]
    needs: set[str]
    columns: Mapping[str, str]  # for each role, the names that it goes by, likeliest first
    time_unit: str | None = None
    block_tokens: int | None = None
    shows: Callable[[SourceRow], bool] = lambda row: True  # for a format that no one column gives away

    @property
    def has_text(self) -> bool:
        return "input_tokens" not in self.needs

    def bind(self, keys: Iterable[str], named: Mapping[str, str]) -> Binding:
        """`named` holds the user's choices; an empty one turns a role off."""
        present: dict[str, str] = {}
        for each in keys:
            present.setdefault(plain(each), each)
        binding: Binding = {}
        guessed = [role for role in self.columns if not ("prompt" in named and role in _ADDITIONS)]
        for role in dict.fromkeys([*(role for role in self.columns if role in named), *guessed]):
            for name in [named[role]] if role in named else self.columns[role].split():
                first, *inner = [name] if plain(name) in present else name.split(".")
                if plain(first) not in present:
                    continue
                key = name if name in present.values() else present[plain(first)]
                if name and (role in named or (key, *inner) not in binding.values()):
                    binding[role] = (key, *inner)
                    break
        return binding

    def fits(self, row: SourceRow) -> bool:
        """Names alone can mislead: `input` may hold a length, and `conversation` an id."""
        looks = (_LOOKS[role](row[role]) for role in self.needs & _LOOKS.keys())
        return self.needs <= row.keys() and all(looks) and self.shows(row)


def as_record(value: Any) -> SourceRecord:
    if isinstance(value, dict):
        return value
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, str | list):
        return {"prompt" if isinstance(value, str) else "messages": value}
    raise BadRow(f"is {shown(value)}, not an object")


def by_role(record: SourceRecord, binding: Binding) -> SourceRow:
    return {role: record[keys[0]] if len(keys) == 1 else _within(record, keys) for role, keys in binding.items()}


def _within(record: SourceRecord, keys: tuple[str, ...]) -> Any:
    return inside(unpacked(record[keys[0]]), *keys[1:])


def _is_body(value: Any) -> bool:
    return api_of(value) is not None if isinstance(value, dict) else bool(re.match(r'\s*\{\s*"', str(value)))


def _is_chat(value: Any) -> bool:
    return isinstance(messages := unpacked(value), list) and bool(messages) and is_message(messages[0])


def _has_rounds(row: SourceRow) -> bool:
    return isinstance(rounds := unpacked(row["messages"]), list) and bool(rounds) and _is_chat(rounds[0])


def _has_steps(row: SourceRow) -> bool:
    return _is_chat(row["messages"]) and not _is_chat(row["notes"])


_LOOKS: dict[str, Callable[[Any], bool]] = {
    "messages": lambda value: isinstance(value, list) or bool(re.match(r'\s*\[[\s\[]*[{"]', str(value))),
    "transcript": lambda value: is_transcript(value) or _is_chat(value),
    "prompt": lambda value: isinstance(value, str) and not is_number(value),
    "body": _is_body,
}


def _with_units(names: str) -> str:
    return " ".join(
        name + unit for name in names.split() for unit in ("", "_s", "_sec", "_seconds", "_ms", "_us", "_ns")
    )


_TIME = _with_units("timestamp time ts arrival arrival_time arrived_at start_time request_time datetime created_at")
_OUTPUT = (
    "output_tokens output_length output_len output_toks completion_tokens generated_tokens response_tokens "
    "num_decode_tokens num_output_tokens expected_output_len"
)
_INPUT = (
    "input_tokens input_length input_len input_toks prompt_tokens prompt_length prompt_len context_tokens "
    "request_tokens num_prefill_tokens num_input_tokens"
)
_ANY = {"time": "", "model": "", "tag": "tag", "session": "session_id conversation_id", "delay": _with_units("delay")}
_REQUEST = _ANY | {"time": _TIME, "output_tokens": _OUTPUT}
_TEXT = _ANY | {
    "system": "system system_prompt system_instruction",
    "reply": "reply response completion answer output assistant solution",
    "output_tokens": _OUTPUT,
    "cap": "max_completion_tokens max_tokens max_new_tokens max_output_tokens",
    "images": "images image image_url image_path",
    "extra": "extra extra_body",
    "turn": "turn turn_index turn_id round",  # its place in a session
    **{name: name for name in REQUEST_FIELDS},
}
_ASKING = {
    "passage": "context contexts passage passages article document documents story prefix",
    "choices": "choices options",
    "reference": "answers ref_output target targets chosen canonical_solution reference ideal",
}
_LOG = _REQUEST | {
    "input_tokens": f"{_INPUT} input prompt",
    "output_tokens": f"{_OUTPUT} output completion",
    "blocks": "hash_ids block_ids",
    "tag": "tag type model",
    "images": "num_images",
}
_TIMED = {"time", "input_tokens", "output_tokens"}
_BAILIAN = _LOG | {"chat": "chat_id", "parent": "parent_chat_id"}
_SPLITWISE = _LOG | {"time": "arrival_timestamp", "input_tokens": "prompt_size", "output_tokens": "token_size"}
_BATCH = _ANY | {"body": "body params", "id": "custom_id method", "route": "url", "tag": "body.model params.model"}
_BATCH |= {"output_tokens": ""}
_BARE = (
    _REQUEST | {f"body.{name}": name for name in BODY_FIELDS} | {"reply": f"{_TEXT['reply']} {_ASKING['reference']}"}
)
_CHATS = "conversations conversation items chat dialog dialogue trajectory contents"
_SWE_AGENT = _TEXT | {"messages": "history", "notes": "trajectory", "report": "info", "settings": "replay_config"}
_ALPACA = _TEXT | {"prompt": "instruction", "context": "input context", "history": "history"} | _ASKING
_PROMPTS = _TEXT | {"prompt": "prompt question query text text_input input inputs problem human", "time": _TIME}
_CHAT = _TEXT | {"reference": "chosen"}

FORMATS = (  # most specific first: Bailian's rows hold all of Mooncake's keys
    Format("bailian", read_lengths, _TIMED | {"blocks", "chat"}, _BAILIAN, time_unit="s", block_tokens=16),
    Format(
        "mooncake", read_lengths, _TIMED | {"blocks"}, _LOG | {"blocks": "hash_ids"}, time_unit="ms", block_tokens=512
    ),
    Format("azure", read_lengths, _TIMED, _LOG | {"input_tokens": "ContextTokens", "output_tokens": "GeneratedTokens"}),
    Format(
        "burstgpt",
        read_lengths,
        _TIMED,
        _LOG | {"input_tokens": "RequestTokens", "output_tokens": "ResponseTokens"},
        "s",
    ),
    Format("splitwise", read_lengths, _TIMED, _SPLITWISE, time_unit="s"),
    Format("batch", read_request, {"body", "id"}, _BATCH),
    Format("bodies", read_bare_request, set(), _BARE, shows=is_bare_request),
    Format("openai", read_chat, {"messages"}, _CHAT | {"messages": "messages prompt", "time": _TIME}),
    Format("swe-agent", read_chat, {"messages", "notes"}, _SWE_AGENT, shows=_has_steps),
    Format("sharegpt", read_chat, {"messages"}, _CHAT | {"messages": _CHATS}),
    Format("mt-bench", read_chat, {"messages"}, _TEXT | {"messages": "turns", "tag": "category"}),
    Format(
        "bfcl",
        read_rounds,
        {"messages"},
        _TEXT | {"messages": "question", "tools": "function tools"},
        shows=_has_rounds,
    ),
    Format("requests", read_request, {"body"}, _REQUEST | {"body": "payload request body", "reply": "response"}),
    # Their other long columns tell of the prompt, and are no part of it.
    Format("magpie", read_prompt, {"prompt", "intent", "notes"}, _ALPACA | {"intent": "intent", "notes": "knowledge"}),
    Format("cosmopedia", read_prompt, {"prompt", "notes"}, _PROMPTS | {"notes": "seed_data", "reference": "text"}),
    Format("alpaca", read_prompt, {"prompt"}, _ALPACA),
    Format("prompts", read_prompt, {"prompt"}, _PROMPTS | {"context": "", "history": "history"} | _ASKING),
    Format("log", read_lengths, {"input_tokens"}, _LOG),
    Format("transcripts", read_transcript, {"transcript"}, _TEXT | {"transcript": "chosen transcript"}),
)
# The formats whose columns are guessed from common names.
GENERIC = tuple(each for each in FORMATS if each.name in ("prompts", "log"))
TEXT = Format("text", read_prompt, {"prompt"}, {"prompt": "prompt"})  # rows that are bare strings
ALIASES = {
    **dict.fromkeys(("lmsys", "wildchat"), "sharegpt"),
    **dict.fromkeys(("responses", "anthropic"), "bodies"),
    "messages": "openai",
    "openaibatch": "batch",
}
