"""Samples the server's Prometheus gauges during a run."""

import contextlib
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from replay.net import Unreachable
from replay.run.shard.messages import Route

_PERIOD_S = 0.5
_GAUGES = {  # by the names of vLLM, NIM and TensorRT-LLM; SGLang; llama.cpp; TGI; and Dynamo
    "running": "num_requests_running|num_running_reqs|requests_processing|batch_current_size",
    "waiting": "num_requests_waiting|num_queue_reqs|requests_deferred|queue_size|frontend_queued_requests",
    "kv_cache": "kv_cache_usage_perc|gpu_cache_usage_perc|kv_cache_utilization|token_usage|kv_cache_usage_ratio",
}
_HELD = "frontend_inflight_requests"  # Dynamo's, which counts the waiting ones too

Sample = dict[str, float | None]
Samples = list[tuple[int, dict[str, Sample]]]  # each with its time on the monotonic clock, and by URL


def parse_gauges(text: str) -> Sample:
    sample = {key: _total(key, _values(names, text)) for key, names in _GAUGES.items()}
    if (held := _total("running", _values(_HELD, text))) is not None:
        sample["running"] = max(held - (sample["waiting"] or 0), 0)
    return sample


def read_gauges(route: Route) -> Sample:
    return _first_gauges(route, _places(route))


@contextlib.contextmanager
def sampling(routes: Sequence[Route], notify: Callable[[str], None]) -> Iterator[Samples]:
    """Yields a list that grows with samples."""
    replicas = {route.target.shown: (route, _places(route)) for route in routes}
    samples: Samples = []
    stopping = threading.Event()

    def take() -> list[str]:
        """Returns the replicas that gave nothing."""
        taken = dict(zip(replicas, readers.map(lambda each: _first_gauges(*each), replicas.values()), strict=True))
        silent = [url for url, sample in taken.items() if not _has_any(sample)]
        if len(silent) < len(taken):
            samples.append((time.monotonic_ns(), taken))
        return silent

    def keep_taking() -> None:
        while not stopping.wait(_PERIOD_S):
            take()

    with ThreadPoolExecutor(32) as readers:
        if silent := take():
            notify(f"The /metrics of {', '.join(silent)} has no gauge that replay knows (llama.cpp needs --metrics).")
        thread = threading.Thread(target=keep_taking, daemon=True)
        thread.start()
        try:
            yield samples
        finally:
            stopping.set()
            thread.join()


def as_columns(samples: Samples, start_ns: int) -> dict[str, Any]:
    """The JSON of a result's `server_metrics`."""
    kept = [taken for at_ns, taken in samples if at_ns >= start_ns]
    columns: dict[str, Any] = {"time_ns": [at_ns - start_ns for at_ns, _ in samples if at_ns >= start_ns]}
    columns |= {key: [_total(key, [each[key] for each in taken.values()]) for taken in kept] for key in _GAUGES}
    if kept and len(kept[0]) > 1:
        columns["by_url"] = {url: {key: [taken[url][key] for taken in kept] for key in _GAUGES} for url in kept[0]}
    return columns


def _places(route: Route) -> list[str]:
    """The usual one, NIM's and TensorRT-LLM's."""
    own = route.target.path("/metrics")
    return list(
        dict.fromkeys(
            own.replace("/v1/metrics", path, 1) for path in ("/metrics", "/v1/metrics", "/prometheus/metrics")
        )
    )


def _first_gauges(route: Route, places: list[str]) -> Sample:
    """Leaves only the place that has gauges in the list, once it is found."""
    with contextlib.suppress(Unreachable):
        for path in places:
            if _has_any(sample := parse_gauges(route.get(path, 2).body.decode(errors="replace"))):
                places[:] = [path]
                return sample
    return dict.fromkeys(_GAUGES)


def _has_any(sample: Sample) -> bool:
    return any(value is not None for value in sample.values())


def _values(names: str, text: str) -> list[float]:
    lines = re.findall(
        rf"^(?:[a-z]+[:_])?(?:{names})(\{{.*\}})? +(\d+(?:\.\d*)?(?:[eE][+-]?\d+)?)(?: |\r?$)", text, re.M
    )
    totals = [(labels, value) for labels, value in lines if 'priority=""' in labels]  # SGLang gives its parts too
    return [float(value) for _, value in totals or lines]


def _total(key: str, values: Sequence[float | None]) -> float | None:
    """Requests are summed over engines and replicas, and the share of the cache in use is averaged."""
    known = [value for value in values if value is not None and math.isfinite(value)]
    return sum(known) / (len(known) if key == "kv_cache" else 1) if known else None
