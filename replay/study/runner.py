"""What every study shares: servers checked first, a drain before each run, and no finished run sent twice."""

import contextlib
import functools
import hashlib
import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from replay.analyze.capacity import Goal, NotDrained, ServerDied, Step, judge_level
from replay.analyze.findings import Finding
from replay.analyze.report import Report
from replay.analyze.run import Run
from replay.errors import InputError, ReplayError, setting
from replay.run import Progress, Route, RunSetup, Watcher, advice_for, connected, measures_gpus, prepare_run, run
from replay.secrets import HIDDEN, hide_secrets, is_secret
from replay.settings import Load, Settings
from replay.study.drain import drain, pause_after
from replay.study.folder import MANIFEST, Folder, open_folder
from replay.study.server import LaunchedServer, ServerCommand, check_ports_free, launched
from replay.trace.metadata import stored_settings
from replay.trace.outcome import Stop, StopReason
from replay.trace.output import check_output
from replay.trace.read import TraceFile
from replay.trace.salt_words import words_for
from replay.wire.target import Target


class Interrupted(ReplayError):
    exit_code = 130


@dataclass(frozen=True)
class StudyPlan:
    """What a study is asked to work on."""

    trace: Path
    folder: Path
    servers: Sequence[Settings]
    pages: Sequence[Path] = ()  # that the caller will write at the end, and should not learn only then that it cannot
    force: bool = False  # start afresh
    commands: Sequence[ServerCommand] = ()  # one for each server, if the study is to start them
    restart: bool = False  # each run gets a server that was started for it, and so the runs are independent


class Study:
    def __init__(
        self,
        plan: StudyPlan,
        folder: Folder,
        trace: TraceFile,
        setups: list[RunSetup],
        watcher: Watcher,
        goal: Goal | None,
    ) -> None:
        """`setups` is empty if the servers are not running yet."""
        self.folder, self.notify, self.requests = folder, watcher.notify, trace.num_rows
        self.trace = trace.path
        self.findings: list[Finding] = []
        self._old_pages = [page for page in plan.pages if plan.force or page.exists()]
        self.has_sent = False
        self._hashes = trace.hashes()
        self._plan, self._watcher, self._goal = plan, watcher, goal
        self._setups = dict(enumerate(setups))  # by side
        self._own_server = contextlib.ExitStack()
        self._launched: dict[int, LaunchedServer] = {}  # by side: the one server that the study has running
        self._last_routes: list[Route] = []
        self._pause_s = 0.0  # that the servers of the last run need

    def result(
        self, path: Path, side: int, load: Load, cutoff: Callable[[Progress], Stop | None] | None = None
    ) -> Step:
        """A run, judged by the study's goal. It is made now unless the folder has it."""
        step = judge_level(Run.read(path), self._goal) if path.exists() and self.folder.made(path) else None
        if step and not _fault(step.report):
            self.notify(f"Keeping {path} from before; --force starts afresh.")
        else:
            step = self._make(path, side, load, cutoff)
        self.findings += [NotDrained(url, held, str(path)) for url, held in self.folder.busy_at(path).items()]
        self.findings += [ServerDied(exit_code, str(path)) for exit_code in self.folder.deaths_in(path)]
        return step

    def require_news(self, shown_by: str) -> None:
        """The server behind a URL may have changed, so old results must never pass for a new answer."""
        if not self.has_sent:
            raise InputError(
                f"{self.folder.path} already holds this whole study, so nothing was sent. Pass --force to run it "
                f"again, or see what it found with: {shown_by}"
            )

    def _make(self, path: Path, side: int, load: Load, cutoff: Callable[[Progress], Stop | None] | None) -> Step:
        if self.folder.predates_salts:
            raise InputError(
                f"{self.folder.path} was begun by a version of replay that did not salt its runs, so a new one would "
                "not compare with them. Choose another folder, or pass --force to start afresh."
            )
        self.folder.check(path)
        self._require_same_trace(TraceFile(self.trace).hashes())
        if self._plan.commands:
            self._start_server(side, path.with_suffix(".log"))
        setup = self._setups[side]
        routes = [server.route for server in setup.servers]
        busy = self._let_drain(routes)
        self.notify(f"Running {path} on {_shown(setup)}.")

        def progress(news: Progress) -> Stop | None:
            return self._watcher.progress(news) or (cutoff(news) if cutoff else None)

        settings = replace(setup.settings, load=load)
        if settings.salt and settings.fresh_cache:  # alone, it would be the same in each run
            settings = replace(settings, salt=f"{words_for(secrets.token_hex())} {settings.salt}")
        self.has_sent = True
        with self.folder.making(path):
            self.folder.note_busy(path, busy)
            try:
                run(setup.trace.path, path, settings, Watcher(self.notify, progress))
            finally:
                self._note_death(side, path)
            made = Run.read(path)
            if made.hashes != self._hashes:  # it changed in the moment since it was checked
                path.unlink()
                self._require_same_trace(made.hashes)
        step = judge_level(made, self._goal)
        if fault := _fault(step.report):
            raise fault
        self._last_routes, self._pause_s = routes, pause_after(step.report)
        return step

    def _note_death(self, side: int, path: Path) -> None:
        """The run still counts, since its load may be what killed the server. The next gets a new server."""
        server = self._launched.get(side)
        if server and server.has_died():
            self.stop_server()
            self.folder.note_death(path, server.exit_code)
            self.notify(f"The server died during {path}. {server.last_words()}")

    def _start_server(self, side: int, log: Path) -> None:
        """Starts the side's server if need be. Only one runs at a time: they may need the same GPUs and port."""
        if side in self._launched and not self._plan.restart and not self._launched[side].has_died():
            return
        self.stop_server()
        settings, trace = self._plan.servers[side], TraceFile(self.trace)
        self._own_server.enter_context(self.folder.making(log))
        server = launched(self._plan.commands[side], settings, trace, log, self.notify)
        self._launched = {side: self._own_server.enter_context(server)}
        self._setups[side] = prepare_run(trace, settings, self.notify)

    def stop_server(self) -> None:
        self._own_server.close()
        self._launched, self._last_routes, self._pause_s = {}, [], 0

    def _require_same_trace(self, hashes: dict[str, str]) -> None:
        if hashes != self._hashes:
            raise InputError(
                f"{self.trace} has changed since this study began, so a further run would not compare with the others. "
                "Put the first trace back and run this again, or pass --force to start afresh."
            )

    @contextlib.contextmanager
    def making_page(self, path: Path) -> Iterator[None]:
        """What was at its place before the first run may be replaced, but not what has appeared there since."""
        check_output(path, force=path in self._old_pages)
        with self.folder.making(path, force=True):
            yield

    def _let_drain(self, routes: list[Route]) -> dict[str, float]:
        """The last run's servers too: they may share a machine. Returns the requests that any of them still holds."""
        pause_ends, busy = time.monotonic() + self._pause_s, {}
        for route in self._last_routes + [route for route in routes if route not in self._last_routes]:
            if held := drain(route, pause_ends - time.monotonic()):
                busy[route.target.shown] = held
        return busy


