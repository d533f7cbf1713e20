"""What the explorer asks of each of its tabs."""

from collections.abc import Collection
from typing import NamedTuple

import ipywidgets as w

from onnxlab.views import html
from onnxlab.widgets.common import snapshot
from onnxlab.widgets.common.runs import Result

NOT_COMPARED = "The models were not compared, for the reason given above."


class Code(NamedTuple):
    """How to reproduce a page: statements, and then expressions to display."""

    lines: tuple[str, ...] = ()
    shown: tuple[str, ...] = ()


class Page:
    """One tab. It does the least that it can until it is first opened."""

    title: str
    widget: w.Box

    def open(self) -> None:
        """Fill in what needs no run. This is done at once, also while a run is under way."""

    def update(self, result: Result) -> None:
        """Show a result, and withdraw what belonged to an earlier one. This is quick."""

    def work(self, is_open: bool) -> None:
        """Do in the background what runs the models, if anybody is waiting for it."""

    def follow(self) -> None:
        """Mark the row of the viewer's selection, and no other."""

    def restrict(self, name: str, keys: Collection[str] | None) -> None:
        """List only what belongs to these nodes of the map; None lists all."""

    def reset(self) -> None:
        """Go back to the worst sample."""

    def release(self) -> None:
        """Let go of the results."""

    @property
    def is_filled(self) -> bool:
        """Whether it shows anything that a snapshot should keep."""
        return True

    def snapshot(self) -> html.Html:
        return snapshot.of(self.widget)

    def code(self) -> Code:
        return Code()
