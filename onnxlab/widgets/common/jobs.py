"""Keep a view up to date without blocking the kernel."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from onnxlab import progress

DEBOUNCE = 0.15  # seconds without a new request before work starts


class Jobs:
    """Calls `work` after each burst of requests. Its thread lives only while there is work."""

    def __init__(self, work: Callable[[], None], listener: progress.Listener, synchronous: bool) -> None:
        self._work, self._listener, self.synchronous = work, listener, synchronous
        self._lock, self._cancel, self._idle = threading.Lock(), threading.Event(), threading.Event()
        self._idle.set()
        self._due: float | None = None
        self._thread: threading.Thread | None = None
        self._closed = False

    def request(self, cancel: bool = False) -> None:
        """Ask for one more call of `work`; with `cancel`, in place of the one that is under way."""
        with self._lock:
            if self._closed:
                return
            if cancel:
                self._cancel.set()
            self._due = time.monotonic() + (0 if self.synchronous else DEBOUNCE)
            if not self._idle.is_set():
                return
            self._idle.clear()
            if not self.synchronous:
                self._thread = threading.Thread(target=self._serve, name="onnxlab", daemon=True)
                self._thread.start()
                return
        self._serve()

    @property
    def pending(self) -> bool:
        """Whether another call of `work` will follow."""
        return self._due is not None

    @property
    def busy(self) -> bool:
        """Whether `work` is under way, or will be."""
        return not self._idle.is_set()

    def wait(self) -> None:
        """Return once the view is up to date.

        This must not join the thread. An interrupted join marks it as ended while it still runs, and
        ipykernel then closes the socket on which it sends its updates.
        """
        if not self.synchronous and self._thread is not threading.current_thread():
            while not self._idle.wait(0.1):  # in steps, since Windows cannot interrupt a longer wait
                pass

    def close(self) -> None:
        with self._lock:
            self._closed, self._due = True, None
            self._cancel.set()
        self.wait()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()  # It has nothing left to do.

    def _serve(self) -> None:
        try:
            self._drain()
        except BaseException:  # an interrupt too: the next request must find the place free
            self._idle.set()
            raise

    def _drain(self) -> None:
        while True:
            with self._lock:
                if self._due is None:
                    self._idle.set()
                    return
                if (delay := self._due - time.monotonic()) <= 0:
                    self._due, self._cancel = None, threading.Event()
            if delay > 0:
                time.sleep(delay)
                continue
            with suppress(progress.Cancelled), progress.watching(self._listener, self._cancel):
                self._work()
