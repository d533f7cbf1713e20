"""The process in which ONNX Runtime runs, so that a crash, a hang or a memory blow-up costs only an error.

It is a plain subprocess that answers pickled calls. A process pool would re-import the caller's script,
leave helper processes behind, or recycle a worker that holds tensors.
"""

import atexit
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import psutil

from onnxlab import progress
from onnxlab.errors import RunError

_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from onnxlab.runners.process.serve import serve; serve()"
_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 0.3  # a cancelled call may still finish in this time, which keeps the worker warm
_MEMORY_RESERVE = 512 << 20  # bytes that must stay free for everything else
_GONE = object()


class Timeout(RunError):
    """A model took longer than it was allowed."""


class Worker:
    """A handle on the process. The process starts on the first call, and again after it died."""

    def __init__(self) -> None:
        self.timeout: float | None = None  # seconds for one call
        self.lives = 0  # changes whenever what the process held is lost
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method of the process's `Engine`. Whatever goes wrong there is a `RunError` here."""
        progress.tick()
        try:
            if self._process is None:
                self._start()
            self._send((method, arguments))
            succeeded, result = self._receive(self.timeout)
        except BaseException:  # an interrupt too: the process is busy with a call that nobody waits for
            self.stop()
            raise
        if not succeeded:
            raise RunError(result)
        return result

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            self.lives += 1
            process.kill()
            process.wait()
            with suppress(OSError):
                self._requests.close()
            self._log.close()

    def reset(self) -> None:
        """Have the process drop its sessions and tensors, and with them its maps of the user's files."""
        if self._process and self._process.poll() is not None:
            self.stop()
        if self._process:
            self.timeout = None
            with suppress(RunError), progress.watching(lambda *_: None):
                self.call("reset")

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # an interrupt is for the caller, who decides what becomes of the worker
        )
        assert self._process.stdin and self._process.stdout
        self._requests = self._process.stdin
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(self._process.stdout, self._replies), daemon=True).start()
        self._receive(None)  # start-up does not count against a model's time

    def _send(self, request: object) -> None:
        with suppress(OSError):  # the process is gone, which `_receive` explains
            pickle.dump(request, self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()

    def _receive(self, timeout: float | None) -> Any:
        start = time.monotonic()
        while True:
            with suppress(queue.Empty):
                if (reply := self._replies.get(timeout=_POLL_SECONDS)) is _GONE:
                    raise RunError(self._cause_of_death())
                return reply
            waited = time.monotonic() - start
            if timeout is not None and waited > timeout:
                raise Timeout(f"it took longer than {timeout:g} s")
            if waited > _PATIENCE_SECONDS:
                progress.tick()
            self._check_memory()

    def _check_memory(self) -> None:
        if self._process and psutil.virtual_memory().available < _MEMORY_RESERVE:
            with suppress(psutil.Error):
                if (used := psutil.Process(self._process.pid).memory_info().rss) > _MEMORY_RESERVE:
                    raise RunError(f"it was stopped at {used / 2**30:.1f} GiB, as memory was running out")

    def _cause_of_death(self) -> str:
        code = 0
        with suppress(subprocess.TimeoutExpired):
            code = self._process.wait(5) if self._process else 0
        cause = next((each.name for each in signal.Signals if each == -code), f"exit code {code}")
        if cause == "SIGKILL":
            cause += ", probably for lack of memory"
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"ONNX Runtime crashed ({cause})" + (f": {last[-300:]}" if last and code > 0 else "")


def _listen(stream: IO[bytes], replies: "queue.SimpleQueue[Any]") -> None:
    # Unpickling a reply that was cut short can raise nearly anything.
    with stream, suppress(Exception):
        while True:
            replies.put(pickle.load(stream))
    replies.put(_GONE)


_idle: list[Worker] = []  # one at most


@contextmanager
def borrow(timeout: float | None) -> Iterator[Worker]:
    """The warm worker, for the caller alone. While it is taken, another thread gets a new one."""
    try:
        worker = _idle.pop()
    except IndexError:
        worker = Worker()
    try:
        with progress.shown():
            worker.reset()  # finds out whether it was killed while idle
            worker.timeout = timeout
            yield worker
    finally:
        worker.reset()
        _idle.append(worker)
        _stop_idle(keep=1)


@atexit.register
def _stop_idle(keep: int = 0) -> None:
    with suppress(IndexError):
        while len(_idle) > keep:
            _idle.pop().stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # a child must not talk over its parent's pipes
