"""Measures the compiler's speed and memory, each case as a fresh command with its start-up included.

python tools/bench_compile.py mooncake_synthetic.jsonl sharegpt.json

The ShareGPT file may be small: an array of --megabytes is made from it in a temporary folder.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float

    def __str__(self) -> str:
        return f"{self.wall_s:6.1f} s wall {self.cpu_s:6.1f} s CPU {self.peak_mb:5.0f} MB"


def measure(label: str, *arguments: object) -> Cost:
    began = time.perf_counter()
    command = [sys.executable, "-m", "replay", *map(str, arguments), "--force"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child:
        said = child.stderr.read() if child.stderr else ""
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(said)
    peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    cost = Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, peak_mb)
    print(f"{label:<44}{cost}", flush=True)
    return cost


def compare_with_encoding(trace: Path, tokenizer_name: str, every: int, compiling: Cost) -> None:
    """Encodes prompts in batches, on all cores, by the tokenizer's fastest call, and checks their lengths too."""
    # Imported late: a child's peak memory starts from its parent's.
    from replay.compile.text.tokenizer import load_tokenizer
    from replay.trace.read import TraceFile

    tokenizer, file = load_tokenizer(tokenizer_name), TraceFile(trace)
    wall_s = cpu_s = tokens = 0.0
    for batch in itertools.islice(file.batches(["messages", "input_tokens"], 8 << 20), 0, None, every):
        texts = [messages[0]["content"] for messages in batch["messages"].to_pylist()]
        began = time.perf_counter(), time.process_time()
        counts = [len(ids) for ids in tokenizer.encode_batch(texts)]
        wall_s, cpu_s = wall_s + time.perf_counter() - began[0], cpu_s + time.process_time() - began[1]
        if counts != batch["input_tokens"].to_pylist():
            sys.exit("A prompt does not encode to its stored length.")
        tokens += sum(counts)
    scale = file.integers("input_tokens").sum() / tokens
    wall_s, cpu_s = wall_s * scale, cpu_s * scale
    print(f"{f'Encoding its prompts, from {1 / scale:.0%} of them':<44}{wall_s:6.1f} s wall {cpu_s:6.1f} s CPU")
    print(f"Compiling is {wall_s / compiling.wall_s:.1f} times faster by wall, {cpu_s / compiling.cpu_s:.1f} by CPU")


def write_array(path: Path, seed_file: Path, megabytes: float) -> None:
    entries = itertools.cycle(json.loads(seed_file.read_bytes()))
    with path.open("wb") as file:
        for index in itertools.count():
            file.write((b",\n" if index else b"[\n") + json.dumps(next(entries), indent=2).encode())
            if file.tell() >= megabytes * 1e6:
                break
        file.write(b"\n]\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mooncake", type=Path)
    parser.add_argument("sharegpt", type=Path)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--megabytes", type=float, default=700)
    parser.add_argument("--encode-every", type=int, default=1, help="encode one batch in so many, and scale the time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, tokenizer = Path(name), ("--tokenizer", options.tokenizer)
        mooncake, chats, flags = folder / "mooncake.parquet", folder / "chats.json", ("-o", folder / "t", *tokenizer)
        lengths = ("--input-tokens", "lognormal:1000,800", "--output-tokens", 100, "--rate", 10)
        for count in (1, 10_000, 100_000):
            measure(f"synth -n {count:,}", "synth", "-n", count, *lengths, *flags)
        for megabytes in (options.megabytes / 10, options.megabytes):
            write_array(chats, options.sharegpt, megabytes)
            measure(f"ShareGPT, {megabytes:g} MB, every pair", "convert", chats, *flags)
        measure(f"ShareGPT, {options.megabytes:g} MB, -n 1000", "convert", chats, "-n", 1000, *flags)
        compiling = measure("Mooncake", "convert", options.mooncake, "-o", mooncake, *tokenizer)
        compare_with_encoding(mooncake, options.tokenizer, options.encode_every, compiling)


if __name__ == "__main__":
    main()
