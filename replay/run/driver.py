"""A whole run: checks, warm-up, the shards, the journal, and the result."""

import contextlib
import math
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from replay.errors import InputError, ReplayError, as_flag, spell
from replay.run.metrics.watch import Watch
from replay.run.plan import Feed, RunSetup, check_files, local_cores, prepare_run, shard_plans, workers_for
from replay.run.shard.messages import TokenCounts
from replay.run.workers import Coordinator, Progress, Watcher, WorkerPool, connected, drive, local_pool, ray_pool
from replay.settings import Settings
from replay.trace.journal import Journal, Kind, frame, journal_path
from replay.trace.outcome import Phase, Stop, StopReason
from replay.trace.output import check_output
from replay.trace.read import TraceFile
from replay.trace.result import finish_result
from replay.units import as_ns

_QUICK_ROWS, _QUICK_BYTES = 100_000, 200 << 20  # a larger result takes seconds to write


class Finished(NamedTuple):
    result: Path  # where it was asked for, unless that folder was renamed during the run
    stop: Stop | None


def run(trace: Path, output: Path, settings: Settings, watcher: Watcher, force: bool = False) -> Finished:
    """Replays the trace and writes the result, also if the run is cut short."""
    file = TraceFile(trace).first_pass().without_secrets()
    check_output(output, force=True, sources=[trace])
    with contextlib.ExitStack() as stack:
        journal = stack.enter_context(contextlib.closing(Journal(output, [trace])))
        journal.make_room(force, watcher.notify)
        check_output(output, force)
        _say_what_is_left_out(file, watcher.notify)
        setup = prepare_run(file, settings, watcher.notify)
        watched = setup.replicas if settings.server_metrics else []
        metrics = stack.enter_context(contextlib.closing(Watch(watched, setup.metrics_routes, watcher.notify)))
        pool = stack.enter_context(_pool_for(setup, watcher.notify))
        feed = Feed(setup, len(pool.workers) or 1)
        plans = shard_plans(setup, feed)
        max_idle_ns = None if settings.load.max_idle_s is None else as_ns(settings.load.max_idle_s)
        coordinator = Coordinator(
            feed, plans, max_idle_ns, _progress(setup), watcher, journal, metrics.begin, settings.stop_at_error_rate
        )
        metrics.await_ready()
        stack.enter_context(_stopping_on_signals(coordinator))
        metadata = setup.metadata()
        metadata["client"] |= {"workers": len(plans), "cores": pool.cores}
        _begin(journal, file, metadata, feed)
        if primers := sum(plan.primers for plan in plans):
            watcher.notify(f"Each user starts inside a conversation. First, {primers:,} requests prime the cache.")
        if settings.warmup:
            watcher.notify(f"Warming up with {settings.warmup} requests.")
        try:
            drive(pool, plans, coordinator)
        finally:
            if coordinator.start_ns is None:
                journal.discard()
        if coordinator.start_ns is None:
            raise _failure_before_start(coordinator.stop)
        stop = coordinator.stop or coordinator.out_of_time
        ending: dict[str, Any] = {
            "client": metadata["client"] | _client_figures(coordinator, pool),
            "stopped": _stored(stop),
        }
        ran_its_course = stop is None or stop.reason is StopReason.DURATION
        awaited_tokens = coordinator.progress.tokens if ran_its_course else 0
        awaits_idle = ran_its_course and setup.habits is not None
        if account := metrics.end(coordinator.start_ns, awaited_tokens, _unmeasured(coordinator), awaits_idle):
            ending["server_metrics"] = account
        if failure := coordinator.keep(frame(Kind.METADATA, ending)):
            raise ReplayError(f"The run stopped: {failure.message}. Free some space, then `replay recover {output}`.")
        if stop and stop.reason is StopReason.BAD_TRACE:
            raise InputError(f"{stop.message} The run stopped there; {journal_path(output)} keeps what was measured.")
        if max(file.num_rows, coordinator.progress.finished) > _QUICK_ROWS or file.unpacked_bytes() > _QUICK_BYTES:
            watcher.notify(f"Sending has ended. Writing {output}.")
        return Finished(_finish(file, journal, force, watcher), stop)


