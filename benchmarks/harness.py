"""What the benchmarks share: timing, peak memory, the peers' environment and the report's rows."""

import json
import subprocess
import sys
import threading
import time
import venv
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))  # for `support.real_models`

PEERS = ["onnxdiffer==0.1.2", "polygraphy", "onnxscript", "onnxruntime"]


class Row(NamedTuple):
    """One line of the report. Each benchmark module has a `run()` that yields these."""

    work: str
    measured: str
    target: str
    met: bool


def best_of(repeats: int, work) -> float:
    """The shortest of several timings, in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def in_turns(rounds: int, *works) -> list[float]:
    """The shortest timing of each work. They take turns, since a shared machine's speed drifts."""
    timings = [[best_of(1, work) for work in works] for _ in range(rounds)]
    return [min(times) for times in zip(*timings, strict=True)]


@cache
def peer_python(*alone: str) -> str:
    """The interpreter of the peers' own environment, which is made on first use.

    Peers that are named in `alone` get one for themselves, because they pin other versions.
    """
    home = ROOT / "-".join([".venv-peers", *alone])
    python = home / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    if not python.exists():
        venv.create(home, with_pip=True)
    packages = [*alone, "onnx", "onnxruntime"] if alone else PEERS
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", *packages], check=True, stderr=subprocess.DEVNULL
    )
    return str(python)


def run_script(python: str, script: str, *arguments, timeout: float | None = None):
    """Run a script in a new process. Its last line of output is JSON, which is returned."""
    command = [python, "-c", script, *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=timeout).stdout
    return json.loads(output.splitlines()[-1])


@contextmanager
def peak_memory():
    """The peak resident bytes of all new child processes together, sampled every 5 ms, in `.bytes`."""
    peak, done = SimpleNamespace(bytes=0), threading.Event()
    earlier = set(psutil.Process().children(recursive=True))  # such as another benchmark's idle worker

    def watch():
        while not done.wait(0.005):
            with suppress(psutil.Error):
                children = set(psutil.Process().children(recursive=True)) - earlier
                peak.bytes = max(peak.bytes, sum(child.memory_info().rss for child in children))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
