"""A server that a study starts itself: its command, and its life from the start to the stop."""

import contextlib
import hashlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import IO

import msgspec
from rich.text import Text

from replay.errors import InputError, ReplayError, setting
from replay.run import Watcher, run
from replay.secrets import is_secret, looks_like_key, scrubbed, spellings_of
from replay.settings import Settings, for_each, reaching
from replay.study.keeper import STOPPING, Order
from replay.study.probes import Ask, write_trace
from replay.trace.outcome import Status, StopReason
from replay.trace.read import TraceFile
from replay.trace.rows import Message, Request
from replay.wire import APIS
from replay.wire.target import Target

START_S = 1800  # a large model is downloaded, loaded and compiled; a server that has died is noticed at once
_POLL_S, _LONGEST_POLL_S = 0.1, 2  # a port is cheap to try; a request is not, so the pauses between those grow
_FREE_S = 2  # for the port of a server that has just been stopped
_LOG_LINES, _LOG_CHARACTERS = 15, 2000  # of a dead server's log: enough for the end of a traceback
_SHORTEST_VARIABLE = 8  # a shorter value of a variable with a secret's name is a switch
_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")  # other braces are JSON's
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


class NotStarted(ReplayError):
    def __init__(self, cause: str, log: Path) -> None:
        self.cause, self.log_end = cause, _end_of(log)
        super().__init__(f"{cause} The end of {log}:\n{self.log_end or '(it is empty)'}")


def _end_of(log: Path) -> str:
    with log.open(errors="replace") as lines:
        last = deque(takewhile(lambda line: line.strip() != STOPPING, lines), _LOG_LINES)
    return Text.from_ansi("".join(last)).plain[-_LOG_CHARACTERS:].strip()


class LaunchedServer:
    def __init__(self, urls: Sequence[str], log: Path, exit_pipe: IO[bytes]) -> None:
        self.log = log
        self.exit_code: int | None = None  # once `has_died` has seen it end
        self._urls, self._exit_pipe = urls, exit_pipe

    def has_died(self) -> bool:
        """Its command has ended, or the part of it that listens has."""
        if code := self._exit_pipe.read(1):
            self.exit_code = code[0]
        return self.exit_code is not None or any(_refuses(Target.parse(url, {})) for url in self._urls)

    def last_words(self) -> str:
        return f"The end of {self.log}:\n{_end_of(self.log) or '(it is empty)'}"


@dataclass(frozen=True)
class ServerCommand:
    """A program and its arguments. No shell ever reads it."""

    arguments: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "ServerCommand":
        launch = setting("launch")  # no message repeats the command, which may hold a key
        try:
            arguments = shlex.split(text.replace("\\\n", " "))
        except ValueError as error:
            raise InputError(
                f"{launch} cannot be split into arguments: {str(error).lower()}. Mend its quotes."
            ) from None
        if not arguments or "\x00" in text:
            raise InputError(f'{launch} must be the command that starts the server, such as "vllm serve my-model".')
        if _ASSIGNMENT.match(arguments[0]):
            arguments.insert(0, "env")
        return cls(tuple(arguments))

    @property
    def placeholders(self) -> set[str]:
        return {name for argument in self.arguments for name in _PLACEHOLDER.findall(argument)}

    def filled(self, values: Mapping[str, str]) -> "ServerCommand":
        """A value stays within its one argument, whatever it holds. One that leaves it empty takes it away."""

        def fill(argument: str) -> str:
            return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), argument)

        return ServerCommand(tuple(fill(each) for each in self.arguments if fill(each) or not each))

    def check_program(self) -> None:
        if not shutil.which(self.arguments[0]):
            program = self.scrub(self.arguments[0])
            raise InputError(
                f"{setting('launch')} names {program}, which is not a program here. Check its path, which starts from "
                "the current folder. No shell reads the command, so for ~, $NAME or cd, write sh -c '...'."
            )

    @property
    def secrets(self) -> tuple[str, ...]:
        """The values of flags and variables with a secret's name, and whatever looks like a key."""
        found, after_secret_flag = [], False
        for argument in self.arguments:
            name, assigns, value = argument.partition("=")
            is_flag = argument.startswith("-")
            if after_secret_flag and not is_flag:
                found.append(argument)
                continue
            after_secret_flag = is_flag and not assigns and is_secret(name.lstrip("-"))
            if assigns and is_secret(name.lstrip("-")):
                found.append(value)
            found += filter(looks_like_key, (argument, value))
        found += [value for name, value in os.environ.items() if is_secret(name) and len(value) >= _SHORTEST_VARIABLE]
        return spellings_of(each for each in found if not os.path.exists(each))  # PWD, or the name of a key's file

    def scrub(self, text: str) -> str:
        return scrubbed(text, self.secrets)

    @property
    def shown(self) -> str:
        return shlex.join(map(self.scrub, self.arguments))

    @property
    def identity(self) -> str:
        """Tells two commands apart in a study's folder, where a secret that we did not know as one must not be."""
        return hashlib.sha256(json.dumps(self.arguments).encode()).hexdigest()[:6]


def commands_for(texts: Sequence[str], servers: int) -> list[ServerCommand]:
    """One command for each server, or none if none is given."""
    return list(map(ServerCommand.parse, for_each("launch", texts, servers, "servers"))) if texts else []