def _say_what_is_left_out(trace: TraceFile, notify: Callable[[str], None]) -> None:
    taken = [name for name in trace.columns if name not in trace.trace_columns]
    if taken and not trace.is_result:
        notify(f"The result will not carry the trace's column {taken[0]}, since results use that name.")
    if trace.secret_fields:
        names = ", ".join(trace.secret_fields)
        notify(f"The trace's `extra` may hold keys, which are neither sent nor stored, in: {names}.")


def _finish(trace: TraceFile, journal: Journal, force: bool, watcher: Watcher) -> Path:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # there is no sending left for Ctrl-C to stop
    try:
        return finish_result(trace, journal, force)
    except KeyboardInterrupt:
        watcher.notify(f"The journal keeps what was measured: `replay recover {journal.result}` writes the result.")
        raise


def _begin(journal: Journal, trace: TraceFile, metadata: dict[str, Any], feed: Feed) -> None:
    try:
        journal.begin(trace.path, trace.fingerprint(), metadata)
        if feed.steady:
            primers, skipped = (rows.astype("<i8").tobytes() for rows in feed.steady.unmeasured())
            journal.append(frame(Kind.PHASES, {Phase.PRIMER: primers, Phase.SKIPPED: skipped}))
    except OSError as error:
        journal.discard()
        raise InputError(
            f"Nothing was sent: {journal_path(journal.result)} could not be written ({error.strerror}). "
            "Free some space or choose another folder."
        ) from None


def _stored(stop: Stop | None) -> Stop | None:
    return stop and Stop(stop.reason, spell(stop.message, as_flag))


def _unmeasured(coordinator: Coordinator) -> TokenCounts:
    work = TokenCounts()
    for part in (update.unmeasured for update in coordinator.latest):
        work.add(part.prompt_tokens, part.cached_tokens, part.output_tokens)
    return work


def _client_figures(coordinator: Coordinator, pool: WorkerPool) -> dict[str, float]:
    figures = {
        "busy": round(max(update.busy for update in coordinator.latest), 3),
        "unstamped_reads": sum(update.unstamped_reads for update in coordinator.latest),
        "clock_uncertainty_ns": pool.clock_uncertainty_ns(),
    }
    if coordinator.skipped_ns:
        figures["skipped_idle_ns"] = coordinator.skipped_ns
    return figures


@contextlib.contextmanager
def _pool_for(setup: RunSetup, notify: Callable[[str], None]) -> Iterator[WorkerPool]:
    if setup.settings.ray:
        with (
            connected(setup.settings.ray) as cores,
            ray_pool(workers_for(setup, cores, notify), cores, notify) as pool,
        ):
            yield pool
        return
    workers = workers_for(setup, local_cores(), notify)
    check_files(math.ceil(setup.scan.at_once / workers))
    with local_pool(workers, local_cores()) as pool:
        yield pool


def _progress(setup: RunSetup) -> Progress:
    scan, load = setup.scan, setup.settings.load
    span_s = None if load.loop or load.concurrency else int(scan.arrival_ns.max()) / 1e9
    return Progress(None if load.loop else scan.rows, load.duration_s, span_s)


def _failure_before_start(stop: Stop | None) -> BaseException:
    assert stop
    if stop.reason is StopReason.INTERRUPTED:
        return KeyboardInterrupt()
    if stop.reason is StopReason.BAD_TRACE:
        return InputError(stop.message)
    return ReplayError(stop.message)


@contextlib.contextmanager
def _stopping_on_signals(coordinator: Coordinator) -> Iterator[None]:
    def stop(number: int, frame: object) -> None:
        name = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        coordinator.halt(Stop(StopReason.INTERRUPTED, f"stopped by {name}"))

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
            for number in (signal.SIGINT, signal.SIGTERM, *hangup):
                earlier_handler = signal.signal(number, stop) or signal.SIG_DFL
                stack.callback(signal.signal, number, earlier_handler)
        yield
