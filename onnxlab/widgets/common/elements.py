"""Small pieces that the views are built from. Their classes are styled in style.css."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as w

from onnxlab.errors import OnnxLabError
from onnxlab.views import html, naming
from onnxlab.wording import shorten

_CONTROLS = {
    "sizes with dims={...}": "sizes in their boxes",
    "with dims or inputs": "with the size boxes or inputs",
    "or set dims": "or set sizes in their boxes",
    "Set dims,": "Set sizes in their boxes,",
    "Set smaller dims,": "Set smaller sizes in their boxes,",
    "pass upgrade=True, or call Graph.upgrade_opset first": "press Upgrade first",
    "leave holdout out": "set “hold out” to auto",
}


class Scripted(anywidget.AnyWidget):
    """A widget whose `_esm` and `_css` are paths. With ANYWIDGET_HMR=1 it follows edits to those files."""

    def __init_subclass__(cls, **options: Any) -> None:
        # To tell them of edits, anywidget would keep every widget of this class alive for ever.
        for name, file in list(vars(cls).items()):
            if isinstance(file, Path) and os.getenv("ANYWIDGET_HMR") != "1":
                setattr(cls, name, file.read_text("utf-8"))
        super().__init_subclass__(**options)


class Text(w.HTML):
    """Markup from `views.html`, which the snapshot can reuse."""

    def __init__(self, *styles: str) -> None:
        super().__init__(_dom_classes=["onnxlab-text", *styles])

    @property
    def html(self) -> html.Html:
        return html.Html(self.value)


class Hint(Text):
    """A line about what can be done in the live view. A snapshot leaves it out."""

    def __init__(self, text: str = "", *styles: str) -> None:
        super().__init__(*styles)
        self.say(text)

    def say(self, text: str) -> None:
        self.value = html.muted(text) if text else ""

    @property
    def html(self) -> html.Html:
        return html.Html()


class Message(Text):
    """A result's own words. Live, its advice names controls; in a snapshot, the arguments of the call."""

    _original = "", ""  # what is shown, and what that stands for

    def say(self, markup: str) -> None:
        shown = str(markup)
        for arguments, controls in _CONTROLS.items():
            shown = shown.replace(arguments, controls)
        self._original, self.value = (shown, markup), shown

    @property
    def html(self) -> html.Html:
        shown, original = self._original
        return html.Html(original if shown == self.value else self.value)


def problem(error: BaseException | None, word: str | None = None, tone: str = "bad") -> html.Html:
    """An error's banner. It ends up in a shared notebook, so it names no absolute path."""
    word = word or ("Error" if isinstance(error, OnnxLabError) else type(error).__name__)
    return html.verdict(word, naming.without_folders(shorten(str(error), 2_000)), tone)


def hint(text: str) -> dict[str, str]:
    """The keyword that gives a control its tooltip, which ipywidgets 8 renamed."""
    return {"description_tooltip" if w.__version__.startswith("7.") else "tooltip": text}


def box(styles: str, *children: w.Widget) -> w.Box:
    return w.Box(children, _dom_classes=styles.split())


def show(widget: w.DOMWidget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def mark(widget: w.DOMWidget, style: str, on: bool) -> None:
    (widget.add_class if on else widget.remove_class)(style)


def close_all(widgets: Iterable[w.Widget]) -> None:
    """ipywidgets keeps every open widget alive, and closes none along with its container."""
    for widget in widgets:
        parts = [
            *getattr(widget, "children", ()),
            getattr(widget, "layout", None),
            getattr(widget, "style", None),
        ]
        widget.close()
        close_all(part for part in parts if isinstance(part, w.Widget))
