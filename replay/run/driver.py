"""A whole run: checks, warm-up, the shards, the journal, and the result."""

import contextlib
import math
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from replay.errors import InputError, ReplayError
from replay.run.gauges import as_columns, sampling
from replay.run.plan import Feed, Launch, check_files, local_cores, prepare_launch, trace_batches, warmup_batches
from replay.run.shard import cure_for
from replay.run.workers import Coordinator, Watcher, WorkerPool, connected, drive, local_pool, ray_pool
from replay.settings import Settings
from replay.trace.journal import Journal, Kind, frame, journal_path
from replay.trace.outcome import Stop, StopReason
from replay.trace.output import check_output
from replay.trace.read import TraceFile
from replay.trace.result import finish_result

_WARMUP_SLOTS = 4
_QUICK_ROWS, _QUICK_BYTES = 100_000, 200 << 20  # a larger result takes seconds to write


class Finished(NamedTuple):
    result: Path  # where it was asked for, unless that folder was renamed during the run
    stop: Stop | None


def run(trace: Path, output: Path, settings: Settings, watcher: Watcher, force: bool = False) -> Finished:
    """Replays the trace and writes the result, also if the run is cut short."""
    file = TraceFile(trace)
    check_output(output, force=True)
    with contextlib.ExitStack() as stack:
        journal = stack.enter_context(contextlib.closing(Journal(output)))
        journal.make_room(force, watcher.notify)
        check_output(output, force)
        launch = prepare_launch(file, settings, watcher.notify)
        samples = stack.enter_context(sampling(launch.plan.route, watcher.notify)) if settings.server_metrics else None
        pool = stack.enter_context(_pool_for(launch, watcher.notify))
        if settings.warmup:
            _warm_up(launch, watcher.notify)
        plans = launch.shard_plans(len(pool.workers) or 1)
        feed = Feed(trace_batches(file, launch.scan, len(plans)), len(plans), launch.plan.slots)
        coordinator = Coordinator(feed, len(plans), file.num_rows, watcher, journal)
        stack.enter_context(_stopping_on_signals(coordinator))
        metadata = launch.metadata()
        metadata["client"] |= {"workers": len(plans), "cores": pool.cores}
        _begin(journal, file, metadata)
        drive(pool, plans, coordinator)
        stop = coordinator.stop or coordinator.out_of_time
        ending = {"client": metadata["client"] | _client_figures(coordinator, pool), "stopped": stop}
        if samples is not None:
            ending["server_metrics"] = as_columns(samples, coordinator.start_ns or 0)
        if failure := coordinator.keep(frame(Kind.METADATA, ending)):
            raise ReplayError(f"The run stopped: {failure.message}. Free some space, then `replay recover {output}`.")
        if stop and stop.reason is StopReason.BAD_TRACE:
            raise InputError(f"{stop.message} The run stopped there; {journal_path(output)} keeps what was measured.")
        if file.num_rows > _QUICK_ROWS or file.unpacked_bytes() > _QUICK_BYTES:
            watcher.notify(f"Sending has ended. Writing the {file.num_rows:,} rows of {output}.")
        return Finished(finish_result(file, journal), stop)


def _begin(journal: Journal, trace: TraceFile, metadata: dict[str, Any]) -> None:
    try:
        journal.begin(trace.path, trace.fingerprint(), metadata)
    except OSError as error:
        journal.discard()
        raise InputError(
            f"Nothing was sent: {journal_path(journal.result)} could not be written ({error.strerror}). "
            "Free some space or choose another folder."
        ) from None


def _client_figures(coordinator: Coordinator, pool: WorkerPool) -> dict[str, float]:
    return {
        "busy": round(max(update.busy for update in coordinator.latest), 3),
        "unstamped_reads": sum(update.unstamped_reads for update in coordinator.latest),
        "clock_uncertainty_ns": pool.clock_uncertainty_ns(),
    }


@contextlib.contextmanager
def _pool_for(launch: Launch, notify: Callable[[str], None]) -> Iterator[WorkerPool]:
    if launch.settings.ray:
        with connected(launch.settings.ray) as cores, ray_pool(launch.workers_for(cores, notify), cores) as pool:
            yield pool
        return
    workers = launch.workers_for(local_cores(), notify)
    check_files(math.ceil(launch.scan.at_once / workers))
    with local_pool(workers, local_cores()) as pool:
        yield pool


def _warm_up(launch: Launch, notify: Callable[[str], None]) -> None:
    count, plan = launch.settings.warmup, launch.plan
    notify(f"Warming up with {count} requests.")
    plan = msgspec.structs.replace(
        plan,
        body=replace(plan.body, salt=None),  # it would be a prefix shared with the measured prompts
        id_prefix=f"{plan.id_prefix}warmup-",
        slots=min(count, plan.slots or _WARMUP_SLOTS),
        closed_loop=True,
        duration_ns=None,
    )
    coordinator = Coordinator(Feed(warmup_batches(launch.trace, count), 1, None), 1, count, Watcher(), None)
    with local_pool(1, 1) as pool:
        drive(pool, [plan], coordinator)
    if failed := coordinator.progress.failed:
        error = coordinator.progress.last_error.rstrip(".")
        if failed == coordinator.progress.finished:
            raise ReplayError(f"Every warm-up request failed: {error}. {cure_for(error)}")
        notify(f"{failed} of the {count} warm-up requests failed: {error}.")


@contextlib.contextmanager
def _stopping_on_signals(coordinator: Coordinator) -> Iterator[None]:
    def stop(number: int, frame: object) -> None:
        name = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        coordinator.halt(Stop(StopReason.INTERRUPTED, f"stopped by {name}"))

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
            for number in (signal.SIGINT, signal.SIGTERM, *hangup):
                stack.callback(signal.signal, number, signal.signal(number, stop) or signal.SIG_DFL)
        yield
