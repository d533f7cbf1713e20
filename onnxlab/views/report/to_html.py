"""A report as HTML: for a notebook, a page, and the widgets with their snapshots."""

from collections.abc import Iterable

from onnxlab.views import html
from onnxlab.views.report.parts import Code, Notes, Part, Picture, Remark, Section, Sentence, Table, Texts


def as_html(parts: Iterable[Part], full: bool = False) -> html.Html:
    return html.join(*(_element(part, full) for part in parts))


def _element(part: Part, full: bool) -> html.Html:
    match part:
        case Sentence():
            return html.verdict(part.lead, part.text, part.tone)
        case Notes():
            return html.bullets(part.lines)
        case Remark():
            return html.muted(part.text)
        case Code():
            return html.code(part.text)
        case Table():
            return html.table(part.frame, part.limit(full))
        case Picture():
            from onnxlab.views.figure import png

            return html.image(png(part.draw()), part.alt)
        case Texts():
            from onnxlab.views import steps  # It draws, and plain reports load no drawing library.

            return steps.side_by_side(part.tokens, part.rest)
        case Section():
            body = as_html(part.parts, full)
            return body and html.section(part.title, body, open=not part.folded)
