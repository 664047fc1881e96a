"""Holds `replay tune` against a search of every configuration of its grid.

    python tools/tune_study.py sim -o DIR
    python tools/tune_study.py dynamo -o DIR

Both grids have 24 configurations, with each flag's values in rising order, as people write them. The pick is
judged by the full search's figure for it, not by its own. Each takes about half an hour.
"""

import argparse
import itertools
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import replay

sys.path.insert(0, str(Path(__file__).parent / "servers"))
import fetch
import servers
import with_servers

REPLAY = [sys.executable, "-m", "replay"]
SEARCH = {"concurrency": "auto", "duration": "8s"}


def sim(folder, port):
    launch = f"{shlex.join(REPLAY)} sim --port {port} --step-ms 20 --decode-ms 1"
    grid = {"batch": [8, 12, 16, 24, 32, 64], "kv": [1200, 1800, 2400, 9600]}
    return launch + " --max-batch {batch} --kv-tokens {kv}", grid, "p90_ttft=500ms,p90_tpot=55ms", "words"


def dynamo(folder, port):
    python, planes = fetch.dynamo_python(), "--discovery-backend file --request-plane tcp --event-plane zmq"
    script = folder / "dynamo.sh"
    script.write_text(
        f"export DYN_FILE_KV=$(mktemp -d -p {folder}) DYN_TCP_RPC_HOST=127.0.0.1 DYN_TCP_RESPONSE_STREAM_HOST=lo\n"
        f"{python} -m dynamo.frontend {planes} --http-host 127.0.0.1 --http-port {port} &\n"
        f"{python} -m dynamo.mocker {planes} --model-path {fetch.dynamo_model()} --model-name smol --block-size 16 "
        '--speedup-ratio 0.5 "$@"\n'
    )
    launch = f"sh {script} --max-num-seqs {{seqs}} --num-gpu-blocks-override {{blocks}}"
    launch += " --max-num-batched-tokens {tokens}"
    grid = {"seqs": [8, 16, 32, 64], "blocks": [200, 400, 800], "tokens": [128, 1024]}
    return launch, grid, "p90_ttft=500ms,p90_tpot=60ms", str(fetch.model_folder())


def timed(*arguments):
    began = time.monotonic()
    done = subprocess.run([*REPLAY, *map(str, arguments), "--json"], stdout=subprocess.PIPE, check=False)
    return json.loads(done.stdout), time.monotonic() - began


def main(args):
    if args.server == "dynamo":
        fetch.fetch(["dynamo"])
        with_servers.isolate()
    os.environ.pop("OPENAI_API_KEY", None)
    folder, port = args.output.resolve(), servers.free_port()
    folder.mkdir(parents=True)
    launch, grid, slo, tokenizer = {"sim": sim, "dynamo": dynamo}[args.server](folder, port)
    trace = folder / "trace.parquet"
    traffic = {"input_tokens": 64, "output_tokens": "uniform:8,24"}
    replay.compile_trace({"tokenizer": tokenizer, "n": 2000, "traffic": [traffic]}, trace)
    settings = SEARCH | {"url": f"http://127.0.0.1:{port}", "slo": slo}

    lines = [
        f"{key} = {json.dumps(value)}" for key, value in (settings | {"trace": trace.name, "launch": launch}).items()
    ]
    lines += ["[grid]", *(f"{name} = {values}" for name, values in grid.items())]
    (folder / "study.toml").write_text("\n".join(lines))
    tuned, tune_s = timed("tune", folder / "study.toml", "-o", folder / "tuned")
    print(f"tune picks {tuned['best']['values']} ({tuned['best']['confirmation']}) in {tune_s:.0f} s", flush=True)

    capacities, full_s = {}, 0
    for values in itertools.product(*grid.values()):
        command = launch.format(**dict(zip(grid, values, strict=True)))
        flags = [f"--{key}={value}" for key, value in settings.items()]
        found, seconds = timed("sweep", trace, "-o", folder / f"full-{len(capacities)}", "--launch", command, *flags)
        capacities[values], full_s = found["max_concurrency"] or 0, full_s + seconds
        print(f"{values}: {capacities[values]} users, in {seconds:.0f} s", flush=True)
    picked, best = capacities[tuple(tuned["best"]["values"].values())], max(capacities.values())
    print(f"The pick holds {picked} users, and the best {best}. tune took {tune_s / full_s:.0%} of {full_s:.0f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("server", choices=("sim", "dynamo"))
    parser.add_argument("-o", "--output", type=Path, required=True)
    main(parser.parse_args())
