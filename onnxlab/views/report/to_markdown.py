"""A report as GitHub's Markdown, for a pull request. A name from a model stays text, and mentions nobody."""

import re
from collections.abc import Callable, Iterable

import pandas as pd

from onnxlab.views.cells import columns, more_rows
from onnxlab.views.palette import TONES
from onnxlab.views.report.parts import Code, Part, Printable, Remark, Sentence, Table, printable
from onnxlab.wording import plain

# A word or a number with the punctuation around it. All else may mean something to Markdown or to GitHub.
_HARMLESS = re.compile(r"\(?([^\W_]+(-[^\W\d_]+)?|-?[\d.,×]+(e[-+]\d+)?%?|[→×…])[),.;:]*")


def as_markdown(parts: Iterable[Part], full: bool = False) -> str:
    """Whatever has a title is folded, so that a comment stays short."""
    blocks = []
    for title, part in printable(parts, unfold=True):
        block = _block(part, full)
        if title:
            block = f"<details><summary>{_words(title, _code_tag)}</summary>\n\n{block}\n\n</details>"
        blocks.append(f"{block}\n\n")
    return "".join(blocks)


def _block(part: Printable, full: bool) -> str:
    match part:
        case Sentence():
            return f"{TONES[part.tone].mark} **{_words(part.lead)}** {_words(part.text)}".rstrip()
        case Remark():
            return _words(part.text)
        case Code():
            fence = _fence(part.text, shortest=3)
            return "\n".join([fence, *map(plain, part.text.splitlines()), fence])
        case Table():
            return _table(part.frame, part.limit(full))


def _table(df: pd.DataFrame, limit: int) -> str:
    shown = columns(df, limit)
    rows = [
        [
            column.name if column.name.isidentifier() and column.name[0] != "_" else _words(column.name)
            for column in shown
        ],
        ["--:" if column.numeric else "---" for column in shown],
        *zip(*(map(_words, column.cells) for column in shown), strict=True),
    ]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, "", more_rows(df, limit)]).rstrip()


def _code(word: str) -> str:
    if "|" in word:  # It would end a table's cell, even between backticks.
        return _code_tag(word)
    fence = _fence(word, shortest=1)
    return f"{fence} {word} {fence}" if "`" in word else f"`{word}`"


def _code_tag(word: str) -> str:
    """Code where backticks do not work, as inside HTML."""
    return "<code>" + "".join(c if c.isalnum() else f"&#{ord(c)};" for c in word) + "</code>"


def _fence(text: str, shortest: int) -> str:
    """More backticks than the text has in a row."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _words(text: str, as_code: Callable[[str], str] = _code) -> str:
    """The text, with each word that could be markup set as code."""
    return " ".join(word if _HARMLESS.fullmatch(word) else as_code(word) for word in plain(text).split())
