"""`client_lag` and `burst_delivery`: times that are not the server's own.

Both can show as tokens that arrive together. `stamp_error_ns` tells them apart: if the client may have been away for
the silence before a burst, the burst is its own doing.
"""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from replay.analyze.batch import Batch
from replay.analyze.caveats import Caveat, Code
from replay.analyze.metrics import MS, Floats
from replay.trace.metadata import ClientInfo, RunMetadata

# How late the client may be, and for what share of the requests, before it moves their latencies. Whether it moved
# the load is another question, and the load check's.
_STALL_MS = 100  # for none
_HICCUP_MS, _HICCUP_SHARE = 20, 0.01  # any busy machine is late by less than this now and then
_CALM_MS, _CALM_SHARE = 4, 0.9  # `stamp_error_ns` is a bound, and comes near this in a perfect run
_SHARE_OF_TTFT = 0.05  # less than this moves no verdict
_MERGED_SHARE = 0.2  # of all gaps

_BURST_SHARE = 0.1  # of the replies long enough to tell
_FEWEST_TO_TELL = 4  # tokens, events or episodes
_TOKENS_AT_ONCE = 16  # more than speculative decoding or a stream interval puts in one event
_TARGET_BUSY = 0.5  # of a core, for each worker
_BUFFERED = (
    "arrived in bursts, not token by token, so TPOT and ITL do not show decode speed and TTFT may be too high; E2E and "
    "throughput hold. Turn off buffering in any proxy on the way (in nginx, `proxy_buffering off`), or go straight to "
    "the server."
)
_PACKED = (
    "came in events of many tokens each, so ITL is not per token, and TTFT includes all the tokens of the first "
    "event; E2E and throughput hold. Make the server send each token by itself (lower its stream interval)."
)


