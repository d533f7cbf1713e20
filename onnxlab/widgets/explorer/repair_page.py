"""The Repair tab: set a target, watch the trade-off grow, pick a point, and save that model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ipywidgets as w
import pandas as pd

from onnxlab import progress
from onnxlab.comparing import Comparison, compare, report
from onnxlab.comparing.subject import Subject
from onnxlab.errors import OnnxLabError, OptionError
from onnxlab.graph import Graph
from onnxlab.repairing import Repair, repair
from onnxlab.views import html, naming
from onnxlab.views.cells import number
from onnxlab.views.drawing.chart import Dot, chart
from onnxlab.views.report import as_html
from onnxlab.widgets.common.elements import Text, box, hint, problem, show
from onnxlab.widgets.common.host import Host
from onnxlab.widgets.common.picture import Drawing
from onnxlab.widgets.common.runs import Result, Runs
from onnxlab.widgets.common.saving import Saver
from onnxlab.widgets.common.table import Table, without_blanks
from onnxlab.widgets.explorer.page import Code, Page
from onnxlab.wording import count

_TARGET = "A relative L2 error, or a requirement on a metric. Empty keeps the tolerances above."
_LEGEND = {"match": "meets the target", "mismatch": "misses it"}
_INVITATION = "Repair puts as few pieces of A back into B as meet the target. Neither model is changed."


class RepairPage(Page):
    """A repair takes minutes, so it stays when the controls move. It has its own verdict and its own call."""

    title = "Repair"

    def __init__(self, runs: Runs, variables: Mapping[str, str], name: str, host: Host) -> None:
        self._runs, self._variables, self._host = runs, variables, host
        self._result: Result | None = None
        self._asked: tuple[Result, dict[str, Any]] | None = None  # a repair that is yet to start
        self._about: tuple[Result, dict[str, Any]] | None = None  # the run and the target of the last one
        self._repair: Repair | None = None
        self._step: int | None = None  # the point that was picked, if that is not the repair's own model
        self._checked: tuple[Graph, Comparison] | None = None  # the model that Save writes
        self._target = w.Text(description="target", placeholder="0.05, or top1 >= 0.98", **hint(_TARGET))
        self._banner, self._point = Text(), Text()
        self._banner.value = html.muted(_INVITATION)
        self._start = host.button("Repair", self._ask, "Search for the smallest repair", self._banner)
        self._start.button_style = "primary"
        self._stop = host.button("Stop here", host.cancel, "End the search, and keep the best so far")
        self._chart = Drawing(host.action(lambda key, _: self._pick(int(key))), fixed=True)
        self._restored = Table(host, rows=5)
        self._saver = Saver(host, f"{Path(name).stem}_repaired.onnx", self._to_save, self._write)
        self._saving = box("onnxlab-actions", self._saver.widget)
        for hidden in (self._stop, self._restored, self._saving):
            show(hidden, False)
        top = box("onnxlab-boxes onnxlab-filter", self._target, self._start, self._stop)
        parts = self._banner, self._chart, self._point, self._restored, self._saving, self._saver.news
        self.widget = box("onnxlab-stack", top, *parts)

    def update(self, result: Result) -> None:
        self._result = result

    def work(self, is_open: bool) -> None:
        if asked := self._asked:
            try:
                self._search(*asked)
            finally:
                self._asked, self._start.disabled = None, False
                show(self._stop, False)
        elif self._repair is not None and self._checked is None:
            self._check(self._repair, self._step)

    def release(self) -> None:
        self._result = self._about = self._repair = self._checked = None

    @property
    def is_filled(self) -> bool:
        return self._about is not None

    def code(self) -> Code:
        if self._about is None or self._repair is None:
            return Code()
        result, target = self._about
        subject: Subject = result.subject.with_options(**target).with_variables(self._variables)
        lines = [f"repaired = {subject.call('repair')}"]
        if self._step is not None:
            lines.append(f"graph = repaired.at({self._step})")
        return Code(tuple(lines), ("repaired",))

    def _ask(self) -> None:
        if self._asked is None and self._result is not None:
            self._asked, self._start.disabled = (self._result, _options(self._target.value)), True

    def _search(self, result: Result, target: dict[str, Any]) -> None:
        self._about, self._repair, self._step, self._checked = (result, target), None, None, None
        self._banner.value = self._point.value = ""
        self._saver.say("")
        self._chart.paint(None, "")
        show(self._restored, False)
        show(self._saving, False)
        show(self._stop, True)
        try:
            found = repair(
                result.a, result.b, on_step=self._plot, **self._runs.options(result.chosen) | target
            )
        except OnnxLabError as error:
            self._banner.value = problem(error, "Not repaired")
            return
        self._repair = found
        self._host.request()  # A search that was stopped can only be checked by work that is not.
        self._announce(found)

    def _announce(self, found: Repair) -> None:
        word, tone = ("Repaired", "good") if found else ("Not repaired", "warn")
        if not found and self._checked and self._checked[1]:  # It passes, but fewer pieces might.
            word, tone = "Stopped early", "neutral"
        self._banner.value = html.verdict(word, found.reason, tone)
        self._restored.fill(without_blanks(found.restored.drop(columns="block")))
        show(self._restored, len(found.restored) > 0)
        self._plot(found.steps)

    def _plot(self, steps: pd.DataFrame) -> None:
        dots = [
            Dot(
                str(step),
                size,
                figure,
                "match" if passes else "mismatch",
                f"{count(pieces, 'piece')}: {number(figure)}",
            )
            for step, (pieces, size, figure, passes) in enumerate(
                zip(steps.restored, steps.bytes, steps.figure, steps.passes, strict=True)
            )
        ]
        title = (
            f"{self._repair.target}. Click a point to take that model."
            if self._repair is not None
            else "So far"
        )
        picked = None if self._step is None else str(self._step)
        with self._host.painting:
            self._chart.paint(
                lambda *_: chart(dots, title, "bytes added", _LEGEND, naming.file_size, picked), "", picked
            )

    def _pick(self, step: int) -> None:
        """A second click goes back to the repair's own model."""
        if (found := self._repair) is None:
            return
        self._step = None if step == self._step else step
        self._checked = None
        self._point.value = ""
        self._saver.say("")
        show(self._restored, self._step is None and len(found.restored) > 0)
        self._plot(found.steps)

    def _check(self, found: Repair, step: int | None) -> None:
        """A point's figure is from the search. What is saved gets a run of its own."""
        assert self._about
        result, target = self._about
        progress.report("Checking that point")
        if step is None:
            graph, comparison = found.graph, found.comparison
        else:
            graph = found.at(step)
            comparison = compare(result.a, graph, **self._runs.options(result.chosen) | target)
        pieces = int(found.steps.restored.iloc[-1 if step is None else step])
        with self._host.painting:
            if step == self._step:
                self._checked = graph, comparison
                show(self._saving, True)
                if step is None:
                    self._announce(found)  # The search's own check may have been cancelled.
                if step is None and comparison.reason in found.reason:
                    return
                about = f"With {count(pieces, 'piece')} restored: {comparison.reason}"
                self._point.value = as_html([report.headline(comparison.verdict, about)])

    def _to_save(self) -> Graph:
        if self._checked is None:
            raise OptionError("That point is still being checked. Press Save once its verdict is there.")
        return self._checked[0]

    def _write(self, target: Path) -> str:
        self._to_save().save(target)
        passes = self._checked and self._checked[1]
        return f"Saved as {naming.discreet(target)}." + ("" if passes else " It does not meet the target.")


def _options(target: str) -> dict[str, Any]:
    """What a typed target adds to the options of `repair`, which checks them."""
    if not target.strip():
        return {}
    try:
        return {"max_rel_l2": float(target), "require": None}
    except ValueError:
        return {"require": [target.strip()]}
