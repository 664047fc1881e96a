#!/usr/bin/env bash
# Builds the wheel, installs it outside the checkout, and uses it there as a new user would.
# Usage: tools/check_wheel.sh PYTHON, where PYTHON has the package `build`.
set -euo pipefail

scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$scratch"' EXIT

"$1" -m build --wheel --outdir "$scratch" "$(dirname "$0")/.."
"$1" -m venv "$scratch/env"
cd "$scratch"
unset PYTHONPATH OPENAI_API_KEY
PATH=$scratch/env/bin:$PATH
pip install --quiet ./*.whl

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
