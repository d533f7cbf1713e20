"""Progress and cancellation of long work. By default a line of text; a widget listens with `watching`."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

Listener = Callable[[str, int, int], None]  # what is being done, steps done, steps in all (0 if unknown)

_QUIET_SECONDS = 2.0


class Cancelled(BaseException):
    """A newer request replaced this one. Like an interrupt, it is no error to handle on the way."""


@dataclass
class _Watch:
    listener: Listener
    cancel: threading.Event = field(default_factory=threading.Event)
    step: tuple[str, int, int] = ("Starting", 0, 0)


_watch: ContextVar[_Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watching(listener: Listener, cancel: threading.Event | None = None) -> Iterator[None]:
    """Send this thread's progress to `listener`, and raise `Cancelled` in it once `cancel` is set."""
    token = _watch.set(_Watch(listener, cancel or threading.Event()))
    try:
        yield
    finally:
        _watch.reset(token)


@contextmanager
def shown() -> Iterator[None]:
    """Show progress as text, unless someone is watching already."""
    if _watch.get():
        yield
        return
    line = _Line()
    try:
        with watching(line.show):
            yield
    finally:
        line.clear()


def report(label: str, done: int = 0, total: int = 0) -> None:
    if watch := _watch.get():
        watch.step = label, done, total
    tick()


def tick() -> None:
    """Repeat the current step, and stop here if the work was cancelled."""
    if watch := _watch.get():
        if watch.cancel.is_set():
            raise Cancelled
        watch.listener(*watch.step)


class _Line:
    """One line that rewrites itself. rich's live display would leave a dead widget in a saved notebook."""

    def __init__(self) -> None:
        notebook = type(sys.stdout).__module__.startswith("ipykernel")
        self.stream = sys.stdout if notebook else sys.stderr
        self.visible = notebook or bool(self.stream and self.stream.isatty())
        self.start, self.text = time.monotonic(), ""

    def show(self, label: str, done: int, total: int) -> None:
        elapsed = time.monotonic() - self.start
        if self.visible and elapsed > _QUIET_SECONDS:
            filled = 20 * done // max(total, 1)
            bar = f" [{'#' * filled:.<20}] {done}/{total}" if total else ""
            self._write(f"{label}{bar} {elapsed:.0f} s")

    def clear(self) -> None:
        self._write("")

    def _write(self, text: str) -> None:
        if text != self.text:
            print(f"\r{text:<{len(self.text)}}", end="" if text else "\r", file=self.stream, flush=True)
            self.text = text
