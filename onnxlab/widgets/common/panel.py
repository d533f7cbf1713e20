"""What every view shares: its frame, its background work, and the snapshot that outlives the kernel."""

import itertools
import os
import sys
import uuid
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import ipywidgets as w
import traitlets
from IPython.core.getipython import get_ipython
from IPython.display import display

from onnxlab.views import html
from onnxlab.views.report import Section, as_html
from onnxlab.widgets.common import STATIC, snapshot
from onnxlab.widgets.common.elements import Scripted, Text, box, close_all, mark, show
from onnxlab.widgets.common.host import Host, reporting
from onnxlab.widgets.common.jobs import Jobs
from onnxlab.widgets.common.status import Status
from onnxlab.wording import shorten

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_UNFINISHED = "The work on the last change was not done. The closing code says what these results are about."
_numbers = itertools.count(1)

views: "WeakValueDictionary[int, Panel]" = WeakValueDictionary()  # by the number that a view's warning gives


class _Beacon(Scripted):
    """Brings the style sheet, and decides in the browser whether the live view or its snapshot is shown."""

    _esm = STATIC / "beacon.js"
    _css = STATIC / "style.css"
    key = traitlets.Unicode().tag(sync=True)
    number = traitlets.Int().tag(sync=True)
    revision = traitlets.Int().tag(sync=True)

    def __init__(self, number: int) -> None:
        super().__init__(key=f"onnxlab-{uuid.uuid4().hex}", number=number)
        self.on_msg(lambda _, message, __: self.send(message))  # The browser asks whether we have caught up.


