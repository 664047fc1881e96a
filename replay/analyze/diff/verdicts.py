"""The rules that turn two sides' figures into `worse`, `better` or `unclear`."""

import math
from collections.abc import Sequence
from typing import Any

from replay.analyze.diff.side import COMPARED_LATENCIES, RATES, Run, resample
from replay.analyze.diff.statistics import ALPHA, BLOCKS, Estimate, block_draws, bootstrap, geometric_mean, holm, welch
from replay.analyze.distribution import QUANTILES

Metric = dict[str, Any]

KEYS = (*(f"{statistic}_{name}_ms" for name in COMPARED_LATENCIES for statistic in ("mean", *QUANTILES)), *RATES)
HEADLINE = ("median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_tpot_ms", "median_e2el_ms", "output_throughput")
LEAST_CHANGE = {"bootstrap": 0.05, "welch": 0.02}
FEWEST_RUNS = 3
FEWEST_ROWS = 2 * BLOCKS
_LEAST_WAIT_MS = 5  # a smaller change of the wait is the client's jitter, however large as a share

# A side that lost this much more of its requests cannot win. A gets more room, lest a flake hide a regression.
_MOST_EXTRA_LOSS = {"a": 0.01, "b": 0.001}


def method_for(a: Sequence[Run], b: Sequence[Run]) -> str:
    return "welch" if min(len(a), len(b)) >= FEWEST_RUNS else "bootstrap"


def losing_side(a: Sequence[Run], b: Sequence[Run]) -> str | None:
    """The side, if any, that failed or cut off clearly more of its requests."""
    extra = _lost_share(b) - _lost_share(a)
    return "b" if extra > _MOST_EXTRA_LOSS["b"] else "a" if -extra > _MOST_EXTRA_LOSS["a"] else None


def judge(a: Sequence[Run], b: Sequence[Run], paired: bool) -> dict[str, Metric]:
    method, loser = method_for(a, b), losing_side(a, b)
    figures = [[run.figures() for run in side] for side in (a, b)]
    values = {key: [[run[key] for run in side] for side in figures] for key in KEYS}
    if a[0].summary["slo"] is None:
        del values["request_goodput"]
    metrics = {key: _values_and_change(*sides) for key, sides in values.items()}
    obstacles = {key: _obstacle(key, figures) for key in values}
    testable = [key for key in values if not obstacles[key]]

    estimates: dict[str, Estimate] = {}
    if method == "welch":
        estimates = {key: welch(*values[key]) for key in testable}
    elif testable:
        of_a, of_b = resample(a, block_draws(0)), resample(b, block_draws(0 if paired else 1))
        found = {
            key: bootstrap(math.log(metrics[key]["b"] / metrics[key]["a"]), of_a[key], of_b[key]) for key in testable
        }
        estimates = {key: estimate for key, estimate in found.items() if estimate}

    # Every other metric is held to the strictest of Holm's steps.
    p_values = {key: len(HEADLINE) * estimate.p_value() for key, estimate in estimates.items()}
    p_values |= holm({key: estimates[key].p_value() if key in estimates else 1 for key in HEADLINE})
    for key, metric in metrics.items():
        low, high = estimates[key].interval() if key in estimates else (None, None)
        metric |= {"low": low, "high": high}
        if key in estimates:
            verdict, reason = _verdict(key, metric, method, p_values[key], loser)
        else:
            verdict, reason = "unclear", obstacles[key] or "a value of zero"
        weak = any(key in run["weak"] for side in figures for run in side)
        metric |= {"verdict": verdict, "reason": reason, "weak": weak, "headline": key in HEADLINE}
    return metrics


def _lost_share(runs: Sequence[Run]) -> float:
    owed = sum(_requests_owed(run.summary) for run in runs)
    return 1 - sum(int(run.summary["completed"]) for run in runs) / owed if owed else 1


def _requests_owed(summary: dict[str, Any]) -> int:
    """Those that it tried, or all if it was stopped by anything but `--duration`."""
    stopped = summary["stopped"]
    broken_off = isinstance(stopped, dict) and stopped.get("reason") != "duration"
    return int(summary["requests"] - (0 if broken_off else summary["statuses"].get("unsent", 0)))


def _values_and_change(*sides: list[Any]) -> Metric:
    a, b = (
        None if None in runs else geometric_mean(runs) if min(runs) > 0 else sum(runs) / len(runs) for runs in sides
    )
    return {"a": a, "b": b, "change": b / a - 1 if a and b is not None else None}


def _obstacle(key: str, figures: list[list[dict[str, Any]]]) -> str | None:
    """Why no interval can be given, if none can."""
    values = [run[key] for side in figures for run in side]
    if None in values:
        return "no value"
    if min(values) <= 0:
        return "a value of zero"

    def rows(run: dict[str, Any]) -> int:
        latency = "tpot" if "_itl_" in key else key.split("_")[1]  # one reply's many gaps are not independent
        return int(run["samples"].get(latency, run["completed"]))

    by_run = [[rows(run) for run in side] for side in figures]
    enough = sum if min(map(len, by_run)) >= FEWEST_RUNS else min
    return "too few requests" if min(map(enough, by_run)) < FEWEST_ROWS else None


def _verdict(key: str, metric: Metric, method: str, p_value: float, loser: str | None) -> tuple[str, str | None]:
    """The verdict, and for `unclear` the reason."""
    least, change = LEAST_CHANGE[method], metric["change"]
    if abs(change) < least or ("_wait_" in key and abs(metric["b"] - metric["a"]) < _LEAST_WAIT_MS):
        return "unclear", "a small change"
    if not (p_value < ALPHA if method == "welch" else metric["low"] > least or metric["high"] < -least):
        return "unclear", "too much noise"
    winner = "b" if (change > 0) == (key in RATES) else "a"
    if winner == loser:
        return "unclear", f"{loser.upper()} lost more requests"
    return "better" if winner == "b" else "worse", None
