"""The memory and the launch time of `replay run`, against the witness on loopback.

python tools/bench_scale.py
"""

import contextlib
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPLAY = [sys.executable, "-m", "replay"]

CASES = (  # name; requests, input and output tokens; the witness's TTFT and gap; the load
    ("100 requests", (100, 400, 10), (1, 1), "--concurrency 8"),
    ("100,000 short requests", (100_000, 8, 4), (1, 1), "--concurrency 64"),
    ("1,000,000 short requests", (1_000_000, 8, 4), (1, 1), "--concurrency 64"),
    ("1 GB of prompts", (2_000, 100_000, 4), (1, 1), "--concurrency 16"),
    ("10,000 streams at once", (10_000, 100, 20), (500, 250), "--workers 1"),
)


@contextlib.contextmanager
def witness(folder: Path, ttft_ms: int, gap_ms: int):
    command = [folder / "witness", "0", str(ttft_ms), str(gap_ms), folder / "log.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.terminate()


def measure(folder: Path, shape: tuple[int, int, int], pace: tuple[int, int], load: str) -> str:
    trace = folder / "trace.parquet"
    lengths = "-n {} --input-tokens {} --output-tokens {} --tokenizer words --force".format(*shape)
    subprocess.run([*REPLAY, "synth", "-o", trace, *lengths.split()], check=True, capture_output=True)
    with witness(folder, *pace) as url:
        command = [*REPLAY, "run", trace, "--url", url, "-o", folder / "result.parquet", "--force", *load.split()]
        launched_ns = time.time_ns()
        client = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(client.pid, 0)
        ended_ns, client.returncode = time.time_ns(), status
    assert status == 0, f"replay run ended with status {status}"
    requests = body_bytes = last_arrival_ns = last_ns = 0
    first_arrival_ns = first_end_ns = ended_ns
    with (folder / "log.csv").open() as file:  # row by row: a child's peak memory starts at its parent's
        for row in csv.DictReader(file):
            arrived, last = int(row["arrived_ns"]), int(row["last_ns"])
            requests, body_bytes = requests + 1, body_bytes + int(row["body_bytes"])
            first_arrival_ns, last_arrival_ns = min(first_arrival_ns, arrived), max(last_arrival_ns, arrived)
            first_end_ns, last_ns = min(first_end_ns, last), max(last_ns, last)
    assert requests == shape[0], f"the server saw {requests} requests"
    launch_s, exit_s = (first_arrival_ns - launched_ns) / 1e9, (ended_ns - last_ns) / 1e9
    together = "yes" if last_arrival_ns < first_end_ns else "no"
    return f"{body_bytes / 1e6:,.0f} | {usage.ru_maxrss * 1024 / 1e6:.0f} | {launch_s:.2f} | {exit_s:.1f} | {together}"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(["cc", "-O2", "-o", folder / "witness", Path(__file__).with_name("witness.c")], check=True)
        print("| Run | Sent, MB | Peak, MB | Launch to first request, s | Last token to exit, s | All open at once |")
        print("|---|---|---|---|---|---|")
        for title, *case in CASES:
            print(f"| {title} | {measure(folder, *case)} |", flush=True)
    started = time.perf_counter()
    subprocess.run([*REPLAY, "--help"], check=True, capture_output=True)
    print(f"\n`replay --help` took {time.perf_counter() - started:.2f} s.")


if __name__ == "__main__":
    main()
