"""Two ways to print a report: for a terminal, and as Markdown for a pull request's comment."""

from typing import Protocol

import pandas as pd
from rich.console import Console
from rich.text import Text

from onnxlab.views import markdown, text
from onnxlab.views.palette import TONES


class Printer(Protocol):
    """A report is a series of sentences and tables."""

    def say(self, word: str, line: str, tone: str) -> None: ...
    def show(self, title: str, table: pd.DataFrame, limit: int) -> None: ...


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit with 1, which means a mismatch, and makes git stop."""
        raise BrokenPipeError


class Terminal:
    """In colour, where the terminal has it."""

    def __init__(self) -> None:
        self._console, self._started = _Console(highlight=False), False

    def say(self, word: str, line: str, tone: str) -> None:
        if self._started:
            self._console.print()
        self._started = True
        lead = Text(text.plain(word), f"bold {TONES[tone].colour}")
        self._console.print(Text.assemble(lead, ": ", text.plain(line)), soft_wrap=True)

    def show(self, title: str, table: pd.DataFrame, limit: int) -> None:
        self._console.print("", text.rich_table(table, title, limit))


class Markdown:
    """Tables are folded, so that a comment stays short."""

    def say(self, word: str, line: str, tone: str) -> None:
        print(f"{TONES[tone].mark} **{markdown.sentence(word)}** {markdown.sentence(line)}\n")

    def show(self, title: str, table: pd.DataFrame, limit: int) -> None:
        print(f"<details><summary>{title}</summary>\n\n{markdown.table(table, limit)}\n\n</details>\n")
