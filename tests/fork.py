"""Calls a function in a fork of the test's process.

A fork has the libraries loaded, so it starts at once. It has none of the mock server's threads, so a run in it takes
the path that a user's takes, and shares no interpreter with the server that it times.
"""

import contextlib
import functools
import gc
import importlib
import logging
import logging.handlers
import os
import pickle
import pkgutil
import queue
import signal
import stat
import tempfile
import traceback
import warnings

import replay


def forked(function, timeout=600):
    """Gives what the function returns, raises what it raises, and logs here what it logged."""
    _load_the_package()
    with tempfile.TemporaryFile() as answer, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        if (pid := os.fork()) == 0:
            try:
                signal.alarm(timeout)
                _answer(function, answer)
            finally:
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code == 0, f"the fork took over {timeout} s" if code == -signal.SIGALRM else f"the fork died: {code}"
        answer.seek(0)
        value, error, records = pickle.load(answer)
    for record in records:
        logging.getLogger(record.name).handle(record)
    if error:
        raise error
    return value


@functools.cache
def _load_the_package():
    for name in ("pandas", "scipy.special"):  # which each run or diff would load again
        importlib.import_module(name)
    for module in pkgutil.walk_packages(replay.__path__, "replay."):
        if module.name != "replay.__main__":
            with contextlib.suppress(ImportError):  # of an optional dependency
                importlib.import_module(module.name)


def _answer(function, answer):
    gc.freeze()  # what is inherited is the parent's to finalize
    _let_go_of_sockets()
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


def _let_go_of_sockets():
    """A server that the test stops must not live on in here."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                os.dup2(nothing, fd, inheritable=False)
