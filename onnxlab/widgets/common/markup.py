"""Static HTML that the live views and their snapshots share. Styles are inline, as in `views.html`."""

from collections.abc import Iterable

from onnxlab.views.html import Html, join
from onnxlab.wording import plain, shorten

_BADGE = "padding:1px 7px;margin-right:7px;border-radius:4px;background-color:rgba(128,128,128,0.2)"


def heading(items: Iterable[tuple[str, str, str]]) -> Html:
    """On one line, for each item: a badge, a name and a remark."""
    spans = (
        f'<b style="{_BADGE}">{join(badge)}</b><b>{join(shorten(plain(name), 80))}</b> '
        f'<span style="opacity:0.65;margin:0 18px 0 4px">{join(remark)}</span> '
        for badge, name, remark in items
    )
    return Html(f'<div style="margin:4px 0;overflow-wrap:anywhere">{"".join(spans)}</div>')


def muted(text: str) -> Html:
    return Html(f'<div style="margin:4px 0;font-size:12px;opacity:0.7">{join(text)}</div>')


def beside(*parts: str) -> Html:
    """Side by side, as far as there is room."""
    style = "display:inline-block;vertical-align:top;max-width:100%;margin-right:24px"
    return Html(
        "<div>" + "".join(f'<div style="{style}">{join(part)}</div>' for part in parts if part) + "</div>"
    )
