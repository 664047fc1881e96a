"""The CPU time and memory of reports on large generated results: `python tools/bench_report.py`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CASES = (  # requests, tokens a reply, turns a conversation, the load, and the command
    (100_000, 8, 1, {}, "report R"),
    (1_000_000, 8, 1, {}, "report R"),
    (1_000_000, 8, 1, {"concurrency": 64}, "report R"),
    (1_000_000, 8, 10, {"concurrency": 8}, "report R"),
    (50_000, 1000, 1, {}, "report R"),
    (1_000_000, 8, 1, {}, "report R --html page.html"),
)


def write_result(path: str, requests: int, tokens: int, turns: int, load: dict[str, int]) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    from replay.trace.schema import RESULT_SCHEMA

    random = np.random.default_rng(0)
    schema = RESULT_SCHEMA.with_metadata({"replay": json.dumps({"settings": {"load": load}})})
    with pq.ParquetWriter(path, schema) as writer:
        for ids in np.array_split(np.arange(requests), requests * tokens // 200_000):
            sent = ids * 1_000_000
            chunks = sent[:, None] + random.lognormal(16, 0.3, (len(ids), tokens)).astype(int).cumsum(1)
            columns = {
                **dict.fromkeys(["arrival_ns", "scheduled_ns", "released_ns", "started_ns", "sent_ns"], sent),
                **dict.fromkeys(["input_tokens", "server_input_tokens"], random.integers(20, 2000, len(ids))),
                **dict.fromkeys(["output_tokens", "server_output_tokens"], ids * 0 + tokens),
                **dict.fromkeys(["think_ns", "prefix_tokens", "cached_tokens", "stamp_error_ns"], ids * 0),
                **dict.fromkeys(["last_token_ns", "end_ns"], chunks[:, -1]),
                "request_id": ids,
                "session_id": ids // turns,
                "turn": ids % turns,
                "first_token_ns": chunks[:, 0],
                "chunk_ns": list(chunks),
                "tag": np.array(["a", "b"])[ids % 2],
                "status": ["ok"] * len(ids),
                "request_hash": ids.astype(str),
            }
            arrays = [pa.array(columns.get(each.name, [None] * len(ids)), each.type) for each in schema]
            writer.write_batch(pa.record_batch(arrays, schema=schema))


def main() -> None:
    for requests, tokens, turns, load, command in CASES:
        with tempfile.TemporaryDirectory() as folder:
            if not os.fork():  # so that this process stays small: a child's peak memory starts at its parent's
                write_result(str(Path(folder, "R")), requests, tokens, turns, load)
                os._exit(0)
            os.wait()
            quiet = subprocess.DEVNULL
            child = subprocess.Popen([sys.executable, "-m", "replay", *command.split()], cwd=folder, stdout=quiet)
            _, status, used = os.wait4(child.pid, 0)
            assert status == 0
            cost = f"{used.ru_utime + used.ru_stime:.1f} s, {used.ru_maxrss / 1024:.0f} MB"
            print(
                f"{command}: {requests:,} requests of {tokens:,} tokens, {turns} a conversation, {load}: {cost}",
                flush=True,
            )


if __name__ == "__main__":
    main()
