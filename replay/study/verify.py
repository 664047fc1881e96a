"""Checks that a server's replies are right under load: a few runs of probes, and a verdict on their results."""

import contextlib
import functools
import secrets
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from replay.analyze.verify import Condition, ProbeReply, Soundness, Verification, damaged_probes, judge, read_replies
from replay.errors import InputError, ReplayError, setting
from replay.run import Watcher, advice_for, prepare_run, run
from replay.settings import Load, Settings, reaching
from replay.study.folder import Folder, open_folder
from replay.study.probes import CANARIES, Conversation, Probes, ProbeSource, write_trace
from replay.trace.outcome import Status, StopReason
from replay.trace.read import TraceFile
from replay.trace.salt_words import words_for

USERS, SAMPLE, PRESSURE = 8, 24, 32
_MOST_SAMPLE, _MOST_PRESSURE, _MOST_USERS = 10_000, 100_000, 10_000
_NARROWING_RUNS = 3  # each halves the range of users in which the trouble starts


@dataclass(frozen=True)
class VerifyPlan:
    concurrency: int = USERS
    sample: int = SAMPLE  # prompts of the trace that are compared
    pressure: int = PRESSURE  # requests of the trace that are sent to push the probes out of the cache
    seed: int | None = None  # None draws other prompts and codes each time

    def __post_init__(self) -> None:
        ranges = {"concurrency": (2, _MOST_USERS), "sample": (1, _MOST_SAMPLE), "pressure": (0, _MOST_PRESSURE)}
        for name, (least, most) in ranges.items():
            value = getattr(self, name)
            if not (isinstance(value, int) and least <= value <= most):
                raise InputError(f"{setting(name)} is {value!r}. It must be a whole number from {least} to {most:,}.")


def verify(
    trace: Path,
    output: Path,
    server: Settings,
    plan: VerifyPlan,
    watcher: Watcher,
    reference: Settings | None = None,
    force: bool = False,
) -> Verification:
    """The replicas of a fleet are checked one after the other, so that each probe meets its own cache again."""
    watcher = replace(watcher, notify=functools.cache(watcher.notify))
    file = TraceFile(trace).first_pass()
    pool = ProbeSource.read(file, server.endpoint, plan.sample + plan.pressure)
    replicas = [replace(server, url=url) for url in server.urls] or [server]
    if reference and len(reference.urls) != 1:
        raise InputError(f"{setting('reference')} names one server.")
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="replay-")))
        seed = secrets.randbits(32) if plan.seed is None else plan.seed
        trial = scratch / "trial.parquet"
        write_trace(trial, pool.draw(plan.sample, plan.concurrency, seed, False, 0).alone())
        shown = [_checked(trial, each) for each in (*replicas, reference) if each]
        folder = stack.enter_context(open_folder(output, {"task": "verify"}))
        if any(path.resolve() == trace.resolve() for path in folder.contents()):
            raise InputError(f"{trace} is one of the files of {output}. Choose another folder.")
        if folder.contents() and not force:
            raise InputError(
                f"{output} holds the results of earlier work. Choose another folder, or pass {setting('force', True)} "
                "to delete the files that replay made there and verify afresh."
            )
        folder.clear()

        # One salt for all runs and both servers: each prompt is new at its first asking, and the same ever after.
        salt = server.salt or words_for(secrets.token_hex())
        common = _Common(folder, scratch, trace, pool, plan, seed, salt, watcher)
        fleet = len(replicas) > 1
        checks = [
            _ServerCheck(common, each, f"replica-{index + 1}-" if fleet else "", shown[index] if fleet else None, index)
            for index, each in enumerate(replicas)
        ]
        for check in checks:
            check.ask_all()
        baseline = None
        if reference:
            against = _ServerCheck(common, reference, "reference-", None, 0)
            against.ask_all()
            baseline = against.replies
        found = judge([reply for check in checks for reply in check.replies], plan.concurrency, baseline)
        if found.verdict is Soundness.CORRUPT and found.where.under_load:
            worst = max(checks, key=lambda check: damaged_probes(check.replies, check.name_of("load")))
            found.where.clean_up_to_users, found.where.damaged_from_users = worst.narrow_down()
        return found


