"""How often `replay verify` is right, on real servers with SmolLM2.

    python tools/verify_study.py healthy chat.parquet -o DIR --servers llamacpp vllm sglang --seeds 11 12
    python tools/verify_study.py changed chat.parquet -o DIR --servers kv_q4 weights_q4 --seeds 11 12
    python tools/verify_study.py faulty chat.parquet -o DIR --servers llamacpp --seeds 11 12 [--live]
    python tools/verify_study.py count chat.parquet -o DIR

Each trial is `verify` with its defaults and another seed. Thresholds are set on seeds below 11, which are not counted.

healthy  Runs it through a proxy that changes nothing, and keeps a tape of the server's answers. A trial takes minutes.
changed  Asks a quantised llama.cpp what the healthy one of that seed was asked alone, which is all that a verdict of
         `differs` rests on. The healthy one is its reference.
faulty   Runs it through the proxy while that crosses, cuts or loops replies. The proxy answers from the seed's tape,
         which takes seconds, or with --live from the server.
count    Judges every trial in DIR again, and prints the rates.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import nullcontext
from pathlib import Path

from replay.analyze.verify import judge, read_replies
from replay.run import Watcher, run
from replay.settings import Load, Settings
from replay.study.probes import ProbeSource, write_trace
from replay.study.verify import PRESSURE, SAMPLE, USERS, VerifyPlan, verify
from replay.trace.read import TraceFile
from replay.trace.salt_words import words_for

sys.path.insert(0, str(Path(__file__).parent / "servers"))
import fetch
import servers
import with_servers
from faulty_proxy import FAULTS, Proxy

FIRST_COUNTED_SEED = 11
STAGES = ("alone", "load", "alone-again")
HOW_OFTEN = {"1in10": (10, False), "1in10-repeats": (10, True), "1in50": (50, False)}


def llamacpp(*flags):
    return servers.llamacpp("--flash-attn", "on", *flags)


def weights(kind):
    path = fetch.CACHE / f"model-{kind}.gguf"
    if not path.exists():
        program = fetch.program("llama.cpp", "llama-quantize")
        subprocess.run([program, "--allow-requantize", fetch.model_gguf(), path, kind], check=True, capture_output=True)
    return llamacpp("--model", str(path))


def kv_cache(kind):
    return llamacpp("--cache-type-k", kind, "--cache-type-v", kind)


def vllm(dtype):
    flags = f"--dtype={dtype} --max-model-len=1024 --max-num-seqs=8 --kv-cache-memory-bytes=300000000"
    return servers.vllm(*flags.split(), "--enable-prompt-tokens-details", model=fetch.model_folder())


def sglang():
    flags = "--load-format auto --max-total-tokens 4096 --max-running-requests 8"
    template = fetch.CPU / "tools.jinja"
    return servers.sglang("--model-path", str(fetch.model_folder()), "--chat-template", str(template), *flags.split())


SERVERS = {
    "llamacpp": llamacpp,
    "vllm": lambda: vllm("float32"),
    "vllm_bf16": lambda: vllm("bfloat16"),
    "sglang": sglang,
    "kv_q4": lambda: kv_cache("q4_0"),
    "kv_q8": lambda: kv_cache("q8_0"),
    "weights_q4": lambda: weights("Q4_0"),
    "weights_q5": lambda: weights("Q5_0"),
}


def verify_through(proxy, trace, folder, seed):
    started = time.monotonic()
    with proxy.serving() as url:
        settings = Settings(url=url, salt=words_for(str(seed)))
        found = verify(trace, folder, settings, VerifyPlan(seed=seed), Watcher(), force=True)
    seconds = time.monotonic() - started
    print(f"{folder}: {found.verdict} in {seconds:.0f} s; the proxy damaged {proxy.damaged}", flush=True)


def healthy(args, name, url, seed):
    proxy = Proxy(url)
    verify_through(proxy, args.trace, args.output / "healthy" / name / str(seed), seed)
    tape_of(args, name, seed).write_text(json.dumps(proxy.tape))


def tape_of(args, name, seed):
    return args.output / "healthy" / name / f"{seed}.tape.json"


def changed(args, name, url, seed):
    probes = ProbeSource.read(TraceFile(args.trace), None, SAMPLE + PRESSURE).draw(SAMPLE, USERS, seed, True, 0)
    result = args.output / "changed" / name / str(seed) / "alone.parquet"
    result.parent.mkdir(parents=True, exist_ok=True)
    settings = Settings(
        url=url,
        salt=words_for(str(seed)),
        load=Load(concurrency=1),
        force_length=False,
        fresh_cache=False,
        save_text=True,
    )
    with tempfile.TemporaryDirectory() as scratch:
        write_trace(Path(scratch, "probes.parquet"), probes.alone())
        run(Path(scratch, "probes.parquet"), result, settings, Watcher())
    print(result, flush=True)


def faulty(args, name, url, seed):
    tape = {} if url else json.loads(tape_of(args, name, seed).read_text())
    for fault in args.faults:
        for how in args.how_often:
            case = f"{fault}-{how}{'-live' if url else ''}"
            proxy = Proxy(url, tape, FAULTS[fault], *HOW_OFTEN[how], seed=f"{name} {seed} {case}")
            verify_through(proxy, args.trace, args.output / "faulty" / case / f"{name}-{seed}", seed)


def replies_in(folder):
    paths = [folder / f"{stage}.parquet" for stage in STAGES]
    return [reply for path in paths if path.exists() for reply in read_replies(path)]


def count(args):
    verdicts, gaps, drifts = defaultdict(Counter), defaultdict(list), defaultdict(list)
    for folder in sorted(path.parent for path in args.output.glob("*/*/*/alone.parquet")):
        step, case, seed = folder.parts[-3], folder.parts[-2], folder.name.rpartition("-")[2]
        if int(seed) < FIRST_COUNTED_SEED or not (step == "changed" or (folder / "alone-again.parquet").exists()):
            continue
        reference = replies_in(args.output / "healthy" / "llamacpp" / seed) if step == "changed" else None
        found = judge(replies_in(folder), USERS, reference)
        agreement = found.reference.agreement if reference else found.divergence
        verdict = {True: "differs", False: "alike", None: "unclear"}[found.reference.differs] if reference else None
        verdicts[step, case][verdict or found.verdict.value] += 1
        gaps[step, case].append(agreement.max_gap or 0)
        drifts[step, case].append(agreement.drift or 0)
    for key, counts in verdicts.items():
        spread = f"widest gap {max(gaps[key]):.2f}, drift {min(drifts[key]):.3f} to {max(drifts[key]):.3f}"
        print(f"{' '.join(key):35} {dict(counts)!s:50} {spread if key[0] != 'faulty' else ''}")


def main(args):
    if args.step == "count":
        return count(args)
    from_tape = args.step == "faulty" and not args.live
    if not from_tape:
        with_servers.isolate()
    trial = {"healthy": healthy, "changed": changed, "faulty": faulty}[args.step]
    for name in args.servers:
        with nullcontext() if from_tape else SERVERS[name]() as url:
            for seed in args.seeds:
                trial(args, name, url, seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("healthy", "changed", "faulty", "count"))
    parser.add_argument("trace", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=["llamacpp"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(FIRST_COUNTED_SEED, FIRST_COUNTED_SEED + 10))
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--how-often", nargs="+", choices=HOW_OFTEN, default=list(HOW_OFTEN))
    parser.add_argument("--live", action="store_true")
    main(parser.parse_args())