@contextlib.contextmanager
def open_study(plan: StudyPlan, task: str, watcher: Watcher, goal: Goal | None = None) -> Iterator[Study]:
    """Nothing is sent or deleted until the trace, every server, Ray and the outputs have been found usable."""
    watcher = replace(watcher, notify=functools.cache(watcher.notify))  # or every run would repeat its notes
    try:
        with contextlib.ExitStack() as stack:
            trace = TraceFile(plan.trace)
            if plan.commands:
                for command, settings in zip(plan.commands, plan.servers, strict=True):
                    command.check_program()
                    check_ports_free(settings)
                setups, identity = [], identity_before_launch(trace, plan)
            else:
                setups = [prepare_run(trace, settings, watcher.notify) for settings in plan.servers]
                setups = [_without_shared_gpus(setup, setups, watcher.notify) for setup in setups]
                identity = _identity(trace, setups)
            folder = stack.enter_context(open_folder(plan.folder, {"task": task} | identity))
            if not plan.force and (differences := folder.differences()):
                raise InputError(
                    f"{plan.folder} holds other work: it has {'; '.join(differences[:3])}. Choose another folder, "
                    "or pass --force to delete the files that replay made there and start afresh."
                )
            for page in plan.pages:
                if page.suffix == ".parquet" or page.name == MANIFEST:
                    raise InputError(f"{page} is named like a result. Choose a name that ends in .html or .xml.")
                check_output(page, plan.force or folder.made(page))
            if any(path.resolve() == trace.path.resolve() for path in folder.contents()):
                raise InputError(f"{trace.path} is one of the files of {plan.folder}. Choose another folder with -o.")
            if address := plan.servers[0].ray:
                stack.enter_context(connected(address))
            if plan.force:
                folder.clear()
            study = Study(plan, folder, trace, setups, watcher, goal)
            stack.callback(study.stop_server)
            yield study
    except KeyboardInterrupt:
        raise interrupted() from None


