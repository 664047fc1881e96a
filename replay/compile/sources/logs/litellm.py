"""LiteLLM's logs: the rows of its spend log, and its standard logging payloads."""

import functools
import math
from collections import Counter
from collections.abc import Iterator

from replay.compile.conversation import Skip
from replay.compile.sources.blocks import block_ids
from replay.compile.sources.call import Call, Found, Outcome
from replay.compile.sources.logs.fields import name, options
from replay.compile.sources.logs.reader import LogReader
from replay.compile.sources.values import SourceRecord, first, tokens, unpacked

_CALL_TYPES = ("completion", "text_completion", "responses", "anthropic_messages", "generate_content")
_CACHED = " ".join(
    f"{usage}.{key}"
    for usage in ("metadata.usage_object", "response.usage")
    for key in ("prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens", "cache_read_input_tokens")
)
_ADDED_BY_THE_PROXY = ("metadata", "litellm_", "proxy_server_request", "secret_fields", "provider_specific", "user")


class LiteLlm(LogReader):
    name = "litellm"
    keys = (
        "request_id id call_type startTime endTime model model_group session_id trace_id status cache_hit metadata "
        "prompt_tokens completion_tokens total_tokens messages response proxy_server_request model_parameters"
    )

    @staticmethod
    def shows(record: SourceRecord) -> bool:
        return record.keys() >= {"call_type", "startTime"}

    @functools.cached_property
    def _calls(self) -> list[Call]:
        return []

    def pieces(self, record: SourceRecord) -> list[tuple[str, SourceRecord]]:
        return [("", record | {"metadata": unpacked(record.get("metadata"))})]

    def read(self, record: SourceRecord) -> list[Found]:
        outcome = Outcome.ANSWERED
        if name(record, "status metadata.status") == "failure":
            code = name(record, "error_information.error_code metadata.error_information.error_code")
            outcome = Outcome.RATE_LIMITED if code == "429" else Outcome.FAILED
        elif str(record.get("cache_hit")).lower() == "true":
            raise Skip("calls that the proxy answered from its own cache")
        kind = (name(record, "call_type") or "").removesuffix("_stream")
        if outcome is Outcome.ANSWERED and kind not in _CALL_TYPES and kind.removeprefix("a") not in _CALL_TYPES:
            raise Skip("calls that generate no text, such as embeddings")
        end = first(record, "endTime")
        call = Call(
            id=name(record, "request_id id"),
            start_ns=self.instant_ns(record.get("startTime"), "s"),
            end_ns=self.instant_ns(end, "s") if end else None,
            outcome=outcome,
            session=name(record, "session_id trace_id"),
            tag=name(record, "model_group model"),
            input_tokens=tokens(record, "prompt_tokens") or 0,
            cached_tokens=tokens(record, _CACHED),
            output_tokens=tokens(record, "completion_tokens"),
            total_tokens=tokens(record, "total_tokens"),
            reply=self.reply_in(record.get("response")),
        )
        self._take_prompt(call, record, kind)
        hashes = first(record, "metadata.spend_logs_metadata.prefix_block_hashes")
        if isinstance(ids := first(hashes, "hash_ids"), list):
            # They are of LiteLLM's own rendering of the prompt, which may have more or fewer blocks than the server's.
            call.block_tokens = size = tokens(hashes, "block_size") or 512
            most = math.ceil(call.input_tokens / size)
            call.blocks = block_ids(ids[:most], call.input_tokens, size, all_named=False)
        self._calls.append(call)
        return []

    def end(self) -> Iterator[Found]:
        sizes = Counter(call.session for call in self._calls)
        for call in self._calls:
            call.loose = sizes[call.session] == 1  # the proxy makes up an id for each request that brings none
            yield call

    def _take_prompt(self, call: Call, record: SourceRecord, kind: str) -> None:
        sent = unpacked(first(record, "proxy_server_request.body proxy_server_request"))
        if isinstance(sent, dict) and sent.keys() & {"messages", "input", "prompt"}:
            body = {key: value for key, value in sent.items() if not key.startswith(_ADDED_BY_THE_PROXY)}
            if self.take_request(call, body, "messages" if "anthropic" in kind else None):
                return
        messages, stated = unpacked(record.get("messages")), unpacked(record.get("model_parameters"))
        if isinstance(messages, str) and "text" in kind:
            self.take_request(call, options(stated) | {"prompt": messages})
        else:
            system = first(stated, "system instructions")
            messages = [messages] if isinstance(messages, str) and not messages.startswith(("[", "{")) else messages
            self.take_request(call, options(stated) | {"system": system, "messages": messages}, "messages")
