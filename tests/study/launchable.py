"""A server for studies to start: it keeps a record of its starts, and has a child that leaves its session.

python launchable.py RECORD PORT STEP_MS [ANYTHING...]
"""

import json
import os
import subprocess
import sys
from pathlib import Path

record, port, step_ms, *rest = sys.argv[1:]
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
with open(record, "a") as file:
    print(json.dumps({"pids": [os.getpid(), child.pid], "step_ms": step_ms, "rest": rest}), file=file)
print("arguments:", *sys.argv[1:], flush=True)
if step_ms == "crash":
    sys.exit("\x1b[31mout of\x1b[0m memory")
if step_ms == "mortal":
    import time

    from tests.mock import Server

    server = Server()
    server.die()
    server.port = int(port)
    server.start()
    while len(server.requests) < 3 or len(Path(record).read_text().splitlines()) > 1:  # only its first start dies
        time.sleep(0.005)
    print("out of memory", flush=True)
    os._exit(7)
if step_ms in ("broken", "lazy"):
    import threading

    from tests.mock import Server

    server = Server(lambda exchange: exchange.stream(0.1, tokens=2) if step_ms == "lazy" else exchange.stream())
    server.die()
    server.port = int(port)
    server.start()
    threading.Event().wait()  # it answers at once, with one token over and over
flags = f"--port {port} --step-ms {step_ms} --decode-ms 0 --prefill-ms 0"
os.execv(sys.executable, [sys.executable, "-m", "replay", "sim", *flags.split(), *(x for x in rest if "batch" in x)])
