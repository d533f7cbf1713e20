"""Who gets which worker: one shared worker that forgets everything, or a view's own that keeps its models."""

import atexit
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar

from onnxlab import progress
from onnxlab.errors import RunError
from onnxlab.runners.process import sessions
from onnxlab.runners.process.worker import Worker

DEFAULT_KEPT_BYTES = 1 << 30

_idle: list[Worker] = []  # one at most
_warm: ContextVar["WarmSessions | None"] = ContextVar("warm", default=None)


@contextmanager
def borrow(timeout: float | None, most_bytes: int | None = None) -> Iterator[Worker]:
    """A worker for the caller alone. While it is taken, another thread gets a new one.

    `timeout` bounds each call in seconds, and `most_bytes` the memory that the whole loan may add.
    """
    warm = _warm.get()
    with progress.shown(), (warm and warm.lend()) or _shared() as worker:
        _clear(worker)  # This also finds out whether it was killed while idle.
        worker.timeout = timeout
        try:
            worker.limit_growth(most_bytes)
            yield worker
        finally:
            worker.limit_growth(None)
            _clear(worker)


class WarmSessions:
    """Keeps models loaded between comparisons, in a worker of its own, until `close`.

    The models that were used last stay, up to `most_bytes` of their size. A session is found again by the
    model's content and its files' stamps, so a file that changed is never served from here.
    """

    def __init__(self, most_bytes: int = DEFAULT_KEPT_BYTES) -> None:
        self._most_bytes = most_bytes
        self._workers: list[Worker] = []  # one at most, taken over from the shared pool on first use
        self._busy = threading.Lock()
        self._closed = False
        weakref.finalize(self, _stop, self._workers)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Within this block, this thread's runs use the kept sessions."""
        token = _warm.set(self)
        try:
            yield
        finally:
            _warm.reset(token)

    def close(self) -> None:
        """Drop the sessions: now, or when the run that is using them ends."""
        self._closed = True
        if self._busy.acquire(blocking=False):
            self._release()

    def lend(self) -> AbstractContextManager[Worker] | None:
        """The loan of this worker, unless it is closed or busy with another run."""
        if self._closed or not self._busy.acquire(blocking=False):
            return None
        return self._loan()

    @contextmanager
    def _loan(self) -> Iterator[Worker]:
        try:
            if not self._workers:
                self._workers.append(_take())
                self._workers[0].keep_bytes = self._most_bytes
            yield self._workers[0]
        finally:
            self._release()

    def _release(self) -> None:
        try:
            if self._closed and self._workers:
                worker = self._workers.pop()
                worker.keep_bytes = 0
                _clear(worker)
                _give_back(worker)
        finally:
            self._busy.release()


@contextmanager
def _shared() -> Iterator[Worker]:
    worker = _take()
    try:
        yield worker
    finally:
        _give_back(worker)


def _take() -> Worker:
    try:
        return _idle.pop()
    except IndexError:
        return Worker()


def _give_back(worker: Worker) -> None:
    _idle.append(worker)
    _stop(_idle, keep=1)


def _clear(worker: Worker) -> None:
    """Have the process drop its sessions and tensors, and with them its maps of the user's files."""
    if not worker.is_running:
        worker.stop()
        return
    worker.timeout = None
    # Nobody listens to this step, so that it also happens after the work was cancelled.
    with suppress(RunError), progress.watching(lambda *_: None):
        worker.call(sessions.clear, worker.keep_bytes)


def _stop(workers: list[Worker], keep: int = 0) -> None:
    with suppress(IndexError):
        while len(workers) > keep:
            workers.pop().stop()


atexit.register(_stop, _idle)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # A child must not talk over its parent's pipes.
