"""The formats that we know, and which column plays which role in each."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from replay.compile.conversation import Conversation
from replay.compile.sources.chats import REQUEST_FIELDS, read_batch, read_chat, read_prompt
from replay.compile.sources.logs import read_log
from replay.compile.sources.row import Reading, Row
from replay.compile.sources.values import is_number

Binding = dict[str, tuple[str, ...]]  # for each role, the keys that lead to its value


@dataclass(frozen=True)
class Format:
    name: str
    read: Callable[[Row, Reading], Conversation]
    needs: set[str]
    columns: Mapping[str, str]  # for each role, the names that it goes by, likeliest first
    time_unit: str | None = None
    block_tokens: int | None = None

    def bind(self, keys: Iterable[str], named: Mapping[str, str]) -> Binding:
        """`named` holds the user's choices; an empty one turns a role off."""
        present: dict[str, str] = {}
        for each in keys:
            present.setdefault(plain(each), each)
        binding: Binding = {}
        for role in sorted(self.columns, key=lambda role: role not in named):
            for name in [named[role]] if role in named else self.columns[role].split():
                first, *inner = [name] if plain(name) in present else name.split(".")
                key = name if name in present.values() else present.get(plain(first))
                if name and key is not None and (role in named or (key, *inner) not in binding.values()):
                    binding[role] = (key, *inner)
                    break
        return binding

    def fits(self, row: Row) -> bool:
        """Names alone can mislead: `input` may hold a length, and `conversation` an id."""
        return self.needs <= row.keys() and all(_LOOKS[role](row[role]) for role in self.needs & _LOOKS.keys())


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def unit_in(name: str) -> str | None:
    """The unit that a column's name states, as in `arrival_ms` or `Time (s)`."""
    stated = re.search(r"(?:[\W_]|(?<=[a-z])(?=[A-Z]))(?i:(ms|us|ns|s)(?:ec|econds)?)\W*$", name)
    return stated[1].lower() if stated else None


_LOOKS: dict[str, Callable[[Any], bool]] = {
    "messages": lambda value: isinstance(value, list) or bool(re.match(r'\s*\[\s*[{"]', str(value))),
    "prompt": lambda value: isinstance(value, str) and not is_number(value),
}

_TIMES = "timestamp time ts arrival arrival_time arrived_at start_time request_time datetime created_at"
_TIME = " ".join(name + unit for name in _TIMES.split() for unit in ("", "_s", "_sec", "_seconds", "_ms", "_us", "_ns"))
_OUTPUT = (
    "output_tokens output_length output_len output_toks completion_tokens generated_tokens response_tokens "
    "num_decode_tokens num_output_tokens expected_output_len"
)
_INPUT = (
    "input_tokens input_length input_len input_toks prompt_tokens prompt_length prompt_len context_tokens "
    "request_tokens num_prefill_tokens num_input_tokens"
)
_ANY = {"time": "", "model": "", "tag": "tag"}
_TEXT = _ANY | {
    "system": "system system_prompt",
    "reply": "reply response completion answer output assistant solution",
    "output_tokens": _OUTPUT,
    "cap": "max_completion_tokens max_tokens max_new_tokens",
    **{name: name for name in REQUEST_FIELDS},
}
_LOG = _ANY | {
    "time": _TIME,
    "input_tokens": f"{_INPUT} input prompt",
    "output_tokens": f"{_OUTPUT} output completion",
    "blocks": "hash_ids block_ids",
    "session": "session_id conversation_id",
    "tag": "tag type model",
    "images": "num_images",
}
_TIMED = {"time", "input_tokens", "output_tokens"}
_BAILIAN = _LOG | {"chat": "chat_id", "parent": "parent_chat_id"}
_ALPACA = _TEXT | {"prompt": "instruction", "context": "input context", "history": "history"}
_PROMPTS = _TEXT | {
    "prompt": "prompt question query text text_input input inputs problem human",
    "context": "",
    "time": _TIME,
}

FORMATS = (  # most specific first: Bailian's rows hold all of Mooncake's keys
    Format("bailian", read_log, _TIMED | {"blocks", "chat"}, _BAILIAN, time_unit="s", block_tokens=16),
    Format("mooncake", read_log, _TIMED | {"blocks"}, _LOG | {"blocks": "hash_ids"}, time_unit="ms", block_tokens=512),
    Format("azure", read_log, _TIMED, _LOG | {"input_tokens": "ContextTokens", "output_tokens": "GeneratedTokens"}),
    Format(
        "burstgpt", read_log, _TIMED, _LOG | {"input_tokens": "RequestTokens", "output_tokens": "ResponseTokens"}, "s"
    ),
    Format("batch", read_batch, {"body", "id"}, _ANY | {"body": "body", "id": "custom_id method", "tag": "body.model"}),
    Format("openai", read_chat, {"messages"}, _TEXT | {"messages": "messages prompt", "time": _TIME}),
    Format("sharegpt", read_chat, {"messages"}, _TEXT | {"messages": "conversations conversation items chat dialog"}),
    Format("mt-bench", read_chat, {"messages"}, _TEXT | {"messages": "turns", "tag": "category"}),
    Format("alpaca", read_prompt, {"prompt"}, _ALPACA),
    Format("prompts", read_prompt, {"prompt"}, _PROMPTS),
    Format("log", read_log, {"input_tokens"}, _LOG),
)
GENERIC = FORMATS[-2:]  # whose columns are guessed from common names
TEXT = Format("text", read_prompt, {"prompt"}, {"prompt": "prompt"})  # rows that are bare strings
ALIASES = {"lmsys": "sharegpt", "wildchat": "sharegpt", "messages": "openai", "openaibatch": "batch"}
