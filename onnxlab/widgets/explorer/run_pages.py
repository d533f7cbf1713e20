"""The tabs that describe a run: Outputs and Inputs."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd

from onnxlab.comparing import Comparison, report
from onnxlab.errors import OptionError
from onnxlab.views import html
from onnxlab.views.cells import number
from onnxlab.views.drawing.chart import Dot, chart
from onnxlab.views.report import Picture, as_html
from onnxlab.widgets.common.elements import Hint, Text, box, show
from onnxlab.widgets.common.host import Host
from onnxlab.widgets.common.picture import Drawing
from onnxlab.widgets.common.runs import Result
from onnxlab.widgets.common.table import Table, without_blanks
from onnxlab.widgets.explorer.page import NOT_COMPARED, Code, Page
from onnxlab.wording import plain, shorten

_ENOUGH_FOR_A_PLOT = 5  # samples
_LEGEND = {"match": "passes", "mismatch": "fails"}


class _Rows:
    """A titled table, each of whose rows belongs to a sample."""

    def __init__(self, host: Host, on_choose: Callable[[int], None], hint: str) -> None:
        self._title, self._rows = Text(), pd.DataFrame()
        self._table = Table(host, lambda row: on_choose(int(self._rows["sample"][row])), rows=6, leads=False)
        self.widget = box("onnxlab-stack", box("onnxlab-limit", self._title, Hint(hint)), self._table)

    def fill(self, title: str, rows: pd.DataFrame) -> None:
        self._title.value, self._rows = html.Html("<b>{}</b>").format(title), rows
        self._table.fill(rows)
        show(self.widget, len(rows) > 0)


class OutputsPage(Page):
    """The scores, and each sample's error. A click on a sample blames it."""

    title = "Outputs"

    def __init__(self, host: Host, on_blame: Callable[[int], None] | None) -> None:
        """`on_blame` is None where a side shows no layers."""
        self._can_blame, self._on_blame, blame = on_blame is not None, on_blame, self._blame
        self._comparison: Comparison | None = None
        self._samples: pd.DataFrame | None = None  # once they are shown
        self._scores, self._picture, self._hint = Text(), Text("onnxlab-plot"), Hint()
        self._drawn: int | None = None  # the sample in the picture, unless that is the worst
        self._boxes = _Rows(host, self._draw, "Click a row to draw its sample.")
        self._flipped = _Rows(host, blame, "Click a row to blame its sample." * self._can_blame)
        self._plot = Drawing(host.action(lambda key, _: blame(int(key))), fixed=True)
        self._table = Table(host, lambda row: blame(self._sample_in(row)), rows=6, leads=False)
        self._listing = self._table.with_filter("name or status")
        answers = self._scores, self._picture, self._boxes.widget, self._flipped.widget
        self.widget = box("onnxlab-stack onnxlab-result", *answers, self._plot, self._listing, self._hint)

    def update(self, result: Result) -> None:
        if result.comparison is not self._comparison or result.comparison is None:
            self._comparison, self._samples = result.comparison, None
            self._scores.value = "" if result.comparison is not None else html.muted(NOT_COMPARED)
            self._drawn, self._picture.value = None, ""
            self._hint.say("")
            for each in (self._boxes.widget, self._flipped.widget, self._plot, self._listing):
                show(each, False)

    def open(self) -> None:
        if (comparison := self._comparison) is None or self._samples is not None:
            return
        self._samples = samples = comparison.samples
        self._scores.value = html.table(scores, 50) if len(scores := comparison.scores) else ""
        if comparison.can_draw:
            self._draw(None)
        self._boxes.fill(*report.other_boxes(comparison))
        self._flipped.fill(*report.flipped(comparison))
        self._hint.say("Click a sample to blame it." * self._can_blame)
        self._table.fill(report.brief_samples(samples))
        show(self._listing, True)
        dots = _dots(samples)
        plotted = len(dots) >= _ENOUGH_FOR_A_PLOT
        title = "Relative L2 error"
        self._plot.paint((lambda *_: chart(dots, title, "sample", _LEGEND)) if plotted else None, "")
        show(self._plot, plotted)

    def reset(self) -> None:
        if self._drawn is not None:
            self._draw(None)

    def release(self) -> None:
        self._comparison = None

    @property
    def is_filled(self) -> bool:
        return self._samples is not None

    def code(self) -> Code:
        drawn = () if self._drawn is None else (f"comparison.draw({self._drawn})",)
        return Code() if self._samples is None else Code(shown=("comparison.samples", *drawn))

    def _blame(self, sample: int) -> None:
        """The picture goes along, if that sample was kept."""
        if self._comparison is not None and self._comparison.can_draw:
            with suppress(OptionError):
                self._draw(sample)
        if self._on_blame:
            self._on_blame(sample)

    def _draw(self, sample: int | None) -> None:
        assert self._comparison is not None
        image = "the worst image" if sample is None else f"sample {sample}"
        picture = Picture(partial(self._comparison.draw, sample), f"What both models made of {image}")
        self._picture.value, self._drawn = as_html([picture]), sample

    def _sample_in(self, row: int) -> int:
        assert self._samples is not None
        return int(self._samples["sample"][row])