def _without_shared_gpus(setup: RunSetup, sides: list[RunSetup], notify: Callable[[str], None]) -> RunSetup:
    """The side, less any page of GPUs that is also named for another server.

    Both servers are up all the time, so that page has either the GPUs of only one, or the idle one's power as well.
    """
    of_others = {url for side in sides if _shown(side) != _shown(setup) for url in side.settings.metrics_urls}
    kept = {}
    for url, route in zip(setup.settings.metrics_urls, setup.metrics_routes, strict=True):
        if url in of_others and measures_gpus(route):
            notify(
                f"{route.target.shown} is left out: it measures GPUs for several servers that are up at once, so its "
                f"energy is no one side's. Give each side a {setting('metrics_url')} with only its own GPUs, or let "
                f"{setting('launch')} run one server at a time."
            )
        else:
            kept[url] = route
    return replace(setup, settings=replace(setup.settings, metrics_url=list(kept)), metrics_routes=list(kept.values()))


def _identity(trace: TraceFile, setups: list[RunSetup]) -> dict[str, Any]:
    """All that could change a result. It is taken from what a result records, which is free of secrets."""
    settings, route = setups[0].settings, setups[0].server.route
    recorded = [setup.metadata()["settings"] for setup in setups]
    endpoints = [each["endpoint"] for each in recorded]
    return {
        "trace": _trace_identity(trace),
        "servers": [f"{each.pop('model')} at {each.pop('url')}" for each in recorded],
        "engines": [setup.server.engine.name for setup in setups],
        **recorded[0].pop("load"),
        **recorded[0],
        "endpoint": endpoints if len(set(endpoints)) > 1 else endpoints[0],
        "salt": settings.salt,
        "header_values": _header_values(settings),
        "transport": route.transport,
        "workers": settings.workers,
    }


def identity_before_launch(trace: TraceFile, plan: StudyPlan) -> dict[str, Any]:
    """All that could change a result, for servers that cannot be asked yet, and are known by their commands."""
    first = plan.servers[0]
    stored = stored_settings(replace(first, url=None, model=None, extra_body=hide_secrets(first.extra_body, [])))
    return {
        "trace": _trace_identity(trace),
        "launch": [command.identity for command in plan.commands],
        "servers": [[Target.parse(url, {}).shown for url in each.urls] for each in plan.servers],
        **stored.pop("load"),
        **stored,
        "model": [each.model for each in plan.servers],
        "endpoint": [each.endpoint for each in plan.servers],
        "header_values": _header_values(first),
        "transport": first.transport,
        "workers": first.workers,
    }


def _trace_identity(trace: TraceFile) -> str:
    return "-".join(digest[:12] for digest in trace.hashes().values())


def _header_values(settings: Settings) -> str:
    """A hash that is too short to give one away."""
    headers = sorted((name.lower(), HIDDEN if is_secret(name) else value) for name, value in settings.headers.items())
    return hashlib.sha256(json.dumps(headers).encode()).hexdigest()[:4]


def _shown(setup: RunSetup) -> str:
    return ", ".join(server.route.target.shown for server in setup.servers)


def _fault(report: Report) -> ReplayError | None:
    """Why a result is of no use, and must be made again."""
    stopped, errors = report.audit.metadata.stopped, report.audit.errors
    if stopped and stopped.reason == StopReason.INTERRUPTED:
        return interrupted()
    planned = [reason for reason in StopReason if reason.planned]  # a result may name one that is unknown here
    if stopped and stopped.reason not in planned:
        return ReplayError(f"{report.path} stopped early: {stopped.message}")
    if not report.figures.completed:
        cure = "none was sent. Raise --duration."
        if report.figures.cancelled:
            cure = "its users all left. Lower the load or --cancel, or raise --patience."
        if errors:
            cure = f"{errors[0].message.rstrip('.')}. {advice_for(errors[0].http_status, errors[0].message)}".rstrip()
        return ReplayError(f"No request of {report.path} succeeded: {cure}")
    return None


def interrupted() -> Interrupted:
    return Interrupted("Interrupted. The finished runs are kept: the same command, without --force, goes on from here.")
