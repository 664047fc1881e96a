"""What `replay record` adds to TTFT at 5,000 tokens/s, and its memory, against the witness on loopback.

python tools/bench_record.py [SECONDS]

The same trace runs directly and through the recorder, in turns: 50 requests a second, of 400 tokens in and 100 out.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench_scale import REPLAY, witness

import replay

RATE, ROUNDS = 50, 3


def cpu_s_and_memory_mb(pid: int) -> tuple[float, float]:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), int(fields[21]) * os.sysconf(
        "SC_PAGE_SIZE"
    ) / 1e6


def main(folder: Path, seconds: float) -> None:
    subprocess.run(["cc", "-O2", "-o", folder / "witness", Path(__file__).with_name("witness.c")], check=True)
    trace, calls, requests = folder / "trace.parquet", folder / "calls.jsonl", round(RATE * seconds)
    shape = f"-n {requests} --rate {RATE} --input-tokens 400 --output-tokens 100 --tokenizer words"
    subprocess.run([*REPLAY, "synth", "-o", trace, *shape.split()], check=True, capture_output=True)

    def run(url: str) -> dict:
        result = folder / "result.parquet"
        command = [*REPLAY, "run", trace, "--url", url, "-o", result, "--force", "--model", "m", "--no-check"]
        subprocess.run(command, check=True, capture_output=True)
        return replay.summarize(result)

    added = []
    with witness(folder, 50, 10) as url:
        command = [*REPLAY, "record", "--url", url, "-o", calls, "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as recorder:
            try:
                own_url = recorder.stdout.readline().strip()
                for _ in range(ROUNDS):
                    before_s, _ = cpu_s_and_memory_mb(recorder.pid)
                    direct, through = run(url), run(own_url)
                    after_s, memory_mb = cpu_s_and_memory_mb(recorder.pid)
                    median, p99 = (through[key] - direct[key] for key in ("median_ttft_ms", "p99_ttft_ms"))
                    added.append(median)
                    load = f"{(after_s - before_s) / seconds:.0%} of a core, {memory_mb:.1f} MB"
                    print(f"TTFT: median {median:+.2f} ms, p99 {p99:+.2f} ms; {load}")
            finally:
                recorder.terminate()
    assert len(calls.read_bytes().splitlines()) == ROUNDS * requests, "the recording lacks calls"
    print(f"Added to the median TTFT: {statistics.median(added):.2f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), float(sys.argv[1]) if sys.argv[1:] else 20)
