"""Fetches the real servers and a small model, once, into the user's cache folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from to_gguf import convert

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DYNAMO = "1.6.1"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tracereplay-servers"


def program(package: str, name: str) -> Path:
    """The path of a program in conda-forge's CPU build of a package."""
    prefix = CACHE / package
    if not (prefix / ".complete").exists():
        if not shutil.which("micromamba"):
            sys.exit(
                f"error: {package} is fetched with micromamba, which is not on PATH. Install it "
                "(https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html) and run this again."
            )
        print(f"Fetching {package} into {prefix}", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"{package}=*=cpu*"]
        if subprocess.run(create).returncode:
            sys.exit(f"error: micromamba could not install {package}. Check its message above, and the network.")
        (prefix / ".complete").touch()
    return prefix / "bin" / name


def model_folder() -> Path:
    folder = CACHE / "model"
    if not (folder / ".complete").exists():
        print(f"Fetching {MODEL} into {folder}", file=sys.stderr)
        try:
            snapshot_download(MODEL, local_dir=folder, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
        except OSError as error:
            sys.exit(f"error: could not download {MODEL}: {error}")
        (folder / ".complete").touch()
    return folder


def model_gguf() -> Path:
    path = CACHE / "model.gguf"
    if not path.exists():
        convert(model_folder(), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return path


def dynamo_python() -> Path:
    """Dynamo has an environment of its own. Of its dependencies it gets only those that the mock engine needs."""
    prefix = CACHE / "dynamo"
    if not (prefix / ".complete").exists():
        print(f"Fetching Dynamo into {prefix}", file=sys.stderr)
        install = [prefix / "bin" / "pip", "install", "--quiet"]
        needed = [f"ai-dynamo-runtime=={DYNAMO}", "huggingface_hub", "pyyaml", "prometheus_client", "msgspec", "pyzmq"]
        for command in (
            [sys.executable, "-m", "venv", "--clear", prefix],
            [*install, *needed],
            [*install, "--no-deps", f"ai-dynamo=={DYNAMO}"],
        ):
            if subprocess.run(command).returncode:
                sys.exit("error: pip could not install Dynamo. Check its message above, and the network.")
        (prefix / ".complete").touch()
    return prefix / "bin" / "python"


def dynamo_model() -> Path:
    """The tokenizer and the template without the weights, and a context that long traces fit."""
    folder = CACHE / "dynamo-model"
    if not (folder / ".complete").exists():
        shutil.copytree(
            model_folder(), folder, ignore=shutil.ignore_patterns(".*", "*.safetensors"), dirs_exist_ok=True
        )
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 262_144}))
        (folder / ".complete").touch()
    return folder


FETCH = {
    "llamacpp": lambda: (program("llama.cpp", "llama-server"), model_gguf()),
    "ollama": lambda: (program("ollama", "ollama"), model_gguf()),
    "dynamo": lambda: (dynamo_python(), dynamo_model()),
}
