"""Plants each cause of a slow tail, and caches of known sizes, and counts how often `replay explain` finds them.

python tools/explain_study.py sim|dynamo [--runs 10] [--seed 0] [--only NAME]... [--keep DIR]

A run takes about 6 s. With --keep, the results stay, and a later study judges them again without running anything.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute as pc

import replay
from replay.analyze.workload import describe_workload
from replay.sim.child import simulated_server
from replay.trace.read import TraceFile

sys.path.append(str(Path(__file__).parent / "servers"))
import fetch
import servers
import with_servers

SHORT = {"input_tokens": "uniform:150,250", "output_tokens": 8}
ALIKE = {"input_tokens": 2000, "output_tokens": 100}
MIXED = {"input_tokens": "uniform:300,1200", "output_tokens": "uniform:10,30"}
ZIPF = {"prefix_tokens": 1000, "prefixes": 150, "prefix_pick": "zipf:1", "input_tokens": 100, "output_tokens": 4}
CHATS = {
    "turns": "uniform:2,6",
    "think_time": "uniform:0.2,1.5",
    "input_tokens": "uniform:200,500",
    "output_tokens": 60,
}


@dataclass(frozen=True)
class Plant:
    recipe: dict
    flags: str = ""
    cache_tokens: int = 1 << 20
    slots: int = 64
    workers: int = 1
    speedup: float = 1


def long_prompts(n, share, tokens, **recipe):
    long = {"share": share, "tag": "long", "input_tokens": tokens, "output_tokens": 8}
    return {"n": n, "traffic": [SHORT | {"share": 1 - share, "tag": "short"}, long], **recipe}


STEADY = {"n": 120, "rate": 25, "traffic": [SHORT]}
DOCUMENTS = {"prefix_tokens": 6000, "prefixes": 4, "prefix_pick": "zipf:2", "input_tokens": 50, "output_tokens": 1}
CAUSES = {
    "other_prefills": Plant(long_prompts(300, 0.01, 16000, rate=30)),
    "other_prefills-alike": Plant({"n": 50, "rate": 7, "arrival": "gamma:3", "traffic": [ALIKE]}),
    "own_prompt": Plant(long_prompts(40, 0.1, 8000), "--concurrency 1"),
    "queue": Plant({"n": 80, "rate": 14, "arrival": "gamma:3", "traffic": [SHORT | {"output_tokens": 20}]}, slots=4),
    "queue-mixed": Plant({"n": 50, "rate": 9, "arrival": "gamma:2", "traffic": [MIXED]}, slots=2),
    "cache_miss": Plant({"n": 80, "traffic": [DOCUMENTS]}, "--concurrency 1", cache_tokens=12800),
    "client": Plant(STEADY),  # is stopped for a moment
    "unexplained": Plant(STEADY),  # a proxy holds some requests back
    "unexplained-pause": Plant(STEADY),  # a proxy holds everything back, once
    "none": Plant(STEADY | {"arrival": "constant"}),
}
CACHES = {
    **{
        f"zipf-{size}": Plant({"n": 400, "traffic": [ZIPF]}, "--concurrency 1", size, speedup=20)
        for size in (8192, 16384, 65536)
    },
    "chats": Plant({"n": 120, "rate": 20, "traffic": [CHATS]}, cache_tokens=24576, speedup=10),
    "scattered": Plant({"n": 120, "rate": 20, "traffic": [CHATS]}, workers=3, speedup=10),
}


def server_for(kind, plant):
    if kind == "sim":
        pace = {"step_ms": 10 / plant.speedup, "decode_ms": 0.2 / plant.speedup, "prefill_ms": 0.05 / plant.speedup}
        return simulated_server(cache_tokens=plant.cache_tokens, max_batch=plant.slots, **pace)
    flags = f"--num-gpu-blocks-override {plant.cache_tokens // 16} --max-num-seqs {plant.slots}"
    return servers.dynamo(*f"{flags} --num-workers {plant.workers} --speedup-ratio {plant.speedup}".split())


def erratic_proxy(url, pauses):
    """Its URL. It holds one request in twenty back for half a second, or else pauses for a second at the fiftieth."""
    loop, chance, posts, resumes_s = asyncio.new_event_loop(), random.Random(0), itertools.count(), 0

    async def copy(reader, writer):
        nonlocal resumes_s
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                if data.startswith(b"POST") and pauses and next(posts) == 50:
                    resumes_s = time.monotonic() + 1
                is_held = data.startswith(b"POST") and not pauses and chance.random() < 0.05
                await asyncio.sleep(max(0.5 * is_held, resumes_s - time.monotonic()))
                writer.write(data)

    async def serve(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        await asyncio.gather(copy(reader, requests), copy(answers, writer))

    server = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1"))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def run(trace, result, url, flags, stall=False):
    command = [sys.executable, "-m", "replay", "run", trace, "-o", result, "--url", url, "--force", *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as client:
        while stall and client.poll() is None and not Path(f"{result}.journal").exists():
            time.sleep(0.05)
        for pause, number in [(2, signal.SIGSTOP), (0.7, signal.SIGCONT)] * stall:
            time.sleep(pause)
            client.send_signal(number)
        said = client.communicate()[1]
    if client.returncode:
        sys.exit(said)


def results(kind, name, plant, folder, seeds):
    """Each seed's result, and where there are long prompts, the result of the same prompts' run without those."""
    with contextlib.ExitStack() as stack:
        url = None
        for seed in seeds:
            trace, result, without = (
                folder / f"{kind}-{name}-{seed}{end}.parquet" for end in ("-trace", "", "-without")
            )
            if not result.exists():
                url = url or stack.enter_context(server_for(kind, plant))
                tokenizer = "words" if kind == "sim" else str(fetch.model_folder())
                replay.compile_trace(plant.recipe | {"seed": seed, "tokenizer": tokenizer}, trace, force=True)
                if name == "other_prefills":
                    short = replay.load(trace).filter(pc.field("tag") == "short")
                    replay.run_trace(short, without, url=url, force=True)
                through = erratic_proxy(url, name.endswith("pause")) if name.startswith("unexplained") else url
                run(trace, result, through, plant.flags, name == "client")
            yield trace, result, without


def judge_cause(name, plant, trace, result, without):
    found = replay.explain(result)
    first = found["causes"][0] if found["causes"] else {"cause": "none", "share": 1}
    said = f"{first['cause']} {first['share']:.0%}, p99 {found['p99_ttft_ms']:.0f} ms, culprits {found['culprits']}"
    if without.exists():
        planted = replay.load(trace).filter(pc.field("tag") == "long")["request_id"].to_pylist()
        really = replay.explain(without)["p99_ttft_ms"]
        said += f" of {planted}; p99 without them {found['p99_ttft_without_culprits_ms'] or 0:.0f}, really {really:.0f}"
    return first["cause"] == name.partition("-")[0], said


def judge_cache(name, plant, trace, result, without):
    found = replay.explain(result)
    size, measured = found["effective_cache_tokens"], found["cache_hit_rate"]
    if plant.workers > 1:
        lost = found["cache_hit_rate_lost_to_routing"] or 0  # known only if replies name their worker
        said = f"{found['cache_finding']}, hit rate {measured:.1%}, and {lost:.1%} lost to routing"
        return found["cache_finding"] == "no_size_fits" or lost > 0.05, said
    # When a later turn comes depends on the server's speed, which only the result knows.
    workload = describe_workload(TraceFile(trace if plant.flags else result), plant.cache_tokens)
    predicted = workload.asked_cache.cache_hit_rate
    error = (size or 0) / plant.cache_tokens - 1
    said = f"fitted {size} ({error:+.1%}); hit rate {measured:.1%}, and by inspect {predicted:.1%}"
    return abs(error) <= 0.15 and abs(predicted - measured) <= 0.02, said


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("server", choices=["sim", "dynamo"])
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    parser.add_argument("--only", action="append", choices=[*CAUSES, *CACHES])
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.runs)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    if options.server == "dynamo":
        fetch.FETCH["dynamo"]()
        with_servers.isolate()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(exist_ok=True)
        for name in options.only or [*CAUSES, *CACHES]:
            plant, judge = (CAUSES[name], judge_cause) if name in CAUSES else (CACHES[name], judge_cache)
            if plant.workers > 1 and options.server == "sim":
                continue  # it has no router
            verdicts = [judge(name, plant, *each) for each in results(options.server, name, plant, folder, seeds)]
            print(f"{name}: right in {sum(right for right, _ in verdicts)} of {len(verdicts)}")
            print(*(f"  {'ok   ' if right else 'WRONG'} {said}" for right, said in verdicts), sep="\n", flush=True)


if __name__ == "__main__":
    main()
