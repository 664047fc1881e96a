"""The witness server of tools/, whose log is the truth about timing."""

import contextlib
import csv
import shutil
import subprocess
import sys

from tests.support import ROOT, lacking


@contextlib.contextmanager
def witness(folder, ttft_ms=50, gap_ms=10):
    """Yields its URL, and a dictionary that holds its log by request id afterwards."""
    if sys.platform != "linux" or not shutil.which("cc"):
        lacking("Linux and a C compiler")
    subprocess.run(["cc", "-O2", "-o", folder / "w", ROOT / "tools/witness.c"], check=True)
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
