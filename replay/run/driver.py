"""A whole run: checks, warm-up, the shards, the journal, and the result."""

import asyncio
import contextlib
import itertools
import math
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from replay.errors import InputError, ReplayError
from replay.run.gauges import as_columns, sampling
from replay.run.plan.feed import Feed, trace_batches
from replay.run.plan.launch import Launch, local_cores, prepare_launch
from replay.run.plan.preflight import check_files
from replay.run.plan.warmup import warmup_batches
from replay.run.shard.loop import replay_shard
from replay.run.shard.messages import Plan, Stop
from replay.run.shard.refusals import cure_for
from replay.run.workers.coordinator import DirectLink, Hub, Watcher
from replay.run.workers.pool import Crew, drive, local_crew
from replay.settings import Settings
from replay.trace.journal import JournalWriter, Kind, frame, journal_path, open_locked, opening
from replay.trace.output import check_output
from replay.trace.read import TraceFile
from replay.trace.result import finish_result

_WARMUP_SLOTS = 4
_QUICK_ROWS, _QUICK_BYTES = 100_000, 200 << 20  # a larger result takes seconds to write


def run(trace: Path, output: Path, settings: Settings, watcher: Watcher, force: bool = False) -> dict[str, Any]:
    """Replays the trace and writes the result, also if the run is cut short. Returns the result's metadata."""
    file = TraceFile(trace)
    _check_no_journal(output, force)
    check_output(output, force)
    launch = prepare_launch(file, settings, watcher.notify)
    with contextlib.ExitStack() as stack:
        samples = stack.enter_context(sampling(launch.plan.route, watcher.notify)) if settings.server_metrics else None
        crew = stack.enter_context(_crew_for(launch, watcher.notify))
        if settings.warmup:
            _warm_up(launch, watcher.notify)
        plans = launch.shard_plans(len(crew.workers) if crew else 1)
        _set_journal_aside(output, watcher.notify)
        journal = _Journal(output, stack)
        feed = Feed(trace_batches(file, launch.survey, len(plans)), len(plans), launch.plan.slots)
        hub = Hub(feed, len(plans), file.num_rows, watcher, journal.keep)
        stack.enter_context(_stopping_on_signals(hub))
        metadata = launch.metadata()
        client = metadata["client"] | {"workers": len(plans), "cores": crew.cores if crew else local_cores()}
        journal.begin(opening(file.path, file.fingerprint(), metadata | {"client": client}))
        hub.on_start = lambda unix_ns: hub.halt(journal.note({"started_unix_ns": unix_ns}))
        _replay(plans, hub, crew)
        client["busy"] = round(max(update.busy for update in hub.latest), 3)
        client["unstamped_reads"] = sum(update.unstamped_reads for update in hub.latest)
        client["clock_uncertainty_ns"] = crew.clock_uncertainty_ns() if crew else 0
        stop = hub.stop or hub.local_stop
        ending = {"client": client, "stopped": stop and {"reason": stop.reason, "message": stop.message}}
        if samples is not None:
            ending["server_metrics"] = as_columns(samples, hub.start_ns or 0)
        if failure := journal.note(ending):
            raise ReplayError(f"The run stopped: {failure.message}. Free some space, then `replay recover {output}`.")
        if hub.bad_input:
            raise InputError(f"{hub.bad_input} The run stopped there; {journal_path(output)} keeps what was measured.")
        if file.num_rows > _QUICK_ROWS or file.unpacked_bytes() > _QUICK_BYTES:
            watcher.notify(f"Sending has ended. Writing the {file.num_rows:,} rows of {output}.")
        with journal_path(output).open("rb") as written:
            return finish_result(file, written, output)


class _Journal:
    """A journal that cannot be written is a reason to stop, not an exception in the middle of a send."""

    def __init__(self, output: Path, stack: contextlib.ExitStack) -> None:
        self._path = journal_path(output)
        self._writer = stack.enter_context(contextlib.closing(JournalWriter(self._path)))

    def begin(self, data: bytes) -> None:
        if failure := self.keep(data):
            self._path.unlink()
            raise InputError(f"Nothing was sent: {failure.message}. Free some space or choose another folder.")

    def keep(self, frames: bytes) -> Stop | None:
        try:
            self._writer.append(frames)
        except OSError as error:
            return Stop("journal_failed", f"{self._path} could not be written ({error.strerror})")
        return None

    def note(self, metadata: dict[str, Any]) -> Stop | None:
        return self.keep(frame(Kind.METADATA, metadata))


@contextlib.contextmanager
def _crew_for(launch: Launch, notify: Callable[[str], None]) -> Iterator[Crew | None]:
    """None, if the one shard can run right here."""
    if launch.settings.ray:
        from replay.run.workers.cluster import connected, ray_crew

        with connected(launch.settings.ray) as cores, ray_crew(launch.workers_for(cores, notify), cores) as crew:
            yield crew
        return
    workers = launch.workers_for(local_cores(), notify)
    check_files(math.ceil(launch.survey.at_once / workers))
    if workers == 1 and _interpreter_is_free():
        yield None
    else:
        with local_crew(workers, local_cores()) as crew:
            yield crew


def _interpreter_is_free() -> bool:
    """Other threads would take turns with the shard, and an event loop cannot run inside another."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return threading.active_count() == 1
    return False


def _replay(plans: list[Plan], hub: Hub, crew: Crew | None) -> None:
    if crew:
        drive(crew, plans, hub)
    else:
        replay_shard(plans[0], DirectLink(hub))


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
    hub = Hub(Feed(warmup_batches(launch.trace, count), 1, None), 1, count, Watcher(), lambda frames: None)
    with contextlib.nullcontext() if _interpreter_is_free() else local_crew(1, 1) as crew:
        _replay([plan], hub, crew)
    if failed := hub.progress.failed:
        error = hub.progress.last_error.rstrip(".")
        if failed == hub.progress.finished:
            raise ReplayError(f"Every warm-up request failed: {error}. {cure_for(error)}")
        notify(f"{failed} of the {count} warm-up requests failed: {error}.")


def _check_no_journal(output: Path, force: bool) -> None:
    path = journal_path(output)
    with contextlib.suppress(OSError):  # a name that cannot be used is for check_output to explain
        if path.exists():
            open_locked(path, "rb").close()
            if not force:
                raise InputError(
                    f"An earlier run to {output} died and left {path}. `replay recover {output}` finishes its "
                    "result; --force sets that journal aside and runs again."
                )


def _set_journal_aside(output: Path, notify: Callable[[str], None]) -> None:
    if journal_path(output).exists():
        names = (output.with_name(f"{output.stem}.earlier{n}{output.suffix}") for n in itertools.count(1))
        aside = next(name for name in names if not name.exists() and not journal_path(name).exists())
        journal_path(output).rename(journal_path(aside))
        notify(f"An earlier run's journal is set aside: `replay recover {aside}` finishes its result.")


@contextlib.contextmanager
def _stopping_on_signals(hub: Hub) -> Iterator[None]:
    def stop(number: int, frame: object) -> None:
        hub.halt(
            Stop("interrupted", f"stopped by {'Ctrl-C' if number == signal.SIGINT else signal.Signals(number).name}")
        )

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
            for number in (signal.SIGINT, signal.SIGTERM, *hangup):
                stack.callback(signal.signal, number, signal.signal(number, stop) or signal.SIG_DFL)
        yield