class Panel(w.VBox):
    """A live view. Controls only request work; `_refresh` then catches up with all of them."""

    _jobs: Jobs | None = None

    def __init__(self, synchronous: bool | None) -> None:
        super().__init__(_dom_classes=["onnxlab"])
        synchronous = self._synchronous = _lacks_threads() if synchronous is None else synchronous
        self._host = Host(self._request, synchronous)
        self._status = Status(self._host.button("Cancel", self._cancel, "Stop this work"), synchronous)
        self._jobs = Jobs(self._work, self._status.report, synchronous)
        self._beacon = _Beacon(next(_numbers))
        views[self._beacon.number] = self
        self._title, self._failure = Text(), Text()
        resume = self._host.button("Resume", lambda: self._restart(False), "Do the work after all")
        self._pause = box("onnxlab-status", w.Label("Cancelled."), resume)
        show(self._pause, False)
        self._body = box("onnxlab-body")
        self._changes = 0  # counts those that outdate the results
        self._refreshing = 0  # that count when the present refresh began
        self._is_stale = self._paused = False
        self._saved: str | None = None  # the snapshot's content, once the view is displayed
        self._shown_in: Any = None
        self._on_settled: Callable[[], None] = lambda: None

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """The view as it is now, as one self-contained page, which is also written to `path` if given.

        Raises `OptionError` if the file cannot be written, or would replace something that is no report.
        """
        self._wait()
        return html.page(self._heading(), self.snapshot(), path)

    def snapshot(self) -> html.Html:
        """The static HTML that a saved notebook holds for this view."""
        with self._host.painting:
            parts, source = self._parts()
            if self._is_stale:
                parts = [html.verdict("Unfinished", _UNFINISHED, "warn"), *parts]
        return snapshot.fitted(
            [self._title.html, self._host.trouble.html, self._failure.html, *parts], as_html([source])
        )

    def on_settled(self, callback: Callable[[], None]) -> None:
        """Call back whenever the view has caught up with its controls."""
        self._on_settled = callback

    def show(self) -> None:
        """Display the view here, and not again as the value of the cell that is running."""
        self._ipython_display_()
        self._shown_in = running_cell()

    def close(self) -> None:
        """Stop background work, and free the results. The snapshot takes the view's place."""
        if self._jobs:
            self.retire()
            self._release()

    def retire(self) -> None:
        """Close the widgets, which would keep the view alive. Whoever still holds it has its results."""
        if self._jobs and self.comm is not None:
            for jobs in (*self._host.side_jobs, self._jobs):
                jobs.close()
            super().close()
            # ipywidgets 7 blanks this method on closing, but a closed view still shows its snapshot.
            self.__dict__.pop("_ipython_display_", None)
            close_all([*self.children, self.layout])

    def _release(self) -> None:
        raise NotImplementedError

    def _refresh(self) -> None:
        raise NotImplementedError

    def _withdraw(self) -> None:
        """Take down what the work that was cancelled would have replaced, if fading it is not enough."""

    def _parts(self) -> tuple[list[html.Html], Section]:
        """The snapshot: what it shows, most important first, and how to reproduce that."""
        raise NotImplementedError

    def _heading(self) -> str:
        raise NotImplementedError

    def _as_text(self) -> str:
        raise NotImplementedError

    def _start(self, *body: w.Widget, below: w.Widget | None = None) -> None:
        """The first result is computed here and now, or a notebook run without a browser would save none."""
        self._body.children = body
        head = box("onnxlab-head", self._title, self._status, self._pause)
        top = box("onnxlab-stack onnxlab-top", head, self._host.trouble, self._failure)
        self.children = [top, self._beacon, self._body, *filter(None, [below])]
        try:
            self._refresh()
        except BaseException:
            self.close()
            raise

    def _request(self) -> None:
        if self._jobs:
            self._jobs.request()

    def _restart(self, cancel: bool) -> None:
        """An old verdict must not pass for that of the new settings, so the results fade meanwhile."""
        with self._host.painting:
            self._changes += 1
            self._is_stale, self._paused = True, False
            mark(self._body, "onnxlab-stale", True)
        show(self._pause, False)
        if self._jobs:
            self._jobs.request(cancel)

    def _cancel(self) -> None:
        if self._jobs and self._jobs.busy:
            self._paused = True
            self._jobs.request(cancel=True)

    def _wait(self) -> None:
        if self._jobs:
            for jobs in (*self._host.side_jobs, self._jobs):
                jobs.wait()

    def _work(self) -> None:
        self._failure.value, self._refreshing = "", self._changes
        try:
            with reporting(self._failure):
                if not self._paused:
                    self._refresh()
                    self._caught_up()
        finally:
            if self._paused:
                self._withdraw()
            show(self._pause, self._paused)
            if self._paused or not (self._jobs and self._jobs.pending):  # Cancel must not blink away.
                show(self._status, False)
        if self._jobs and not self._jobs.pending:  # Drawing the snapshot must not hold up a newer request.
            self._publish()

    def _caught_up(self) -> None:
        """No result on show is an old one. `_refresh` may say so before its end."""
        with self._host.painting:
            self._is_stale = self._refreshing != self._changes
            mark(self._body, "onnxlab-stale", self._is_stale)

    def _publish(self) -> None:
        self._on_settled()
        if self._saved is not None and (content := self.snapshot()) != self._saved:
            self._saved = content
            self._beacon.revision += 1
            self._send_snapshot(update=True)

    def _send_snapshot(self, update: bool) -> None:
        markup = snapshot.wrapped(self._saved or "", self._beacon.key, self._beacon.revision)
        bundle = {"text/html": markup, "text/plain": shorten(repr(self), 10_000)}
        display(bundle, raw=True, display_id=self._beacon.key, update=update)

    def _ipython_display_(self) -> None:
        """Two outputs, since a widget's own fallback is lost on reopening and cannot be updated in peace."""
        if self._shown_in is not None and self._shown_in is running_cell():
            return
        self._wait()
        self._saved = self.snapshot()
        data: dict[str, Any] = {"text/html": "", "text/plain": ""}
        metadata: dict[str, Any] = {}
        if self.comm is not None:
            # Colab loads an anywidget only if the output has the metadata that anywidget gives its own.
            own, metadata = self._beacon._repr_mimebundle_() or ({}, {})
            data[_WIDGET_VIEW] = own[_WIDGET_VIEW] | {"model_id": self.model_id}
        display(data, metadata=metadata, raw=True)
        self._send_snapshot(update=False)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}, closed>" if self.comm is None else self._as_text()


def running_cell() -> Any:
    """IPython's record of the present run of a cell."""
    shell = get_ipython()
    return shell and shell.displayhook.exec_result


def _lacks_threads() -> bool:
    """Whether updates from a background thread would reach nobody."""
    kernel = getattr(get_ipython(), "kernel", None)
    broken = getattr(sys.modules.get("ipykernel"), "__version__", "") == "7.0.0"
    return kernel is None or broken or "google.colab" in sys.modules
