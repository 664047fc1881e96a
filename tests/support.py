"""What tests in every folder share."""

import importlib.util
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replay
from replay.cli.main import main
from replay.trace.schema import TRACE_SCHEMA, USER_FIELDS
from replay.trace.write import write_file
from tests.fork import forked

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "replay"]
OUTSIDE = ("OPENAI_", "ANTHROPIC_")  # variables that would redirect or authenticate a request


def environment(**extra):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(OUTSIDE)}
    return kept | {"COLUMNS": "160"} | extra


def cli(*args, expect=0, env=None, timeout=120, cwd=None, process=False, **options):
    """Runs the command as a user would, and checks its exit code.

    It runs in a fork, which saves a second of imports. It gets a new interpreter with `process=True`, and wherever a
    fork would not be the same: for Ray, for `subprocess.run`'s options, and for variables that Python reads at start.
    """
    args, variables = list(map(str, args)), environment(**env or {})
    if process or options or "--ray" in args or any(name.startswith("PYTHON") for name in env or {}):
        options |= {"capture_output": True, "text": True, "env": variables, "timeout": timeout, "cwd": cwd}
        done = subprocess.run([*COMMAND, *args], **options)
    else:
        done = forked(lambda: _command(args, variables, cwd), timeout)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == expect, done.stderr
    return done


def _command(args, variables, cwd):
    os.chdir(cwd or ".")
    os.environ.clear()
    os.environ.update(variables)
    logging.root.handlers.clear()
    streams = [tempfile.TemporaryFile("w+", encoding="utf-8") for _ in range(3)]  # noqa: SIM115
    for fd, stream in enumerate(streams):
        os.dup2(stream.fileno(), fd)
    sys.argv, (sys.stdin, sys.stdout, sys.stderr), code = ["replay", *args], streams, 0
    try:
        main()
    except SystemExit as stop:
        code = stop.code or 0
    for stream in streams:
        stream.seek(0)
    return subprocess.CompletedProcess(args, code, sys.stdout.read(), sys.stderr.read())


def lacking(what):
    """Skips a test for want of something that can be installed. CI must have it, so there the test fails."""
    if os.environ.get("CI"):
        pytest.fail(f"This needs {what}, and in CI that is no reason to skip.", pytrace=False)
    pytest.skip(f"needs {what}", allow_module_level=True)


def need_ray():
    if sys.version_info >= (3, 15):
        pytest.skip("Ray has no build for this Python", allow_module_level=True)
    if not importlib.util.find_spec("ray"):
        lacking("Ray")


def eventually(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in 90 s"
        time.sleep(0.01)


def public_data(name):
    """A file of the public datasets kept beside the checkout; the test is skipped without it."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public dataset {name} is not beside the checkout")
    return path


def write_trace(path, n=None, **columns):
    """A trace of n lone requests, all due at 0. Each keyword is a column: a list, or one value for all rows."""
    n = n or next(len(value) for value in columns.values() if isinstance(value, list))
    defaults = {
        "request_id": list(range(n)),
        "arrival_ns": 0,
        "session_id": list(range(n)),
        "turn": 0,
        "think_ns": 0,
        "messages": [[{"role": "user", "content": f"prompt{i} of four words"}] for i in range(n)],
        "input_tokens": 4,
        "prefix_tokens": 0,
        "output_tokens": 3,
    }
    given = dict.fromkeys(TRACE_SCHEMA.names) | defaults | columns
    data = {name: value if isinstance(value, list) else [value] * n for name, value in given.items()}
    schema = pa.schema([*TRACE_SCHEMA, *(field for field in USER_FIELDS if field.name in columns)])
    write_file(Path(path), schema, [pa.RecordBatch.from_pydict(data, schema)], {})
    return Path(path)


def start_cli(*args, env=None, **options):
    """Starts the command, for a test that does something to it on the way."""
    command, pipe = [*COMMAND, *map(str, args)], subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=environment(**env or {}), **options)


def warnings_of(result):
    return {warning["code"]: warning["message"] for warning in replay.summarize(result)["warnings"]}


def metadata_of(path):
    return json.loads(pq.read_schema(path).metadata[b"replay"])


def every(seconds, n):
    """Even arrivals."""
    return [round(i * seconds * 1e9) for i in range(n)]
