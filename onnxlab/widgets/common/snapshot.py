"""The static form of a view: what a reader without the kernel sees."""

from collections.abc import Iterable

import ipywidgets as w

from onnxlab.views import html
from onnxlab.widgets.common.variables import sparing

_MOST_BYTES = 440_000  # the notebook's JSON adds a tenth at most
_STYLE = (
    # Where the live widget cannot be shown, the output above the snapshot says "model not found".
    ".jp-OutputArea-child:has(+ .jp-OutputArea-child .onnxlab-snapshot)"
    ":not(:has(.onnxlab, .onnxlab-snapshot)){display:none}"
    # Notebook 7 puts a tall output into a small scrolling box.
    ".jp-CodeCell.jp-mod-outputsScrolled .jp-Cell-outputArea:has(.onnxlab-snapshot){max-height:none}"
)


def of(widget: w.DOMWidget) -> html.Html:
    """What the widget shows now. Texts, tables and drawings have an `html`; controls are left out."""
    if widget.layout.display == "none":
        return html.Html()
    if isinstance(widget, w.Box):
        return html.join(*map(of, widget.children))
    return getattr(widget, "html", html.Html())


def wrapped(content: str, key: str, revision: int) -> str:
    return (
        f'<div class="onnxlab-snapshot {key} tex2jax_ignore mathjax_ignore" data-revision="{revision}"'
        f' style="font-size:13px"><style>{_STYLE}</style>{content}</div>'
    )


def fitted(parts: Iterable[html.Html], source: html.Html) -> html.Html:
    """As many of the parts as a notebook can bear, then the source."""
    room, kept, left_out = _MOST_BYTES - len(source.encode()), [], False
    for part in parts:
        if (size := len(part.encode())) <= room:
            room -= size
            kept.append(part)
        else:
            left_out = True
    note = html.bullets(["Parts were left out to keep the notebook small."] if left_out else [])
    return html.join(*kept, note, source)


def displaying(code: list[str], shown: list[str]) -> list[str]:
    """The lines, then one that displays those expressions."""
    lines = sparing("\n".join([*code, f"display({', '.join(shown)})"]))
    return ["from IPython.display import display", "", lines]
