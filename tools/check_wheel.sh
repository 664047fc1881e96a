#!/usr/bin/env bash
# Installs the wheel in dist/ outside the checkout, and uses it there as a new user would. Then tests its compiled code.
# Usage: tools/check_wheel.sh PYTHON, the full path of one that has the development packages.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$scratch"' EXIT

# Without `make wheel`, a build needs no compiler.
CC=false "$1" -m build --wheel --outdir "$scratch" "$root"
ls "$scratch"/*-py3-none-any.whl

"$1" -m venv "$scratch/env"
cd "$scratch"
unset PYTHONPATH OPENAI_API_KEY
PATH=$scratch/env/bin:$PATH
pip install --quiet "$root"/dist/*.whl

set -x
python -c 'import importlib.util as u; assert not u.find_spec("torch"), "the wheel brought torch with it"'
replay --version
replay demo

mkfifo url
replay sim --port 0 >url &
read -r -t 60 url <url
replay synth -o trace.parquet --tokenizer words -n 20 --input-tokens 64 --output-tokens 16
replay run trace.parquet --url "$url" -o result.parquet
replay report result.parquet --json >report.json
python -c 'import json; r = json.load(open("report.json")); assert (r["completed"], r["total_output_tokens"]) == (20, 320)'

# The tests, with the wheel's files in place of the source.
mkdir tested
cd tested
"$1" -m zipfile -e "$root"/dist/*.whl .
cp -r "$root"/{tests,tools,traces,docs,pyproject.toml} .
export PYTHONPATH=$PWD
"$1" -c 'from replay.run.shard import loop; assert not loop.__file__.endswith(".py"), "the loop is not compiled"'
"$1" -m pytest tests/run tests/wire -m 'not timed and not servers' -n auto --dist worksteal
"$1" -m pytest tests/run -m 'timed and not slow and not servers' -raR -p no:xdist