def _checked(trace: Path, server: Settings) -> str:
    """Nothing is sent or deleted until every server has been found usable. Gives its URL as it may be shown."""
    return prepare_run(TraceFile(trace), reaching(server), lambda note: None).server.route.target.shown


@dataclass(frozen=True)
class _Common:
    folder: Folder
    scratch: Path
    trace: Path
    pool: ProbeSource
    plan: VerifyPlan
    seed: int
    salt: str
    watcher: Watcher


class _ServerCheck:
    """The runs on one server."""

    def __init__(self, common: _Common, server: Settings, prefix: str, replica: str | None, index: int) -> None:
        self.replies: list[ProbeReply] = []
        self._common, self._prefix, self._replica, self._index = common, prefix, replica, index
        self._server = replace(
            reaching(server), force_length=False, fresh_cache=False, salt=common.salt, save_text=True
        )
        self._probes = self._draw(logprobs=True)

    def name_of(self, stage: str) -> str:
        return f"{self._prefix}{stage}.parquet"

    def ask_all(self) -> None:
        plan = self._common.plan
        try:
            self.replies += self._send("alone", "one at a time, cold", self._probes.alone(), 1)
        except _Refused:
            self._common.watcher.notify("The server refused the requests. Trying again without asking for logprobs.")
            self._probes = self._draw(logprobs=False)
            self.replies += self._send("alone", "one at a time, cold", self._probes.alone(), 1)
        loaded = self._probes.under_load(plan.pressure)
        self.replies += self._send("load", f"among {plan.concurrency} users", loaded, plan.concurrency)
        self.replies += self._send("alone-again", "one at a time, warm", self._probes.alone_again(), 1)

    def narrow_down(self) -> tuple[int, int]:
        """The most users with whom no damage was seen, and the fewest with whom it was."""
        clean, damaged = 1, self._common.plan.concurrency
        for _ in range(_NARROWING_RUNS):
            if (users := (clean + damaged) // 2) == clean:
                break
            probes, stage = replace(self._probes, users=users), f"users-{users}"
            replies = self._send(stage, f"among {users} users, to see where it starts", probes.warm_under_load(), users)
            if damaged_probes(self.replies + replies, self.name_of(stage)):
                damaged = users
            else:
                clean = users
        return clean, damaged

    def _draw(self, logprobs: bool) -> Probes:
        plan, seed = self._common.plan, self._common.seed + self._index
        first_probe = self._index * (plan.sample + CANARIES)
        return self._common.pool.draw(plan.sample, plan.concurrency, seed, logprobs, first_probe)

    def _send(self, stage: str, how: str, conversations: list[Conversation], users: int) -> list[ProbeReply]:
        common = self._common
        path, trace = common.folder.path / self.name_of(stage), common.scratch / self.name_of(stage)
        write_trace(trace, conversations)
        shutil.copymode(common.trace, trace)  # a result is no wider in mode than its trace
        common.watcher.notify(f"Running {path}: {sum(map(len, conversations))} requests, {how}.")
        with common.folder.making(path):
            _, stop = run(trace, path, replace(self._server, load=Load(concurrency=users)), common.watcher)
        if stop and stop.reason is StopReason.INTERRUPTED:
            raise KeyboardInterrupt
        replies = read_replies(path, self._replica)
        _check_usable(replies, path)
        if stop and stop.reason is StopReason.REFUSED and self.replies:
            raise ReplayError(f"The server answered at first, but not in {path}. It may have died: see its log.")
        if stop:
            raise ReplayError(f"{path} stopped early: {stop.message}")
        return replies


class _Refused(ReplayError):
    pass


def _check_usable(replies: list[ProbeReply], path: Path) -> None:
    """A server that has gone, or that takes no request, has given no wrong reply: that is an error, not a verdict."""
    gone = [reply for reply in replies if reply.status is Status.CONNECT_ERROR]
    if gone and not replies[-1].ok:
        raise ReplayError(f"The server stopped answering during {path}: {gone[0].error}. See its log.")
    refused = [reply for reply in replies if reply.status is Status.HTTP_ERROR]
    idle = all(reply.condition is Condition.ALONE_COLD for reply in replies)
    if idle and 2 * len(refused) > sum(reply.status is not Status.UNSENT for reply in replies):
        error = refused[0].error or ""
        raise _Refused(
            f"The server refused the requests of {path}: {error}. {advice_for(refused[0].http_status, error)}"
        )
