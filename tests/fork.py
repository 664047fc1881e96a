"""Calls a function, or starts a Python program, in a fork of the test's process.

A fork has the libraries loaded, so it starts at once. It has none of the mock server's threads, so a run in it takes
the path that a user's takes, and shares no interpreter with the server that it times.
"""

import contextlib
import faulthandler
import functools
import gc
import importlib
import logging
import logging.handlers
import os
import pickle
import pkgutil
import queue
import runpy
import signal
import stat
import subprocess
import sys
import tempfile
import traceback
import types
import warnings

import typer

import replay
from replay.cli.main import app


def forked(function, timeout=600):
    """Gives what the function returns, raises what it raises, and logs here what it logged."""
    _load_the_package()
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        if (pid := os.fork()) == 0:
            try:
                faulthandler.register(signal.SIGALRM, stack, chain=True)
                signal.alarm(timeout)
                _answer(function, answer)
            finally:
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        stack.seek(0)
        assert code != -signal.SIGALRM, f"the fork took over {timeout} s, and was at:\n{stack.read().decode()}"
        assert code == 0, f"the fork died: {code}"
        answer.seek(0)
        value, error, records = pickle.load(answer)
    for record in records:
        logging.getLogger(record.name).handle(record)
    if error:
        raise error
    return value


def _start_python(command, **options):
    """`subprocess.Popen` for `python -c` and `python -m`.

    Popen forks and sets up the pipes, the folder and the session. Its `preexec_fn` then runs the program and never
    returns, so no new interpreter is started.
    """
    if "preexec_fn" in options:
        return subprocess.Popen(command, **options)
    _load_the_package()
    program = functools.partial(
        _be_python, command[1:], dict(options.get("env", os.environ)), options.get("pass_fds", ())
    )
    return subprocess.Popen(command, preexec_fn=program, restore_signals=False, **options)


# To put in place of `subprocess`, in a module whose children are to be forks.
FORKING_SUBPROCESS = types.SimpleNamespace(**vars(subprocess) | {"Popen": _start_python})


def _be_python(arguments, variables, passed_fds):
    code = 1
    try:
        _take_over()
        _let_go_of(lambda fd: fd > 2 and fd not in passed_fds)
        _start_afresh(variables)
        option, program, *sys.argv[1:] = arguments
        if option == "-c":
            exec(program, {"__name__": "__main__"})
        else:
            warnings.filterwarnings("ignore", ".*found in sys.modules", RuntimeWarning)
            runpy.run_module(program, run_name="__main__")
        code = 0
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _start_afresh(variables):
    """The variables, streams and signal handlers that a new interpreter would have."""
    os.environ.clear()
    os.environ.update(variables)
    logging.root.handlers.clear()
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (open(fd, "w", buffering=1, closefd=False) for fd in (1, 2))  # noqa: SIM115
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


@functools.cache
def _commands():
    return typer.main.get_command(app)


@functools.cache
def _load_the_package():
    for name in ("pandas", "scipy.special"):  # which each run or diff would load again
        importlib.import_module(name)
    for module in pkgutil.walk_packages(replay.__path__, "replay."):
        if module.name != "replay.__main__":
            with contextlib.suppress(ImportError):  # of an optional dependency
                importlib.import_module(module.name)
    _commands()
    gc.freeze()


def _take_over():
    gc.freeze()  # what is inherited is the parent's to finalize
    gc.enable()
    typer.main.get_command = lambda _: _commands()  # building them costs as much as a short run


def _answer(function, answer):
    _take_over()
    _let_go_of(lambda fd: stat.S_ISSOCK(os.fstat(fd).st_mode))  # a server that the test stops must not live on in here
    records = queue.Queue()
    logging.root.handlers = [logging.handlers.QueueHandler(records)]
    value = error = None
    try:
        value = function()
    except BaseException as raised:
        error = raised
        if not isinstance(error, replay.ReplayError):
            error.add_note(traceback.format_exc())
    pickle.dump((value, error, list(records.queue)), answer)
    answer.flush()


def _let_go_of(is_unwanted):
    """The descriptors' numbers stay taken, since inherited objects still hold them."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if is_unwanted(fd):
                os.dup2(nothing, fd, inheritable=False)