@contextlib.contextmanager
def launched(
    command: ServerCommand, server: Settings, trace: TraceFile, log: Path, notify: Callable[[str], None]
) -> Iterator[LaunchedServer]:
    """The server serves within the block, and is gone with all its children after it."""
    check_ports_free(server, _FREE_S)
    notify(f"Starting {command.shown}; its log is {log}.")
    ours, theirs = os.pipe()
    os.set_blocking(ours, False)
    with open(ours, "rb", buffering=0) as exit_pipe:
        try:
            keeper = _start_keeper(log, theirs)
        finally:
            os.close(theirs)
        assert keeper.stdin
        try:
            order = Order(list(command.arguments), list(command.secrets), exit_pipe=theirs)
            keeper.stdin.write(msgspec.json.encode(order) + b"\n")
            keeper.stdin.flush()
            _await_serving(keeper, server, trace, log)
            yield LaunchedServer(server.urls, log, exit_pipe)
        finally:
            with contextlib.suppress(OSError):
                keeper.stdin.close()
            keeper.wait()


def _start_keeper(log: Path, exit_pipe: int) -> subprocess.Popen[bytes]:
    # Not `-m`, with which a script in the user's folder could take the place of one of our modules.
    program = f"import sys; sys.path = {sys.path!r}; from replay.study.keeper import main; main()"
    with open(log, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:  # servers may log prompts
        return subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.PIPE,
            stdout=output,
            pass_fds=[exit_pipe],
            start_new_session=True,
        )


def check_ports_free(server: Settings, patience_s: float = 0) -> None:
    """Otherwise a study would measure whatever answers there, and take it for its own server."""
    if not server.urls:
        raise InputError(f"{setting('launch')} needs {setting('url')}: where the server will answer.")
    deadline = time.monotonic() + patience_s
    for target in (Target.parse(url, {}) for url in server.urls):
        while _answers(target):
            if time.monotonic() >= deadline:
                raise InputError(
                    f"Something already answers at {target.origin}, so {setting('launch')} cannot start its server "
                    "there. Stop that, or give the command and the URL another port."
                )
            time.sleep(_POLL_S)


def _answers(target: Target) -> bool:
    return _connect_error(target) is None


def _refuses(target: Target) -> bool:
    """An overloaded server may not answer, but only one that is gone refuses."""
    return isinstance(_connect_error(target), ConnectionRefusedError)


def _connect_error(target: Target) -> OSError | None:
    try:
        socket.create_connection((target.host, target.port), timeout=2).close()
    except OSError as error:
        return error
    return None


def _await_serving(keeper: subprocess.Popen[bytes], server: Settings, trace: TraceFile, log: Path) -> None:
    """An open port and a list of models come long before some servers can answer, so it must answer a request."""
    patience_s = server.wait_s or START_S
    deadline, pause_s = time.monotonic() + patience_s, _POLL_S
    targets = [Target.parse(url, {}) for url in server.urls]
    with tempfile.TemporaryDirectory(prefix="replay-") as folder:
        probe = Path(folder, "probe.parquet")
        _write_probe(probe, trace, server.endpoint, len(targets))
        while True:
            why_not: str | None = "nothing listens at its URL"
            if all(map(_answers, targets)):
                why_not = _why_not_serving(probe, server, deadline)
                pause_s = min(2 * pause_s, _LONGEST_POLL_S)
            if keeper.poll() is not None:
                cure = "" if keeper.returncode else " Its command must stay in the foreground."
                raise NotStarted(f"The server ended with code {keeper.returncode} before it served.{cure}", log)
            if why_not is None:
                return
            if time.monotonic() > deadline:
                waited = f"The server did not serve within {patience_s:g} s ({why_not.rstrip('.')})."
                raise NotStarted(f"{waited} {setting('wait_s')} gives it longer.", log)
            time.sleep(pause_s)


def _write_probe(path: Path, trace: TraceFile, endpoint: str | None, replicas: int) -> None:
    """A short request for each replica, to the model and the API of the trace's first."""
    first = next(trace.requests())
    texts = ["Are you there?"] if APIS[endpoint or first.endpoint or "chat"].generates else ["Are you", "there?"]
    request = Request(
        [Message("user", text) for text in texts], min(first.output_tokens, 1), first.model, first.endpoint
    )
    write_trace(path, [[Ask(request, tokens=0)]] * replicas)


def _why_not_serving(probe: Path, server: Settings, deadline: float) -> str | None:
    """An answer that no waiting will mend, such as an unknown model or a wrong key, is left for the run to report."""
    timeout_s = max(1, min(server.timeout_s, deadline - time.monotonic()))
    once = replace(reaching(server), wait_s=_POLL_S, timeout_s=timeout_s)
    try:
        result, stop = run(probe, probe.with_name("result.parquet"), once, Watcher(), force=True)
    except InputError:
        return None
    except ReplayError as error:
        return error.message
    if stop and stop.reason is StopReason.INTERRUPTED:
        raise KeyboardInterrupt
    for row in TraceFile(result).read(["status", "http_status", "error"]).to_pylist():
        if row["status"] != Status.OK and row["http_status"] not in (400, 401, 403, 422):
            return str(row["error"])
    return None
