"""Progress and cancellation of long work. By default a line of text; a widget listens with `watching`."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

Listener = Callable[[str, int, int], None]  # what is being done, steps done, steps in all (0 if unknown)

_QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.1


class Cancelled(BaseException):
    """A newer request replaced this one. Like an interrupt, it is no error to handle on the way."""


class OutOfTime(Cancelled):
    """The user's time limit has passed."""


@dataclass
class _Watch:
    """Who listens to this thread's progress, and the step that it last reported."""

    listener: Listener
    cancel: threading.Event = field(default_factory=threading.Event)
    step: tuple[str, int, int] = ("Starting", 0, 0)
    deadline: float = math.inf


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


@contextmanager
def until(deadline: float) -> Iterator[None]:
    """Raise `OutOfTime` in this thread's work once `time.monotonic` has passed the deadline."""
    with shown():
        watch = _watch.get()
        assert watch
        token = _watch.set(replace(watch, deadline=min(deadline, watch.deadline)))
        try:
            yield
        finally:
            _watch.reset(token)


def report(label: str, done: int = 0, total: int = 0) -> None:
    if watch := _watch.get():
        watch.step = label, done, total
    tick()


def tick() -> None:
    """Repeat the current step, and stop here if the work was cancelled."""
    if watch := _watch.get():
        if watch.cancel.is_set():
            raise Cancelled
        if time.monotonic() > watch.deadline:
            raise OutOfTime
        watch.listener(*watch.step)


class _Line:
    """One line that rewrites itself. rich's live display would leave a dead widget in a saved notebook."""

    def __init__(self) -> None:
        self._start, self._shown_at, self._text = time.monotonic(), 0.0, ""
        self._display: Any = None
        ipython = sys.modules.get("IPython")
        self._kernel = getattr(ipython and ipython.get_ipython(), "kernel", None)
        if self._kernel:  # A notebook that is executed from a script takes no input, and nobody watches it.
            self._is_watched = getattr(self._kernel, "_allow_stdin", True)
        else:
            self._is_watched = bool(sys.stderr and sys.stderr.isatty())

    def show(self, label: str, done: int, total: int) -> None:
        elapsed = time.monotonic() - self._start
        if self._is_watched and elapsed > _QUIET_SECONDS and elapsed - self._shown_at > _REDRAW_SECONDS:
            filled = 20 * done // max(total, 1)
            bar = f" [{'#' * filled:.<20}] {done}/{total}" if total else f" {done}" * bool(done)
            self._shown_at = elapsed
            self._write(f"{label}{bar} {elapsed:.0f} s")

    def clear(self) -> None:
        self._write("")

    def _write(self, text: str) -> None:
        if text == self._text:
            return
        # In a notebook it is a display, which can be emptied. Printed text would stay in the saved file.
        content = {"text/plain": text}
        if not self._kernel:
            print(f"\r{text:<{len(self._text)}}", end="" if text else "\r", file=sys.stderr, flush=True)
        elif self._display:
            self._display.update(content, raw=True)
        else:
            self._display = sys.modules["IPython.display"].display(content, raw=True, display_id=True)
        self._text = text
