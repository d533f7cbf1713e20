"""Static HTML for notebooks and reports.

Styles are inline, because an untrusted notebook loses `<style>`. Text inherits its colour and fills are
translucent, so the same markup suits light and dark themes.
"""

import base64
import os
from collections.abc import Iterable
from html import escape
from typing import Any, Self

import pandas as pd
from markupsafe import Markup

from onnxlab.files import write_report
from onnxlab.views.cells import Column, columns, more_rows
from onnxlab.views.palette import TONES, look
from onnxlab.wording import plain, shorten

# MathJax 2, 3 and 4 leave elements of these classes alone.
_NO_MATH = "tex2jax_ignore mathjax_ignore"
_RULE = "1px solid rgba(128,128,128,0.25)"
_MONOSPACE = "font-family:ui-monospace,Menlo,Consolas,monospace"


class Html(Markup):
    """Markup that is safe to show. Its `format` and `join`, and every function here, escape all else."""

    __slots__ = ()

    @classmethod
    def escape(cls, text: Any, /) -> Self:
        """Beyond markupsafe's escaping, control characters are spelled out and MathJax is kept away."""
        return cls(text if isinstance(text, Markup) else _escape(text))

    def _repr_html_(self) -> str:
        return str(self)


def join(*parts: object) -> Html:
    """The parts one after another."""
    return Html(_joined(parts))


def verdict(word: str, text: str, tone: str) -> Html:
    """A one-line banner. `tone` is good, bad, warn or neutral."""
    colour, mark = TONES[tone]
    style = f"margin:4px 0;padding:6px 10px;border-left:4px solid {colour};background-color:{_tint(colour)}"
    lead = _tag("b", "margin-right:6px", _tag("span", f"color:{colour}", mark), " ", word)
    return _block("div", f"{style};border-radius:3px;line-height:1.45", lead, " ", text)


def table(df: pd.DataFrame, limit: int = 20) -> Html:
    """The first `limit` rows, compactly, and how many more there are."""
    cells = [_cells(column) for column in columns(df, limit)]
    rows = [_tag("tr", f"background:none;border-bottom:{_RULE}", *row) for row in zip(*cells, strict=True)]
    style = "border-collapse:collapse;table-layout:auto;width:auto;margin:0;font-size:12px;color:inherit"
    footer = more_rows(df, limit)
    return _block(
        "div",
        "overflow-x:auto;margin:4px 0",
        _tag("table", style, *rows) if len(df) else "",
        _tag("div", "padding:3px 6px;font-size:12px;opacity:0.7", footer) if footer else "",
    )


def section(title: str, body: str, open: bool = True) -> Html:
    """A titled part that the reader can fold."""
    summary = _tag("summary", "cursor:pointer;font-weight:600;padding:2px 0", title)
    return _block("details", "margin:8px 0", summary, body, attributes=" open" if open else "")


def muted(text: str) -> Html:
    """A line in small print."""
    return _block("div", "margin:4px 0;font-size:12px;opacity:0.7", text)


def beside(*parts: str) -> Html:
    """Side by side, as far as there is room."""
    style = "display:inline-block;vertical-align:top;max-width:100%;margin-right:24px"
    return _tag("div", "", *(_tag("div", style, part) for part in parts if part))


def heading(items: Iterable[tuple[str, str, str]]) -> Html:
    """On one line, for each item: a badge, a name and a remark."""
    badge_style = "padding:1px 7px;margin-right:7px;border-radius:4px;background-color:rgba(128,128,128,0.2)"
    parts = (
        join(
            _tag("b", badge_style, badge),
            _tag("b", "", shorten(plain(name), 80)),
            " ",
            _tag("span", "opacity:0.65;margin:0 18px 0 4px", remark),
            " ",
        )
        for badge, name, remark in items
    )
    return _block("div", "margin:4px 0", *parts)


def bullets(lines: Iterable[str]) -> Html:
    """A list, or nothing when there are no lines."""
    items = [_tag("li", "margin:2px 0", line) for line in lines]
    return _block("ul", "margin:4px 0;padding-left:22px", *items) if items else Html()


def code(text: str) -> Html:
    """A block of fixed-width text that keeps its lines."""
    style = "margin:4px 0;padding:6px 10px;border-radius:3px;background-color:rgba(128,128,128,0.12)"
    return _block("pre", f"{style};{_MONOSPACE};font-size:12px;white-space:pre-wrap;color:inherit", text)


def image(png_bytes: bytes, alt: str) -> Html:
    """An embedded PNG, shown at its own physical size, so that a sharper one is not larger."""
    source = f"data:image/png;base64,{base64.b64encode(png_bytes).decode()}"
    style = f"{_physical_width(png_bytes)}max-width:100%;height:auto;margin:4px 0;border-radius:4px"
    return Html(f'<div><img src="{source}" alt="{escape(plain(alt))}" style="{style}"></div>')


def page(title: str, body: str, path: str | os.PathLike[str] | None = None) -> str:
    """One self-contained page, also written to `path` if that is given. It never replaces a model."""
    text = f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>{escape(plain(title))}</title>
</head>
<body style="max-width:1100px;margin:24px auto;padding:0 16px;font:14px/1.45 system-ui,sans-serif">
{_block("h1", "font-size:20px", title)}
{join(body)}
</body>
</html>
"""
    if path is not None:
        write_report(path, text)
    return text


def _joined(parts: Iterable[object]) -> str:
    return "".join(part if isinstance(part, Markup) else _escape(part) for part in parts)


def _escape(text: object) -> str:
    lines = text.expandtabs(4).replace("\r\n", "\n").split("\n") if isinstance(text, str) else [text]
    escaped = escape("\n".join(map(plain, lines)))
    # Text that MathJax could take for a formula carries its own guard, wherever it ends up.
    return f'<span class="{_NO_MATH}">{escaped}</span>' if "$" in escaped or "\\" in escaped else escaped


def _tag(name: str, style: str, *parts: object, attributes: str = "") -> Html:
    return Html(f'<{name} style="{style}"{attributes}>{_joined(parts)}</{name}>')


def _block(name: str, style: str, *parts: object, attributes: str = "") -> Html:
    return _tag(name, f"{style};overflow-wrap:anywhere", *parts, attributes=attributes)


def _physical_width(png_bytes: bytes) -> str:
    """CSS for the width that a PNG's header and resolution chunk give, if it has one."""
    chunk = png_bytes.find(b"pHYs", 0, 1024)
    pixels, per_metre = int.from_bytes(png_bytes[16:20]), int.from_bytes(png_bytes[chunk + 4 : chunk + 8])
    return f"width:{pixels / per_metre / 0.0254 * 96:.0f}px;" if chunk > 0 and per_metre else ""


def _tint(colour: str) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},0.12)"


def _cells(column: Column) -> list[Html]:
    """A column's heading, then its cells. Only long text wraps, so figures stay whole in a narrow window."""
    long = any(len(cell) > 24 for cell in column.cells)
    style = f"padding:3px 6px;text-align:{'right' if column.numeric else 'left'};vertical-align:top"
    style += ";min-width:9em" if long else ";white-space:nowrap"
    contents = map(_status, column.cells) if column.name in ("status", "verdict") else column.cells
    return [_tag("th", style, column.name), *(_tag("td", style, content) for content in contents)]


def _status(word: str) -> Html:
    colour, mark = look(word)
    return join(_tag("b", f"color:{colour}", mark), " ", word) if word else Html()
