"""Runs a command while llama.cpp and Ollama serve SmolLM2, as the model `smol`, on free loopback ports.

python tools/servers/with_servers.py COMMAND...

The command finds them in LLAMACPP_URL and OLLAMA_URL, and the model's tokenizer in SMOL_FOLDER. Logs go to .servers/.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import fetch

HOST = "127.0.0.1"
LOGS = Path(__file__).resolve().parents[2] / ".servers"
START_S = 180


@contextmanager
def llamacpp() -> Iterator[str]:
    """Four slots of 2,048 tokens each. One thread leaves a core for the client."""
    program, model, port = fetch.program("llama.cpp", "llama-server"), fetch.model_gguf(), free_port()
    options = f"--host {HOST} --port {port} --alias smol --ctx-size 8192 --parallel 4 --threads 1 --metrics"
    with serving("llamacpp", [program, "--model", model, *options.split()], port, os.environ):
        yield f"http://{HOST}:{port}"


@contextmanager
def ollama() -> Iterator[str]:
    """A context of 256 tokens, so that overflowing it takes little time."""
    program, model, port = fetch.program("ollama", "ollama"), fetch.model_gguf(), free_port()
    home = fetch.CACHE / "ollama-home"
    home.mkdir(exist_ok=True)
    (home / "Modelfile").write_text(f"FROM {model}\nPARAMETER num_ctx 256\nPARAMETER num_thread 1\n")
    env = {name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")}
    env |= {"HOME": str(home), "OLLAMA_HOST": f"{HOST}:{port}", "OLLAMA_NO_CLOUD": "1"}
    with serving("ollama", [program, "serve"], port, env):
        created = subprocess.run([program, "create", "smol"], cwd=home, env=env, capture_output=True, text=True)
        if created.returncode:
            sys.exit(f"error: Ollama could not import {model}:\n{created.stderr}")
        yield f"http://{HOST}:{port}"


@contextmanager
def serving(name: str, command: list, port: int, env: dict[str, str]) -> Iterator[None]:
    LOGS.mkdir(exist_ok=True)
    log = LOGS / f"{name}.log"
    with log.open("w") as output:
        server = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + START_S
        while not answers(port):
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"error: {name} did not start. The end of {log}:\n{log.read_text(errors='replace')[-2000:]}")
            time.sleep(0.2)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # the whole group: Ollama runs its model in a child
        server.wait()


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def answers(port: int) -> bool:
    """Whether the server is ready. llama.cpp answers 503 while it loads the model."""
    with suppress(OSError), closing(HTTPConnection(HOST, port, timeout=5)) as connection:
        connection.request("GET", "/v1/models")
        return connection.getresponse().status == 200
    return False


def main(command: list[str]) -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # leave through the `finally` blocks
    with llamacpp() as llamacpp_url, ollama() as ollama_url:
        found = {"LLAMACPP_URL": llamacpp_url, "OLLAMA_URL": ollama_url, "SMOL_FOLDER": str(fetch.model_folder())}
        return subprocess.run(command, env=os.environ | found).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
