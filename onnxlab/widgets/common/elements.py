"""Small pieces that the views are built from. Their classes are styled in style.css."""

from collections.abc import Iterable

import ipywidgets as w

from onnxlab.views import html


class Text(w.HTML):
    """Markup from `views.html`, which the snapshot can reuse."""

    def __init__(self, style: str = "onnxlab-text") -> None:
        super().__init__(_dom_classes=[style])

    @property
    def html(self) -> html.Html:
        return html.Html(self.value)


def box(style: str, *children: w.Widget) -> w.Box:
    return w.Box(children, _dom_classes=[style])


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
