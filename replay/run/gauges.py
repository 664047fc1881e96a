"""Samples the server's Prometheus gauges during a run."""

import contextlib
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from replay.net import Unreachable
from replay.run.shard.messages import Route

_PERIOD_S = 0.5
_GAUGES = {  # by the names of vLLM, SGLang, llama.cpp and TGI
    "running": "num_requests_running|num_running_reqs|requests_processing|batch_current_size",
    "waiting": "num_requests_waiting|num_queue_reqs|requests_deferred|queue_size",
    "kv_cache": "kv_cache_usage_perc|gpu_cache_usage_perc|token_usage|kv_cache_usage_ratio",
}
_LINES = {key: re.compile(rf"^[a-z]+[:_](?:{names})(?:\{{.*\}})? +(\S+)", re.M) for key, names in _GAUGES.items()}

Sample = dict[str, float | None]


def parse_gauges(text: str) -> Sample:
    """Requests are summed over a server's engines, and the share of the cache in use is averaged."""
    sample: Sample = {}
    for key, line in _LINES.items():
        values = []
        for value in line.findall(text):
            with contextlib.suppress(ValueError):
                values.append(float(value))
        total = sum(values) / (len(values) if key == "kv_cache" else 1) if values else math.nan
        sample[key] = total if math.isfinite(total) else None
    return sample


def read_gauges(route: Route) -> Sample:
    path = route.target.path("/metrics").replace("/v1/metrics", "/metrics", 1)
    try:
        return parse_gauges(route.get(path, 2).body.decode(errors="replace"))
    except Unreachable:
        return dict.fromkeys(_GAUGES)


@contextlib.contextmanager
def sampling(route: Route, notify: Callable[[str], None]) -> Iterator[list[tuple[int, Sample]]]:
    """Yields a list that grows with samples, each with its time on the monotonic clock."""
    samples: list[tuple[int, Sample]] = []
    stopping = threading.Event()

    def take() -> None:
        sample = read_gauges(route)
        if any(value is not None for value in sample.values()):
            samples.append((time.monotonic_ns(), sample))

    def keep_taking() -> None:
        while not stopping.wait(_PERIOD_S):
            take()

    take()
    if not samples:
        notify("The server's /metrics has no gauge that replay knows (llama.cpp needs --metrics).")
    thread = threading.Thread(target=keep_taking, daemon=True)
    thread.start()
    try:
        yield samples
    finally:
        stopping.set()
        thread.join()


def as_columns(samples: list[tuple[int, Sample]], start_ns: int) -> dict[str, Sequence[float | None]]:
    kept = [(at_ns - start_ns, sample) for at_ns, sample in samples if at_ns >= start_ns]
    return {"time_ns": [at_ns for at_ns, _ in kept], **{key: [each[key] for _, each in kept] for key in _GAUGES}}
