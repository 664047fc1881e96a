"""The CPU time and memory of `explain` on a million requests, and of `inspect` on any traces that are named.

python tools/bench_explain.py [TRACE]...
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

REQUESTS, TOKENS, DOCUMENTS, BATCH = 1_000_000, 50, 5000, 10_000


def write_result(path: Path) -> None:
    """Questions about documents at 100 a second, prefilled one at a time. One in a thousand has a very long prompt."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    from replay.trace.schema import RESULT_SCHEMA

    random = np.random.default_rng(0)
    documents = random.zipf(1.2, REQUESTS) % DOCUMENTS
    lengths = np.where(random.random(REQUESTS) < 0.001, 20_000, 150)
    cached = 128 * (documents < 100)
    sent, cost = random.exponential(1e7, REQUESTS).cumsum().astype(int), 20_000 * (lengths - cached)
    first = cost.cumsum() + np.maximum.accumulate(sent - cost.cumsum() + cost) + 10_000_000
    with pq.ParquetWriter(path, RESULT_SCHEMA) as writer:
        for ids in np.arange(REQUESTS).reshape(-1, BATCH):
            chunks = first[ids, None] + 10_000_000 * np.arange(TOKENS)
            texts = (f"{documents[i]:04} " * 128 + f"{i:04}"[::-1] + " word" * (lengths[i] - 129) for i in ids)
            columns = {
                **dict.fromkeys(["arrival_ns", "scheduled_ns", "released_ns", "started_ns", "sent_ns"], sent[ids]),
                **dict.fromkeys(["request_id", "session_id"], ids),
                **dict.fromkeys(["input_tokens", "server_input_tokens"], lengths[ids]),
                **dict.fromkeys(["output_tokens", "server_output_tokens"], ids * 0 + TOKENS),
                **dict.fromkeys(["turn", "think_ns", "stamp_error_ns"], ids * 0),
                **dict.fromkeys(["last_token_ns", "end_ns"], chunks[:, -1]),
                "messages": [[{"role": "user", "content": text}] for text in texts],
                "prefix_tokens": ids * 0 + 128,
                "cached_tokens": cached[ids],
                "first_token_ns": first[ids],
                "chunk_ns": list(chunks),
                "status": ["ok"] * BATCH,
                "request_hash": ids.astype(str),
            }
            arrays = [pa.array(columns.get(each.name, [None] * BATCH), each.type) for each in RESULT_SCHEMA]
            writer.write_batch(pa.record_batch(arrays, schema=RESULT_SCHEMA))


def measure(*args: str | Path) -> str:
    child = subprocess.Popen([sys.executable, "-m", "replay", *args], stdout=subprocess.DEVNULL)
    _, child.returncode, used = os.wait4(child.pid, 0)
    assert child.returncode == 0
    return f"{used.ru_utime + used.ru_stime:.1f} s, {used.ru_maxrss / 1024:.0f} MB"


def main() -> None:
    for trace in sys.argv[1:]:
        print(f"inspect {trace}: {measure('inspect', trace)}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.parquet")
        if not os.fork():  # so that this process stays small: a child's peak memory starts at its parent's
            write_result(result)
            os._exit(0)
        os.wait()
        print(f"explain, {REQUESTS:,} requests of {TOKENS} tokens: {measure('explain', result)}")


if __name__ == "__main__":
    main()