class Lateness:
    columns = ("stamp_error_ns",)

    def __init__(self, run: RunMetadata) -> None:
        self._client = run.client
        self._counts: Counter[str] = Counter()
        self._worst_lag_ms = self._worst_stamp_ms = 0.0

    def add(self, rows: Batch) -> None:
        lag, stamp = np.nan_to_num(rows.lag), np.nan_to_num(rows["stamp_error_ns"]) / MS
        self._worst_lag_ms = lag.max(initial=self._worst_lag_ms)
        self._worst_stamp_ms = stamp.max(initial=self._worst_stamp_ms)
        late_ms, felt_ms = np.maximum(lag, stamp), np.nan_to_num(np.fmin(rows.ttft, rows.e2el)) * _SHARE_OF_TTFT
        felt = (late_ms > felt_ms) | (stamp > rows.tpot)

        together = _gaps_near_zero(rows)
        instants = rows.events - together
        long_enough = rows.ok & (rows.tokens.shown >= _FEWEST_TO_TELL) & (rows.events > 0)
        in_bursts = long_enough & (
            ((together > rows.gaps / 2) & (rows.events >= _FEWEST_TO_TELL))
            | (rows.tokens.shown >= _TOKENS_AT_ONCE * instants)
            | ((rows.tokens.shown > _TOKENS_AT_ONCE / 2) & (instants == 1))
        )
        between_ms = rows.ms("first_token_ns", "last_token_ns") / np.maximum(instants - 1, 1)
        silence_ms = np.where(instants > 1, between_ms, np.minimum(rows.ttft, 2 * _STALL_MS))
        explained = stamp >= silence_ms / 2
        merged = rows.ok & explained & ((stamp > _CALM_MS) | (instants > _FEWEST_TO_TELL))

        found = {
            "started": ~np.isnan(rows["started_ns"]),
            "stalled": late_ms >= _STALL_MS,
            "hiccups": felt & (late_ms > _HICCUP_MS),
            "steadily": late_ms > np.maximum(felt_ms, _CALM_MS),
            "gaps": rows.gaps[rows.ok],
            "merged_gaps": together[merged],
            "merged": merged & (together > 0),
            "long_enough": long_enough,
            "buffered": in_bursts & ~explained,
            "packed": in_bursts & ~explained & (together <= rows.gaps / 2),
        }
        self._counts.update({name: int(values.sum()) for name, values in found.items()})

    def notes(self) -> list[str]:
        client, notes = self._client, []
        if client.proxy:
            notes.append("Requests went through a proxy, so its delay is in every figure.")
        many_unstamped = (client.unstamped_reads or 0) > max(_HICCUP_SHARE * self._counts["started"], 1)
        if many_unstamped or client.transport == "aiohttp":
            which = f"{client.unstamped_reads:,} reads" if many_unstamped else "With the aiohttp transport, reads"
            notes.append(
                f"{which} had no time from the kernel, and were timed when the client got to them: at most "
                f"{self._worst_stamp_ms:,.1f} ms late."
            )
        return notes

    def warnings(self, mean_in_flight: float) -> Iterator[Caveat]:
        counts = self._counts
        if touched := self._touched_by_lateness(max(mean_in_flight, 1)):
            yield Caveat(
                Code.CLIENT_LAG,
                f"The client fell behind on {touched:,} of {max(counts['started'], touched):,} requests: it sent up to "
                f"{self._worst_lag_ms:,.1f} ms late and read up to {self._worst_stamp_ms:,.1f} ms late. Latencies may "
                f"hold that delay. {workers_advice(self._client)}",
            )
        if counts["buffered"] >= max(_BURST_SHARE * counts["long_enough"], 1 if counts["long_enough"] < 4 else 2):
            what = _PACKED if counts["packed"] > counts["buffered"] / 2 else _BUFFERED
            yield Caveat(Code.BURST_DELIVERY, f"{counts['buffered']:,} of {counts['long_enough']:,} replies {what}")

    def _touched_by_lateness(self, in_flight: float) -> int:
        """How many requests the client's lateness touched, or 0 if it could not move the figures."""
        counts, started = self._counts, self._counts["started"]
        # One hiccup touches every open stream, so a habit shows only in several whole sets of them.
        matters = {
            "stalled": counts["stalled"] > 0,
            "hiccups": counts["hiccups"] >= _HICCUP_SHARE * started,
            "steadily": counts["steadily"] >= max(_CALM_SHARE * started, _FEWEST_TO_TELL * in_flight),
            "merged": counts["merged_gaps"] >= _MERGED_SHARE * counts["gaps"],
        }
        return max((counts[name] for name in matters if matters[name]), default=0)


def _gaps_near_zero(rows: Batch) -> Floats:
    """How many of each reply's gaps are far below its pace. A fast server's steady stream has none."""
    pace_ms = rows.e2el / np.maximum(rows.tokens_out, 1)
    near_zero = rows.itl < np.repeat(np.clip(pace_ms / 10, 0.05, 0.8), rows.gaps)
    owners = np.searchsorted(np.cumsum(rows.gaps), np.flatnonzero(near_zero), "right")
    return np.bincount(owners, minlength=len(rows)).astype(np.float64)


def workers_advice(client: ClientInfo) -> str:
    busy, workers, cores = client.busy, max(client.workers or 1, 1), client.cores
    if busy is None:
        return f"The file does not say how busy the client was: try `--workers {2 * workers}` on idle cores."
    needed = math.ceil(busy * workers / _TARGET_BUSY)
    if needed <= workers:
        return (
            f"It used only {busy:.0%} of a core, so `--workers {workers}` would do: it was stalled. Look for other "
            "work on its cores (the server too), a CPU limit, swapping or a suspended process."
        )
    advice = f"Its busiest worker used {busy:.0%} of a core; `--workers {needed}` would do"
    if cores and needed > cores:
        return f"{advice}, which is more than this machine has cores ({cores}): add machines with `--ray`."
    return f"{advice}."
