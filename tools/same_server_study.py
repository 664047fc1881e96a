"""How often does `diff` find a difference between a real server and itself?

    python tools/servers/with_servers.py --only llamacpp python tools/same_server_study.py [--trials 10]

Each trial is a `replay ab` of five runs a side, with the one server on both sides, so every verdict is a false alarm.
Each round of it is also diffed alone, as one run a side. A run is 20 very short requests from one user.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import replay

RUNS = 5
LIMIT = "median_ttft_ms=5%,median_tpot_ms=5%"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--url", default=os.environ.get("LLAMACPP_URL"), required="LLAMACPP_URL" not in os.environ)
    options = parser.parse_args()
    counts = {1: Counter[str](), RUNS: Counter[str]()}

    def count(runs: int, diff: dict[str, Any]) -> None:
        alarmed = any(each["headline"] and each["verdict"] != "unclear" for each in diff["metrics"].values())
        counts[runs].update(["diffs", diff["gate"]["state"], *["alarms"] * alarmed])

    with tempfile.TemporaryDirectory() as folder:
        recipe = {"tokenizer": "words", "n": 20, "traffic": [{"input_tokens": 1, "output_tokens": 2}]}
        trace = replay.compile_trace(recipe, Path(folder, "trace.parquet"))
        for trial in range(options.trials):
            out = Path(folder, str(trial))
            flags = ["--url", options.url] * 2 + [
                "--concurrency",
                "1",
                "--endpoint",
                "completions",
                "--runs",
                str(RUNS),
            ]
            command = [sys.executable, "-m", "replay", "ab", str(trace), "-o", str(out), *flags]
            done = subprocess.run([*command, "--max-regression", LIMIT, "--json"], capture_output=True, text=True)
            count(RUNS, json.loads(done.stdout or sys.exit(done.stderr)))
            for a in sorted(out.glob("a/*.parquet")):
                count(1, replay.diff(a, out / "b" / a.name, max_regression=LIMIT))
            for runs, each in counts.items():
                gate = ", ".join(f"{each[state]} {state}" for state in ("passed", "inconclusive", "failed"))
                print(f"{runs} a side: a verdict in {each['alarms']} of {each['diffs']}; the gate: {gate}", flush=True)


if __name__ == "__main__":
    main()
