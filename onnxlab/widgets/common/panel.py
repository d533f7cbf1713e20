"""What every view shares: its frame, its background work, and the snapshot that outlives the kernel."""

import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as w
import traitlets
from IPython.core.getipython import get_ipython
from IPython.display import display

from onnxlab.errors import OnnxLabError
from onnxlab.views import html
from onnxlab.widgets.common import snapshot
from onnxlab.widgets.common.elements import Text, box, close_all, show
from onnxlab.widgets.common.jobs import Jobs
from onnxlab.wording import shorten

_HERE = Path(__file__).parent


class _Beacon(anywidget.AnyWidget):
    """Brings the style sheet, hides the snapshot while the view is live, and warns when that is stale."""

    _esm = (_HERE / "beacon.js").read_text("utf-8")
    _css = (_HERE / "style.css").read_text("utf-8")
    key = traitlets.Unicode().tag(sync=True)
    revision = traitlets.Int().tag(sync=True)


class Panel(w.VBox):
    """A live view. Controls only request work; `_refresh` then catches up with all of them."""

    _jobs: Jobs | None = None

    def __init__(self, synchronous: bool | None) -> None:
        super().__init__(_dom_classes=["onnxlab"])
        self._jobs = Jobs(
            self._work, self._progress, _lacks_threads() if synchronous is None else synchronous
        )
        self._beacon = _Beacon(key=f"onnxlab-{uuid.uuid4().hex}")
        self._title, self._step = Text(), Text()
        self._trouble, self._failure = Text(), Text()  # of the last click, and of the last refresh
        self._bar = w.FloatProgress(max=1)
        self._status = box("onnxlab-status", self._step, self._bar)
        show(self._status, False)
        self._saved: str | None = None  # the snapshot's content, once the view is displayed
        self._shown_in: Any = None
        self._on_settled: Callable[[], None] = lambda: None  # for a view that holds this one

    def close(self) -> None:
        """Stop background work, and free the results. The snapshot takes the view's place."""
        if self._jobs:
            self._retire()
            self._release()

    def _retire(self) -> None:
        """Close the widgets, which would keep the view alive. Whoever still holds it has its results."""
        if self._jobs and self.comm is not None:
            self._jobs.close()
            super().close()
            close_all([*self.children, self.layout])

    def _release(self) -> None:
        raise NotImplementedError

    def _refresh(self) -> None:
        raise NotImplementedError

    def _parts(self) -> tuple[list[html.Html], html.Html]:
        """The snapshot: what it shows, most important first, and how to reproduce that."""
        raise NotImplementedError

    def _frame(self, *body: w.Widget) -> None:
        head = box("onnxlab-head", self._title, self._status)
        self.children = [head, self._beacon, self._trouble, self._failure, *body]

    def _start(self) -> None:
        """The first result is computed here and now, or a notebook run without a browser would save none."""
        try:
            self._refresh()
        except BaseException:
            self.close()
            raise

    def _request(self, cancel: bool = False) -> None:
        if self._jobs:
            self._jobs.request(cancel)

    def _wait(self) -> None:
        if self._jobs:
            self._jobs.wait()

    def _action(self, act: Callable[..., object]) -> Callable[..., None]:
        """A handler for a click. What it changes, or its error, reaches the snapshot as well."""

        def handle(*arguments: object) -> None:
            with _reporting(self._trouble):
                act(*arguments)
            self._request()

        return handle

    def _button(self, description: str, act: Callable[[], object], tooltip: str = "") -> w.Button:
        button = w.Button(description=description, tooltip=tooltip or description)
        button.on_click(self._action(lambda _: act()))
        return button

    def _work(self) -> None:
        try:
            with _reporting(self._failure):
                self._refresh()
        finally:
            show(self._status, False)
        if self._jobs and not self._jobs.pending:  # drawing the snapshot must not hold up a newer request
            self._publish()

    def _progress(self, label: str, done: int, total: int) -> None:
        self._step.value, self._bar.value = html.join(label), (done + 0.5) / total if total else 0.1
        show(self._status, True)

    def _content(self) -> html.Html:
        parts, source = self._parts()
        return snapshot.fitted([self._title.html, self._trouble.html, self._failure.html, *parts], source)

    def _publish(self) -> None:
        self._on_settled()
        if self._saved is not None and (content := self._content()) != self._saved:
            self._saved = content
            self._beacon.revision += 1
            self._send_snapshot(update=True)

    def _send_snapshot(self, update: bool) -> None:
        markup = snapshot.wrapped(self._saved or "", self._beacon.key, self._beacon.revision)
        bundle = {"text/html": markup, "text/plain": shorten(repr(self), 10_000)}
        display(bundle, raw=True, display_id=self._beacon.key, update=update)

    def _ipython_display_(self) -> None:
        """Two outputs, since a widget's own fallback is lost on reopening and cannot be updated in peace."""
        if self._shown_in is not None and self._shown_in is _running_cell():
            return
        self._wait()
        self._saved = self._content()
        live = {} if self.comm is None else self._repr_mimebundle_()
        display({**live, "text/html": "", "text/plain": ""}, raw=True)
        self._send_snapshot(update=False)

    def _show_now(self) -> None:
        """Display the view, and not again as the value of the cell that is running."""
        self._ipython_display_()
        self._shown_in = _running_cell()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}, closed>" if self.comm is None else self._as_text()

    def _as_text(self) -> str:
        raise NotImplementedError


@contextmanager
def _reporting(place: Text) -> Iterator[None]:
    """An error in a handler or a thread would show nowhere."""
    place.value = ""
    try:
        yield
    except Exception as error:
        word = "Error" if isinstance(error, OnnxLabError) else type(error).__name__
        place.value = html.verdict(word, str(error), "bad")


def _running_cell() -> Any:
    shell = get_ipython()
    return shell and shell.displayhook.exec_result


def _lacks_threads() -> bool:
    """Whether updates from a background thread would reach nobody."""
    kernel = getattr(get_ipython(), "kernel", None)
    broken = getattr(sys.modules.get("ipykernel"), "__version__", "") == "7.0.0"
    return kernel is None or broken or "google.colab" in sys.modules
