"""What servers add to a reply about how they served it. No field of these ever fails a request, whatever it holds."""

from typing import Any

from replay.wire.events import SelfReport
from replay.wire.reply import Reply

_LONGEST_MS = 1e9  # 11 days
_LONGEST_NAME = 200


def note_self_report(reply: Reply, vllm: Any, llamacpp: Any, dynamo: Any) -> None:
    """Takes an event's `metrics`, `timings` and `nvext`."""
    if reply.self_report is None:
        reply.self_report = SelfReport()
    report = reply.self_report
    timing = _at(dynamo, "timing")
    report.queue_ns = _as_ns(_at(vllm, "queue_time_ms"), _at(timing, "prefill_wait_time_ms"), otherwise=report.queue_ns)
    prefill_ms = _at(vllm, "time_to_first_token_ms"), _at(llamacpp, "prompt_ms"), _at(timing, "prefill_time_ms")
    report.prefill_ns = _as_ns(*prefill_ms, otherwise=report.prefill_ns)
    report.decode_ns = _as_ns(
        _at(vllm, "generation_time_ms"), _at(llamacpp, "predicted_ms"), otherwise=report.decode_ns
    )
    worker = _at(_at(dynamo, "worker_id"), "decode_worker_id")
    if isinstance(worker, int | str):
        report.worker = str(worker)[:_LONGEST_NAME]


def _at(fields: Any, name: str) -> Any:
    return fields.get(name) if isinstance(fields, dict) else None


def _as_ns(*said_ms: Any, otherwise: int | None) -> int | None:
    for ms in said_ms:
        if type(ms) in (int, float) and 0 <= ms < _LONGEST_MS:
            return round(float(ms) * 1e6)
    return otherwise
