"""The Repair tab: set a target, watch the trade-off grow, pick a point, and save that model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ipywidgets as w
import pandas as pd

from onnxlab import progress
from onnxlab.comparing import Comparison, compare, report
from onnxlab.errors import OnnxLabError, OptionError
from onnxlab.graph import Graph, Model
from onnxlab.repairing import Repair, repair
from onnxlab.views import html, naming
from onnxlab.views.cells import number
from onnxlab.views.drawing.chart import Dot, chart
from onnxlab.views.report import Sentence, as_html
from onnxlab.views.trade_off import is_about_bytes
from onnxlab.widgets.common.controls import Controls
from onnxlab.widgets.common.elements import Hint, Message, Text, box, hint, problem, show
from onnxlab.widgets.common.host import Host
from onnxlab.widgets.common.picture import Drawing
from onnxlab.widgets.common.runs import Result, Runs
from onnxlab.widgets.common.saving import Saver
from onnxlab.widgets.common.status import Status
from onnxlab.widgets.common.table import Table, without_blanks
from onnxlab.widgets.explorer.page import Code, Page
from onnxlab.wording import count

_TARGET = "A relative L2 error, or a requirement on a metric. Empty keeps the test above."
_ANEW = "Quantize a layer anew before restoring it from A. That adds next to no bytes."
_HOLD_OUT = "The share of your rows on which the target is confirmed. Auto is a quarter of 40 rows or more."
_SHARES = {"auto": None, "none": 0, "25%": 0.25, "50%": 0.5}
_LEGEND = {"match": "meets the target", "mismatch": "misses it"}
_OUTDATED = "The controls have moved since this repair began. Its verdict is not about what they say now."
_INVITATION = (
    "Repair changes a copy of B as little as it takes to meet the target. It quantizes the worst layers "
    "anew, and then restores layers of A."
)


class _Order(NamedTuple):
    """What a press of Repair asked for."""

    chosen: dict[str, Any]  # the options of `compare` that the controls and the target set
    manner: dict[str, Any]  # options that only `repair` has
    settings: dict[str, Any]  # what the controls alone set


class RepairPage(Page):
    """A repair takes minutes, so it goes on when the controls move. It has its own verdict and call."""

    title = "Repair"

    def __init__(
        self,
        runs: Runs,
        variables: Mapping[str, str],
        models: tuple[Model, Model],
        controls: Controls,
        host: Host,
    ) -> None:
        self._runs, self._variables, self._host = runs, variables, host
        self._models, self._controls = models, controls
        self._asked: _Order | None = None  # a repair that has yet to end
        self._about: _Order | None = None  # the last one that began
        self._repair: Repair | None = None
        self._step: int | None = None  # the point that was picked, if that is not the repair's own model
        self._checked: tuple[Graph, Comparison] | None = None  # the model that Save writes
        self._target = w.Text(description="target", placeholder="0.05, or top1 >= 0.98", **hint(_TARGET))
        self._anew = w.Checkbox(True, description="quantize anew", indent=False, **hint(_ANEW))
        self._share = w.Dropdown(options=list(_SHARES), description="hold out", **hint(_HOLD_OUT))
        show(self._share, runs.given.get("inputs") is not None)
        self._banner, self._point, self._hint = Message(), Text(), Hint(_INVITATION)
        self._outdated = Text()
        self._start = host.button("Repair", self._ask, "Search for the smallest repair", self._banner)
        self._start.add_class("onnxlab-default").button_style = "primary"
        self._stop = host.button("Stop here", self._halt, "End the search, and keep the best so far")
        self._status = Status(self._stop, host.synchronous)
        self._jobs = host.side_job(self._work, self._status.report, self._banner)
        self._chart = Drawing(host.action(lambda key, _: self._pick(int(key))), fixed=True)
        self._changed = Table(host, rows=5)
        self._saver = Saver(host, f"{Path(models[1].name).stem}_repaired.onnx", self._to_save, self._write)
        self._saving = box("onnxlab-actions", self._saver.widget)
        self._clear()
        top = box("onnxlab-boxes onnxlab-filter", self._target, self._anew, self._share, self._start)
        parts = self._chart, self._hint, self._point, self._changed, self._saving, self._saver.news
        self.widget = box("onnxlab-stack", top, self._status, self._outdated, self._banner, *parts)

    def update(self, result: Result) -> None:
        has_moved = self._about is not None and self._about.settings != result.chosen
        self._outdated.value = html.verdict("Earlier settings", _OUTDATED, "neutral") if has_moved else ""

    def release(self) -> None:
        self._about = self._repair = self._checked = None

    @property
    def is_filled(self) -> bool:
        return self._about is not None

    def code(self) -> Code:
        if self._about is None or self._repair is None:
            return Code()
        chosen, manner, _ = self._about
        subject = self._runs.subject(*self._models, chosen).with_variables(self._variables)
        call = subject.with_options(**manner, time_limit=self._repair.stopped_after).call("repair")
        lines, shown = [f"repaired = {call}"], ["repaired"]
        if self._repair.stopped_after:
            lines.insert(0, "# This search was stopped by hand. A time limit ends it near that point.")
        if self._step is not None:
            picked = replace(subject, b=replace(subject.b, code=f"repaired.at({self._step})"))
            lines, shown = [*lines, f"picked = {picked.call()}"], [*shown, "picked"]
        return Code(tuple(lines), tuple(shown))

    def _ask(self) -> None:
        if self._asked is None:
            manner: dict[str, Any] = {} if self._anew.value else {"requantize": False}
            manner["holdout"] = _SHARES[self._share.value]
            settings = self._controls.chosen
            self._asked = _Order(settings | _options(self._target.value), manner, settings)
            self._start.disabled = True
            self._jobs.request(cancel=True)

    def _halt(self) -> None:
        if self._asked is not None:
            self._asked = None
            self._jobs.request(cancel=True)  # The work that follows checks the best model so far.

    def _work(self) -> None:
        order = self._asked
        show(self._stop, order is not None and not self._host.synchronous)
        try:
            if order is not None:
                self._search(order)
            show(self._stop, False)
            if self._repair is not None and self._checked is None:
                self._check(self._repair, self._step)
        finally:
            if self._asked is order:
                self._asked = None
            self._start.disabled = self._asked is not None
            show(self._status, False)

    def _clear(self) -> None:
        self._repair, self._step, self._checked = None, None, None
        self._outdated.value = self._banner.value = self._point.value = ""
        self._saver.say("")
        for hidden in (self._chart, self._changed, self._saving):
            show(hidden, False)

    def _search(self, order: _Order) -> None:
        with self._host.painting:
            self._clear()
            self._about = order
            self._hint.say("")
        options = self._runs.options(order.chosen) | order.manner
        try:
            progress.report("Loading both models")
            found = repair(*self._models, on_step=self._plot, **options)
        except OnnxLabError as error:
            self._banner.say(problem(error, "Not repaired"))
            return
        except progress.Cancelled:
            self._banner.say(html.verdict("Stopped", "Nothing had been tried yet.", "neutral"))
            raise
        self._repair = found
        self._announce(found)

    def _announce(self, found: Repair) -> None:
        word, tone = ("Repaired", report.tone(found.comparison)) if found else ("Not repaired", "warn")
        if found.stopped_after and self._checked and self._checked[1]:  # It passes, but fewer pieces might.
            word, tone = "Stopped early", "neutral"
        self._banner.say(html.verdict(word, found.reason, tone))
        self._changed.fill(without_blanks(found.restored.drop(columns="block")))
        show(self._changed, len(found.restored) > 0)
        self._hint.say("Click a point to take that model instead." * (len(found.steps) > 1))
        self._plot(found.steps)

    def _plot(self, steps: pd.DataFrame) -> None:
        by_bytes = is_about_bytes(steps)
        dots = [
            Dot(
                str(step),
                size if by_bytes else pieces,
                figure,
                "match" if passes else "mismatch",
                f"{count(pieces, 'piece')}: {number(figure)}",
            )
            for step, (pieces, size, figure, passes) in enumerate(
                zip(steps.restored, steps.bytes, steps.figure, steps.passes, strict=True)
            )
        ]
        title = "So far" if self._repair is None else f"{self._repair.target} on the searched samples"
        axis, spell = ("bytes added", naming.file_size) if by_bytes else ("pieces changed", "{:,.0f}".format)
        picked = None if self._step is None else str(self._step)
        with self._host.painting:
            self._chart.paint(lambda *_: chart(dots, title, axis, _LEGEND, spell, picked), "", picked)
            show(self._chart, len(dots) > 1)

    def _pick(self, step: int) -> None:
        """A second click goes back to the repair's own model."""
        if (found := self._repair) is None:
            return
        with self._host.painting:
            self._step, self._checked = None if step == self._step else step, None
            self._point.value = ""
        self._saver.say("")
        show(self._changed, self._step is None and len(found.restored) > 0)
        self._plot(found.steps)
        self._jobs.request(cancel=True)

    def _check(self, found: Repair, step: int | None) -> None:
        """A point's figure is from the search. What is saved gets a run of its own."""
        assert self._about
        progress.report("Checking that model")
        if step is None:
            graph, comparison = found.graph, found.comparison
        else:
            graph = found.at(step)
            comparison = compare(self._models[0], graph, **self._runs.options(self._about.chosen))
        with self._host.painting:
            if step == self._step:
                self._checked = graph, comparison
                show(self._saving, True)
                if step is None:
                    self._announce(found)  # The search's own check may have been cancelled.
                if step is not None or found.stopped_after:
                    self._point.value = as_html([_about_point(found, step, comparison)])

    def _to_save(self) -> Graph:
        if self._checked is None:
            raise OptionError("That point is still being checked. Press Save once its verdict is there.")
        return self._checked[0]

    def _write(self, target: Path) -> str:
        self._to_save().save(target)
        assert self._checked and self._repair is not None
        passes = self._checked[1] and _point(self._repair, self._step).passes
        return f"Saved as {naming.discreet(target)}." + ("" if passes else " It does not meet the target.")


def _point(found: Repair, step: int | None) -> Any:
    """A row of `steps`; by default, that of the repair's own model."""
    return found.steps.iloc[-1 if step is None else step]


def _about_point(found: Repair, step: int | None, comparison: Comparison) -> Sentence:
    """A check on other samples cannot clear a model that missed the target in the search."""
    point = _point(found, step)
    lead = f"With {count(int(point.restored), 'piece')} changed"
    if comparison and not point.passes:
        figure = f"{found.target} is {number(point.figure)} on the searched samples"
        return Sentence("Misses the target", f"{lead}, {figure}, though a check of its own passed.", "bad")
    return report.headline(comparison, f"{lead}: {comparison.reason}")


def _options(target: str) -> dict[str, Any]:
    """A typed target is the only one. `repair` checks it."""
    if not target.strip():
        return {}
    others = dict.fromkeys(("max_rel_l2", "min_cosine", "require"))
    try:
        return others | {"max_rel_l2": float(target)}
    except ValueError:
        return others | {"require": [target.strip()]}
