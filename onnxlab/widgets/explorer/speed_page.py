"""The Speed tab: whether B is faster, and in which blocks it is not."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import pandas as pd

from onnxlab import progress
from onnxlab.errors import OnnxLabError
from onnxlab.profiling import Profile, profile
from onnxlab.profiling.result import FEEDING
from onnxlab.profiling.tables import UNPLACED
from onnxlab.runners.settings import Runtime, as_runtime
from onnxlab.views import html
from onnxlab.views.block_map import Figures
from onnxlab.views.cells import number
from onnxlab.views.report import as_html, describe
from onnxlab.widgets.common.elements import Message, box, problem, show
from onnxlab.widgets.common.host import Host
from onnxlab.widgets.common.runs import Result, Runs
from onnxlab.widgets.common.table import Table, without_blanks
from onnxlab.widgets.explorer.page import Code, Page
from onnxlab.widgets.explorer.viewer import Viewer

_OPTIONS = (*FEEDING, "runtime_a", "runtime_b")


class SpeedPage(Page):
    """The models are timed when the tab is opened, or the map is coloured by time."""

    title = "Speed"

    def __init__(self, runs: Runs, variables: Mapping[str, str], viewer: Viewer, host: Host) -> None:
        self._runs, self._variables, self._viewer = runs, variables, viewer
        self._result: Result | None = None
        self._tried = False
        self._profile: Profile | None = None
        self._summary = Message()
        self._table = Table(host, self._open_block, rows=6)
        show(self._table, False)
        self._blocks = pd.DataFrame()
        self._within: tuple[str, Collection[str] | None] = "", None
        self.widget = box("onnxlab-stack onnxlab-result", self._summary, self._table)

    def update(self, result: Result) -> None:
        if self._result is None or result.run is not self._result.run:
            self._tried, self._profile, self._summary.value = False, None, ""
            show(self._table, False)
            self._viewer.offer("time", None)
        self._result = result

    def work(self, is_open: bool) -> None:
        if self._tried or self._result is None or not (is_open or self._viewer.colouring == "time"):
            return
        result = self._result
        options = {name: each for name, each in self._runs.options(result.chosen).items() if name in _OPTIONS}
        progress.report("Timing both models")
        try:
            found = profile(result.a, result.b, **options)
        except OnnxLabError as error:
            self._tried = True
            self._summary.say(problem(error, "Not timed", "warn"))
            return
        self._tried, self._profile = True, found
        self._blocks, order = _ranked(found)
        how = " and ".join(_how(letter, options.get(f"runtime_{letter.lower()}")) for letter in "AB")
        remark = html.muted(f"{how}. {order * (len(self._blocks) > 0)}")
        self._summary.value = html.join(
            as_html(describe(found)[:1]), html.table(found.summary.set_axis(["A", "B"])), remark
        )
        self._list()
        self._viewer.offer("time", self._figures(found.nodes))

    def restrict(self, name: str, keys: Collection[str] | None) -> None:
        self._within = name, keys
        if self._profile is not None:
            self._list()

    def release(self) -> None:
        self._result = self._profile = None

    def code(self) -> Code:
        if self._profile is None or self._result is None:
            return Code()
        subject = self._result.subject.with_variables(self._variables)
        feeding = {name: code for name, code in subject.options.items() if name in _OPTIONS}
        return Code((f"timing = {replace(subject, options=feeding).call('profile')}",), ("timing",))

    def _list(self) -> None:
        blocks, (name, keys) = self._blocks, self._within
        self._table.fill(without_blanks(blocks.drop(columns="depth")))
        inside = None if keys is None else self._viewer.places.map.blocks_within(keys)
        self._table.restrict(name, None if inside is None else blocks.index[blocks.block.isin(inside)])
        show(self._table, len(blocks) > 0)

    def _open_block(self, row: int) -> None:
        if (block := str(self._blocks.block[row])) in self._viewer.places.map.blocks:
            self._viewer.map.open_block(block)

    def _figures(self, nodes: pd.DataFrame) -> Figures:
        sides: list[dict[str, float]] = []
        for side in "ab":
            times: dict[str, float] = {}
            sides.append(times)
            for name, ms in zip(nodes[f"output_{side}"], nodes[f"ms_{side}"].fillna(0), strict=True):
                names = (name, None) if side == "a" else (None, name)
                place = self._viewer.places.of_tensor("", *names)
                if place and place.on_map:
                    times[place.on_map] = times.get(place.on_map, 0) + ms
        return Figures([times for times in sides if any(times.values())] or [{}], sum, _milliseconds)


def _milliseconds(value: float) -> str:
    return f"{number(value)} ms"


def _how(letter: str, given: object) -> str:
    runtime = as_runtime(given) or Runtime("all")
    if runtime.engine == "onnxruntime":
        return f"{letter} ran at optimization “{runtime.optimization}”"
    return f"{letter} ran on {runtime.engine if isinstance(runtime.engine, str) else 'your function'}"


def _ranked(found: Profile) -> tuple[pd.DataFrame, str]:
    """The blocks, and in which order they are. A change that noise explains is neither ranked nor given."""
    blocks = found.blocks[~found.blocks.block.isin(["", UNPLACED])]
    blocks = blocks.loc[blocks[["ms_a", "ms_b"]].max(axis=1).sort_values(ascending=False).index]
    if blocks.ms_a.isna().all() or blocks.ms_b.isna().all():
        return blocks, "Only ONNX Runtime times single nodes, so the blocks cannot be compared."
    change = (blocks.ms_b - blocks.ms_a).where(lambda change: change.abs() > found.noise_ms)
    if change.isna().all():
        return blocks, "No block's time is known to have changed, so the slowest come first."
    blocks = blocks.assign(change_ms=change).sort_values("change_ms", key=abs, ascending=False, kind="stable")
    return blocks, f"The largest changes come first. Below {_milliseconds(found.noise_ms)} they are noise."
