"""The Culprits tab: blame's layers, and what they add to the map and to a node's details."""

import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import ipywidgets as w
import pandas as pd

from onnxlab import progress
from onnxlab.comparing import Comparison, compare, report
from onnxlab.diffing.places import Place
from onnxlab.errors import OnnxLabError
from onnxlab.views import html
from onnxlab.views.block_map import Figures
from onnxlab.views.cells import number
from onnxlab.views.report import Picture, as_html
from onnxlab.widgets.common.elements import Text, box, problem, show
from onnxlab.widgets.common.host import Host
from onnxlab.widgets.common.runs import Result, Runs, warm_sessions
from onnxlab.widgets.common.table import Table
from onnxlab.widgets.explorer.page import NOT_COMPARED, Code, Page
from onnxlab.widgets.explorer.viewer import Viewer

_ERRORS = ["name_a", "status", "own_rel_l2", "rel_l2", "max_abs"]
# The options that say how the models run. The others say what they are fed, which one sample replaces.
_RUNNING = ("names", "outputs", "timeout", "runtime_a", "runtime_b", "memory_budget")


class CulpritsPage(Page):
    """Blame runs when the tab is opened, a node is selected, or the map is coloured by it."""

    title = "Culprits"

    def __init__(self, runs: Runs, variables: Mapping[str, str], viewer: Viewer | None, host: Host) -> None:
        self._runs, self._variables, self._viewer, self._host = runs, variables, viewer, host
        self._result: Result | None = None
        self._blamed: Comparison | None = None
        self._impact: pd.DataFrame | None = None
        self._sample: int | None = None  # the one to blame, in place of the worst
        self._step: int | None = None  # of that sample
        self._within: tuple[str, Collection[str] | None] = "", None
        self._plot, self.values = Text("onnxlab-plot"), Text("onnxlab-plot", "onnxlab-result")
        self._table = Table(host, self._choose, rows=5, leads=viewer is not None)
        self._every = w.Checkbox(description="every layer", indent=False)
        self._every.observe(host.action(lambda _: self._list()), "value")
        self._listing = self._table.with_filter("name, operator or status", self._every)
        self._notes, self._about = Text(), Text()
        self._back = box("onnxlab-limit", self._about, host.button("Worst sample", self.reset))
        self.widget = box("onnxlab-stack onnxlab-result", self._back, self._plot, self._listing, self._notes)
        self.plot_button = host.button("Plot its values", self._ask_for_values, "This tensor in A and in B")
        self._forget()
        if viewer:
            viewer.errors = self._errors

    @property
    def culprits(self) -> pd.DataFrame | None:
        """None until blame has run."""
        return None if self._blamed is None else self._culprits

    @property
    def sample(self) -> int | None:
        """The one that is blamed, unless that is the worst."""
        return self._sample

    def blame(self, sample: int | None, step: int | None = None) -> None:
        """Explain this sample, or one of its steps, and not the worst."""
        with self._host.painting:
            self._sample, self._step = sample, step
            self._forget()

    def reset(self) -> None:
        if self._sample is not None:
            self.blame(None)

    def update(self, result: Result) -> None:
        last, self._result = self._result, result
        if last is None or _blamed_run(result) != _blamed_run(last):
            self._sample = self._step = None
            self._forget()
        if result.comparison is None:
            self._plot.value = html.muted(NOT_COMPARED)

    def work(self, is_open: bool) -> None:
        viewer = self._viewer
        colouring = viewer.colouring if viewer else ""
        has_node = bool(viewer and viewer.place and viewer.place.node is not None)
        if not self._tried and (is_open or has_node or colouring in ("own error", "impact")):
            self._investigate(select=is_open and not has_node)
        if (blamed := self._blamed) is None:
            return
        with warm_sessions():
            if viewer and colouring == "impact" and self._impact is None:
                progress.report("Measuring each culprit's impact")
                self._impact = blamed.impact(top=None)
                viewer.offer(
                    "impact", self._figures(self._impact, "kl" if "kl" in self._impact else "rel_l2")
                )
            if (name := self._wanted) is not None and name != self._plotted:
                self._plot_values(blamed, name)

    def follow(self) -> None:
        place = self._viewer.place if self._viewer else None
        rows = self._rows_at(place) if place else []
        if self._viewer and self._layer not in rows:
            self._set_layer(next(iter(rows), None))
        self._table.choose(self._layer)
        self._offer_plot()

    def restrict(self, name: str, keys: Collection[str] | None) -> None:
        self._within = name, keys
        rows = None if keys is None else [row for row, at in self._places.items() if at.on_map in keys]
        self._table.restrict(name, rows)

    def release(self) -> None:
        self._result = self._blamed = None

    @property
    def is_filled(self) -> bool:
        return self._tried

    def snapshot(self) -> html.Html:
        every = html.muted("Every layer is listed, and not only the culprits.") if self._every.value else ""
        return html.join(every, super().snapshot())

    def code(self) -> Code:
        if self._blamed is None or self._result is None:
            return Code()
        blamed, lines = "comparison", []
        if self._sample is not None and self._layers.step.notna().any():
            blamed = f"comparison.at({self._step}, {self._sample})"
        elif self._sample is not None:
            subject = self._result.subject.with_variables(self._variables)
            data = f", inputs={subject.options['inputs']}" if "inputs" in subject.options else ""
            options = "".join(
                f", {name}={code}" for name, code in subject.options.items() if name in _RUNNING
            )
            feed = f"comparison.feed({self._sample}{data})"
            lines.append(
                f"sample = onnxlab.compare({subject.a.code}, {subject.b.code}, inputs={feed}{options})"
            )
            blamed = "sample"
        shown = [f"{blamed}.plot()", f"{blamed}.{'layers' if self._every.value else 'culprits'}"]
        if self._plotted is not None:
            shown.append(f"{blamed}.plot({self._plotted!r})")
        return Code(tuple(lines), tuple(shown))

    def _forget(self) -> None:
        self._tried = False
        self._blamed = self._impact = None
        self._layers = self._culprits = pd.DataFrame()  # A culprit has its layer's label.
        self._places: dict[int, Place] = {}
        self._set_layer(None)
        self._plot.value = self._notes.value = ""
        step = "" if self._step is None else f", from step {self._step}"
        self._about.value = html.muted(f"These are the culprits on sample {self._sample}{step}.")
        show(self._back, self._sample is not None)
        show(self._listing, False)
        if self._viewer:
            self._viewer.offer("own error", None)
            self._viewer.offer("impact", None)
            self._viewer.describe()

    def _investigate(self, select: bool) -> None:
        result, sample, step = self._result, self._sample, self._step
        if result is None or (blamed := result.comparison) is None:
            return
        progress.report("Comparing layers")
        not_ours: list[str] = []
        try:
            with warm_sessions():
                if sample is not None and sample in set(blamed.steps["sample"]):
                    blamed = blamed.at(step, sample)
                elif sample is not None:
                    options = self._runs.options(result.chosen)
                    feed = blamed.feed(sample, inputs=options.get("inputs"))
                    running = {name: value for name, value in options.items() if name in _RUNNING}
                    blamed = compare(result.a, result.b, inputs=feed, **running)
                    not_ours = blamed.notes  # They are about a comparison that nobody is shown.
                layers, culprits = blamed.layers, blamed.culprits
        except OnnxLabError as error:
            self._tried, self._plot.value = True, problem(error, "No layers", "warn")
            self._offer_plot()
            if self._viewer:
                self._viewer.describe()
            return
        plot = as_html([Picture(blamed.plot, "Error by depth")])
        clean = html.muted("No layer adds error of its own.") if culprits.empty else ""
        notes = [note for note in blamed.notes if note not in not_ours]
        labels = {identity: row for row, identity in enumerate(_identities(layers))}
        with self._host.painting:
            if (sample, step) != (self._sample, self._step):
                return
            self._tried, self._blamed, self._plot.value = True, blamed, html.join(plot, clean)
            self._layers, self._notes.value = layers, html.bullets(notes)
            self._culprits = culprits.set_axis([labels[identity] for identity in _identities(culprits)])
            self._places = {row: at for row, at in enumerate(self._located(layers)) if at}
            self._list()
            if self._viewer:
                self._viewer.offer("own error", self._figures(culprits, "own_rel_l2"))
                self._viewer.describe()
            if select and len(culprits):
                self._choose(int(self._culprits.index[0]))

    def _list(self) -> None:
        if self._blamed is not None:
            self._table.fill(report.brief_layers(self._layers if self._every.value else self._culprits))
            show(self._listing, True)
            self.restrict(*self._within)
            self.follow()

    def _located(self, table: pd.DataFrame) -> list[Place | None]:
        if self._viewer is None:
            return []
        return [self._viewer.places.of_tensor(*identity) for identity in _identities(table)]

    def _figures(self, table: pd.DataFrame, column: str) -> Figures:
        """A culprit without a figure, such as one of another shape, is as bad as can be."""
        values: dict[str, float] = {}
        for place, value in zip(self._located(table), table[column].fillna(math.inf), strict=True):
            if place and place.on_map:
                values[place.on_map] = max(value, values.get(place.on_map, 0))
        return Figures([values], max, _spell)

    def _choose(self, row: int) -> None:
        self._set_layer(row)
        self._table.choose(row)
        if self._viewer and row in self._places:
            self._viewer.select(self._places[row])

    def _set_layer(self, row: int | None) -> None:
        self._layer = row
        self._wanted: str | None = None
        self._plotted: str | None = None
        self.values.value = ""
        self._offer_plot()

    def _is_awaited(self, place: Place | None) -> bool:
        """Whether its errors are yet to come. Their room is kept, so nothing moves under the pointer."""
        has_run = self._result is not None and self._result.comparison is not None
        return has_run and not self._tried and place is not None and place.node is not None

    def _offer_plot(self) -> None:
        awaited = self._is_awaited(self._viewer.place if self._viewer else None)
        self.plot_button.disabled = self._layer is None
        show(self.plot_button, awaited or (self._layer is not None and self._plotted is None))

    def _rows_at(self, place: Place) -> list[int]:
        return [row for row, at in self._places.items() if at.box == place.box]

    def _errors(self, place: Place) -> html.Html:
        """Of the node's own result or, where that has no counterpart, of its region's."""
        if self._is_awaited(place):
            return html.table(pd.DataFrame("…", [0], ["tensor", *_ERRORS[1:]]))
        if self._blamed is None or self._viewer is None:
            return html.Html()
        rows = self._layers.loc[self._rows_at(place)]
        region = self._viewer.places.map.graph.nodes[place.box].get("region")
        if rows.empty and region is not None:
            rows = self._layers[self._layers.region.eq(region).fillna(False)]
        return html.table(rows[_ERRORS].rename(columns={"name_a": "tensor"}), 3) if len(rows) else html.Html()

    def _ask_for_values(self) -> None:
        if self._layer is not None:
            layer = self._layers.loc[self._layer]
            self._wanted = str(layer.name_b if pd.isna(layer.name_a) else layer.name_a)

    def _plot_values(self, blamed: Comparison, name: str) -> None:
        progress.report("Fetching the tensor's values")
        try:
            picture = as_html([Picture(partial(blamed.plot, name), f"The values of {name}")])
        except OnnxLabError as error:
            picture = problem(error, "No plot", "warn")
        with self._host.painting:
            if name == self._wanted:
                self.values.value, self._plotted = picture, name
                self._offer_plot()


def _spell(error: float) -> str:
    return number(error) if math.isfinite(error) else "differs outright"


def _blamed_run(result: Result) -> tuple[object, object]:
    """Another tolerance can make another sample the worst, and another step the first to go wrong."""
    if result.comparison is None or "steps" in result.subject.options:
        return result.run, id(result.comparison)
    return result.run, result.comparison.worst_sample


def _identities(layers: pd.DataFrame) -> list[tuple[str, Any, Any]]:
    """Each layer's scope and two names, of which a missing one is None."""
    names = layers[["name_a", "name_b"]].astype(object)
    names = names.where(names.notna(), None)
    return list(zip(layers.scope.fillna(""), names.name_a, names.name_b, strict=True))
