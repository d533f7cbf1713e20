"""Reports. A result describes itself once, in `parts`, and each `to_*` module renders any such description.

A new result type derives from `Reported` and writes `_describe`. That gives it a repr, a form for notebooks
and a page, and lets the command print it.
"""

from onnxlab.views.report.parts import Code, Notes, Part, Picture, Remark, Section, Sentence, Table, Texts
from onnxlab.views.report.reported import Reported, describe
from onnxlab.views.report.to_html import as_html
from onnxlab.views.report.to_markdown import as_markdown
from onnxlab.views.report.to_text import as_text

__all__ = [
    "Code",
    "Notes",
    "Part",
    "Picture",
    "Remark",
    "Reported",
    "Section",
    "Sentence",
    "Table",
    "Texts",
    "as_html",
    "as_markdown",
    "as_text",
    "describe",
]
