"""Sentences and tables as GitHub's Markdown. A name from a model stays text, and mentions nobody."""

import re

import pandas as pd

from onnxlab.views.cells import columns, more_rows
from onnxlab.wording import plain

# A word or a number with the punctuation around it. All else may mean something to Markdown or to GitHub.
_HARMLESS = re.compile(r"\(?([^\W_]+(-[^\W\d_]+)?|-?[\d.,×]+(e[-+]\d+)?%?|[→×…])[),.;:]*")


def sentence(text: str) -> str:
    """The text, with each word that could be markup set as code."""
    return " ".join(word if _HARMLESS.fullmatch(word) else _code(word) for word in plain(text).split())


def table(df: pd.DataFrame, limit: int = 20) -> str:
    """The first `limit` rows, and how many more there are."""
    shown = columns(df, limit)
    rows = [
        [
            column.name if column.name.isidentifier() and column.name[0] != "_" else sentence(column.name)
            for column in shown
        ],
        ["--:" if column.numeric else "---" for column in shown],
        *zip(*(map(sentence, column.cells) for column in shown), strict=True),
    ]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, "", more_rows(df, limit)]).rstrip()


def _code(word: str) -> str:
    if "|" in word:  # It would end a table's cell, even between backticks.
        return "<code>" + "".join(c if c.isalnum() else f"&#{ord(c)};" for c in word) + "</code>"
    fence = "`" * (1 + max(map(len, re.findall("`+", word)), default=0))
    return f"{fence} {word} {fence}" if "`" in word else f"`{word}`"
