"""The process in which the engines run, so that a crash, a hang or a memory blow-up costs only an error.

It is a plain subprocess that answers pickled calls. A process pool would re-import the caller's script,
leave helper processes behind, or recycle a worker that holds tensors.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, ParamSpec, TypeVar

import psutil

from onnxlab import progress
from onnxlab.graph.storage import scratch
from onnxlab.runners.runner import Crash, Killed, Timeout

_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from onnxlab.runners.process.serve import serve; serve()"
_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 0.3  # A cancelled call may still finish in this time, which keeps the worker warm.
_MEMORY_RESERVE = 512 << 20  # bytes that must stay free for everything else
_GONE = object()

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Worker:
    """A handle on the process. The process starts on the first call, and again after it died."""

    def __init__(self) -> None:
        self.timeout: float | None = None  # seconds for one call
        self.lives = 0  # changes whenever what the process held is lost
        self.keep_bytes = 0  # how much of the models' size may stay loaded from one loan to the next
        self._ceiling: tuple[int, int] | None = None  # the resident bytes allowed, and the growth that is
        self._process: subprocess.Popen[bytes] | None = None

    def call(
        self,
        function: Callable[_Arguments, _Result],
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        """Call a module-level function in the process. Whatever goes wrong there is a `RunError` here."""
        progress.tick()
        try:
            if self._process is None:
                self._start()
            self._send((function, arguments, keywords))
            succeeded, result = self._receive(self.timeout)
        except BaseException:  # After an interrupt too, the process is busy with a call that nobody awaits.
            self.stop()
            raise
        if not succeeded:
            raise result
        return result

    def limit_growth(self, most_bytes: int | None) -> None:
        """From now on, stop the process if its memory grows by more than this. None lifts the limit."""
        self._ceiling = None
        if most_bytes is not None:
            if self._process is None:
                self.call(os.getpid)
            self._ceiling = self._resident_bytes() + most_bytes, most_bytes

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def stop(self) -> None:
        if process := self._process:
            for member in self._family():
                with suppress(psutil.Error):
                    member.kill()
            self._process = None
            self.lives += 1
            process.kill()
            process.wait()
            with suppress(OSError):
                self._requests.close()
            self._log.close()

    def _family(self) -> list[psutil.Process]:
        """The process and its children. In a virtual environment on Windows, it only launches the worker."""
        with suppress(psutil.Error):
            if self._process and self.is_running:
                process = psutil.Process(self._process.pid)
                return [*process.children(recursive=True), process]
        return []

    def _start(self) -> None:
        with scratch.writing():
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, str(os.getpid()), *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # ONNX Runtime's telemetry would queue error messages, with a model's names in them, for upload.
            env={"ORT_DISABLE_TELEMETRY": "1", **os.environ},
            start_new_session=True,  # An interrupt is for the caller, who decides what becomes of the worker.
        )
        assert self._process.stdin and self._process.stdout
        self._requests = self._process.stdin
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(self._process.stdout, self._replies), daemon=True).start()
        # Starting does not count against a model's time.
        self._receive(None)

    def _send(self, request: object) -> None:
        with suppress(OSError):  # The process is gone, which `_receive` explains.
            pickle.dump(request, self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()

    def _receive(self, timeout: float | None) -> Any:
        start = time.monotonic()
        while True:
            with suppress(queue.Empty):
                if (reply := self._replies.get(timeout=_POLL_SECONDS)) is _GONE:
                    raise self._cause_of_death()
                return reply
            waited = time.monotonic() - start
            if timeout is not None and waited > timeout:
                raise Timeout(f"it took longer than {timeout:g} s")
            if waited > _PATIENCE_SECONDS:
                progress.tick()
            self._check_memory()

    def _check_memory(self) -> None:
        if self._ceiling:
            resident, growth = self._ceiling
            if self._resident_bytes() > resident:
                raise Killed(f"it needed more than {growth / 2**30:.1f} GiB of memory")
        is_short = psutil.virtual_memory().available < _MEMORY_RESERVE
        if is_short and (used := self._resident_bytes()) > _MEMORY_RESERVE:
            raise Killed(f"it was stopped at {used / 2**30:.1f} GiB, as memory was running out")

    def _resident_bytes(self) -> int:
        with suppress(psutil.Error):
            return sum(member.memory_info().rss for member in self._family())
        return 0

    def _cause_of_death(self) -> Crash:
        code = 0
        with suppress(subprocess.TimeoutExpired):
            code = self._process.wait(5) if self._process else 0
        cause = next((each.name for each in signal.Signals if each == -code), f"exit code {code}")
        if cause == "SIGKILL":
            return Killed("the runtime crashed (SIGKILL, probably for lack of memory)")
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return Crash(f"the runtime crashed ({cause})" + (f": {last[-300:]}" if last and code > 0 else ""))


def _listen(stream: IO[bytes], replies: "queue.SimpleQueue[Any]") -> None:
    # Unpickling a reply that was cut short can raise nearly anything.
    with stream, suppress(Exception):
        while True:
            replies.put(pickle.load(stream))
    replies.put(_GONE)