class InputsPage(Page):
    """What was fed, what the search tried and reached, and the notes."""

    title = "Inputs"

    def __init__(self, host: Host, has_graphs: bool) -> None:
        self._has_graphs = has_graphs
        self._comparison: Comparison | None = None
        self._filled = False
        self._table, self._found, self._edges = Table(host, rows=6), Text(), Text()
        self._coverage, self._notes = Text(), Text()
        parts = self._found, self._table, self._edges, self._coverage, self._notes
        self.widget = box("onnxlab-stack onnxlab-result", *parts)

    def update(self, result: Result) -> None:
        if result.comparison is not self._comparison or result.comparison is None:
            self._comparison, self._filled = result.comparison, False
            self._found.value = html.muted(NOT_COMPARED) if result.comparison is None else ""
            self._edges.value = self._coverage.value = self._notes.value = ""
            show(self._table, result.comparison is not None)

    def open(self) -> None:
        if (comparison := self._comparison) is None:
            return
        self._notes.value = html.bullets(comparison.notes)  # Blame may have added some.
        if not self._filled:
            self._filled, edges = True, comparison.edges
            self._table.fill(without_blanks(comparison.inputs))
            self._edges.value = as_html([report.edges(edges)], full=True)
            self._found.value = _found(comparison) if edges.status.eq("differs").any() else ""

    def work(self, is_open: bool) -> None:
        """Telling the regions apart may take a run."""
        if is_open and self._has_graphs and self._comparison is not None and not self._coverage.value:
            self._coverage.value = as_html([report.coverage(self._comparison.coverage)], full=True)

    def release(self) -> None:
        self._comparison = None

    @property
    def is_filled(self) -> bool:
        return self._comparison is not None

    def snapshot(self) -> html.Html:
        self.open()
        return super().snapshot()


def _found(comparison: Comparison) -> html.Html:
    """The input that tells the models apart, which the search has made small."""
    try:
        feed = comparison.feed()
    except OptionError:  # Under other tolerances than the first, the worst sample may be gone.
        return html.Html()
    with np.printoptions(threshold=60, edgeitems=3, linewidth=110):
        values = "\n".join(f"{plain(name)} = {value!r}" for name, value in list(feed.items())[:8])
    return html.section(
        "The input that was found, as comparison.feed() gives it", html.code(shorten(values, 3_000))
    )


def _dots(samples: pd.DataFrame) -> list[Dot]:
    """A sample is as good as its worst output."""
    failed = samples.status.ne("match")
    errors = samples.rel_l2.mask(samples.rel_l2.isna() & failed, float("inf")).fillna(0)
    worst = pd.DataFrame({"error": errors, "failed": failed}).groupby(samples["sample"].to_numpy()).max()
    return [
        Dot(str(sample), sample, error, "mismatch" if bad else "match", f"sample {sample}: {number(error)}")
        for sample, error, bad in zip(worst.index, worst.error, worst.failed, strict=True)
    ]
