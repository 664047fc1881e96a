"""The cost of an agent trace as large as the public WEKA corpus: 49,000 requests and 6 billion tokens.

python tools/bench_agents.py weka_0002.json weka_0277.json weka_0291.json [--share 0.05]

The stand-in's turns grow by steps drawn from the sample sessions. It needs about 8 GB of temporary disk.
"""

import argparse
import csv
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench_compile import measure
from bench_scale import witness

SESSIONS, TURNS, BLOCK = 710, 69, 64
OPENING, CONTEXT = 15_000, 260_000
REWRITTEN = 0.028  # of the corpus's prompts do not continue the one before


def steps_in(samples: list[Path]) -> list[tuple[int, int]]:
    """By how much each prompt grew, and its reply's length."""
    sessions = [json.loads(path.read_bytes())["requests"] for path in samples]
    agents = sessions + [call["requests"] for calls in sessions for call in calls if "requests" in call]
    pairs = (pair for calls in agents for pair in itertools.pairwise(call for call in calls if "in" in call))
    return [(later["in"] - earlier["in"], later["out"]) for earlier, later in pairs if later["in"] > earlier["in"]]


def write_stand_in(path: Path, steps: list[tuple[int, int]], sessions: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for session in range(sessions):
            calls, ids, fresh, tokens = [], [], itertools.count(), OPENING
            for turn in range(TURNS):
                growth, output = rng.choice(steps)
                if (tokens := tokens + growth) > CONTEXT:
                    tokens, ids = 2 * OPENING, ids[: OPENING // BLOCK]
                elif rng.random() < REWRITTEN:
                    ids = ids[: OPENING // BLOCK]
                ids = ids + list(itertools.islice(fresh, tokens // BLOCK - len(ids)))
                times = {"t": turn, "api_time": 1, "think_time": 0}
                calls.append({"type": "s", "model": "m", "in": tokens, "out": output, "hash_ids": ids} | times)
            head = {"id": str(session), "models": ["m"], "block_size": BLOCK, "hash_id_scope": "local"}
            print(json.dumps(head | {"tool_tokens": OPENING, "system_tokens": 0, "requests": calls}), file=file)


def describe(trace: Path) -> None:
    """In another process, as a child's peak memory starts at its parent's."""
    code = """if True:
        import os, sys, pyarrow.parquet as pq
        table = pq.read_table(sys.argv[1], columns=["input_tokens", "prefix_tokens"])
        tokens, repeats = (sum(column.to_pylist()) for column in table.columns)
        size = os.path.getsize(sys.argv[1])
        print(f"  {len(table):,} requests, {tokens:,} tokens, {repeats / tokens:.1%} repeats; "
              f"{size / 1e6:,.1f} MB, {size / (tokens - repeats):.2f} bytes a distinct token")"""
    subprocess.run([sys.executable, "-c", code, trace], check=True)


def hand_overs_ms(log: Path) -> list[float]:
    """From each reply's last token to the next request's last byte, both by the server's clock."""
    with log.open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: int(row["arrived_ns"]))
    return [(int(later["arrived_ns"]) - int(earlier["last_ns"])) / 1e6 for earlier, later in itertools.pairwise(rows)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("samples", type=Path, nargs="+")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--share", type=float, default=1, help="of the corpus's sessions")
    parser.add_argument("--only", choices=("corpus", "turns", "hand-over"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trace, result, source = folder / "trace.parquet", folder / "result.parquet", folder / "weka.jsonl"
        flags = ("-o", trace, "--tokenizer", options.tokenizer)
        subprocess.run(["cc", "-O2", "-o", folder / "witness", Path(__file__).with_name("witness.c")], check=True)
        if options.only in (None, "corpus"):
            write_stand_in(source, steps_in(options.samples), round(SESSIONS * options.share))
            measure("Compile the stand-in", "convert", source, *flags, "--output-tokens", 8)
            describe(trace)
            with witness(folder, 20, 2) as url:
                measure("Replay it with 100 users", "run", trace, "--url", url, "-o", result, "--concurrency", 100)
        if options.only in (None, "turns"):
            for turns in (1, 20, 200):
                lengths = ("-n", round(200 * options.share), "--input-tokens", 900, "--output-tokens", 100)
                measure(f"synth --compact --turns {turns}", "synth", *lengths, "--turns", turns, "--compact", *flags)
                describe(trace)
        if options.only in (None, "hand-over"):
            lengths = ("--prefix-tokens", 100_000, "--input-tokens", 50, "--output-tokens", 8, "--turns", 200)
            measure("Compile 200 turns of 100,000 tokens", "synth", "-n", 1, *lengths, "--compact", *flags)
            with witness(folder, 20, 2) as url:
                measure("Replay them", "run", trace, "--url", url, "-o", result)
            gaps = hand_overs_ms(folder / "log.csv")
            p99 = statistics.quantiles(gaps, n=100)[-1]
            print(f"  From a reply to the whole next request: median {statistics.median(gaps):.2f} ms, p99 {p99:.2f}")


if __name__ == "__main__":
    main()
