"""The witness server of tools/, whose log is the truth about timing."""

import contextlib
import csv
import shutil
import subprocess

import pytest

from tests.support import ROOT


@contextlib.contextmanager
def witness(folder, ttft_ms=50, gap_ms=10):
    """Yields its URL, and a dictionary that holds its log by request id afterwards."""
    if not shutil.which("cc") or subprocess.run(["cc", "-O2", "-o", folder / "w", ROOT / "tools/witness.c"]).returncode:
        pytest.skip("the witness server needs Linux and a C compiler")
    log = {}
    with subprocess.Popen(
        [folder / "w", "0", str(ttft_ms), str(gap_ms), folder / "w.csv", "120"], stdout=-1
    ) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}", log
        finally:
            process.terminate()
    with (folder / "w.csv").open() as file:
        for row in csv.DictReader(file):
            log[int(row["request_id"].rpartition("-")[2])] = {k: int(v) for k, v in row.items() if k.endswith("_ns")}
