"""`Repair`: the mended model, what it cost, and the trade-off on the way."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from statistics import median
from typing import TYPE_CHECKING

import pandas as pd

from onnxlab import progress
from onnxlab.comparing import Comparison
from onnxlab.comparing.report import tone
from onnxlab.comparing.subject import Subject
from onnxlab.errors import OptionError, RunError
from onnxlab.graph import Graph, Model
from onnxlab.profiling.measuring import whole_runs
from onnxlab.repairing.evaluator import Choice, Point
from onnxlab.repairing.parts import Part
from onnxlab.runners import Run
from onnxlab.runners.pool import borrow
from onnxlab.verdict.options import DEFAULT_TIMEOUT
from onnxlab.views import naming, report
from onnxlab.views.report import Picture, Reported, Section, Sentence, Table
from onnxlab.views.tables import frame
from onnxlab.wording import count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESTORED = {**dict.fromkeys(("name_a", "node_a", "op", "block"), "string"), "bytes": "int64", "how": "string"}
TIMES = {"model": "string", "median_ms": "float64", "file_bytes": "int64"}
STEPS = {"restored": "int64", "bytes": "int64", "figure": "float64", "passes": "bool"}
_TIMED_RUNS = 7
_VISIBLE = 0.02  # of the way from B to the mended model, which a step must gain to be worth a row


@dataclass(frozen=True)
class RepairRecord:
    """Where the search ended. The last of `points` is the mended model."""

    points: list[Point]
    restored: list[Part]
    is_all_of_a: bool
    stopped: str  # why the search ended early, if it did
    seconds: float
    is_for_given_inputs: bool
    searched_rows: int
    held_rows: int
    row_name: str  # what a row of the data is called
    subject: Subject
    timed: Callable[[], tuple[Run, Run]]  # A and B on one sample


def price(point: Point) -> tuple[int, int]:
    """Nobody would pick a model for the few bytes that it saves by lacking some Q/DQ nodes."""
    return max(point.added_bytes, 0), len(point.choice)


def trade_off(points: Mapping[Choice, Point], final: Choice) -> list[Point]:
    """B itself, each cheaper mixture that does better than all before it, and the final one."""
    last, found = points[final], [points[Choice()]]
    way = found[0].assessment.excess - last.assessment.excess
    least = _VISIBLE * way if math.isfinite(way) else 0
    for point in sorted(points.values(), key=price):
        is_between = last.assessment.excess < point.assessment.excess < found[-1].assessment.excess - least
        if is_between and price(point) < price(last):
            found.append(point)
    return [*found, last] if final else found[:1]


def _by_piece(parts: Iterable[Part]) -> dict[str, list[Part]]:
    """A piece that is restored may also have a new range for its result, which is not worth a mention."""
    found: dict[str, list[Part]] = {}
    for part in parts:
        found.setdefault(part.name, []).append(part)
    return {name: [part for part in own if part.is_restored] or own for name, own in found.items()}


def steps_table(points: Sequence[Point]) -> pd.DataFrame:
    rows = (
        (len(_by_piece(each.choice)), each.added_bytes, _figure(points, each), each.assessment.passed)
        for each in points
    )
    return frame(rows, STEPS)


def _figure(points: Sequence[Point], point: Point) -> float:
    """Of several tests, the one that B misses most is followed all the way, so that the steps compare."""
    return point.assessment.figures.get(points[0].assessment.name, math.nan)


class Repair(Reported):
    """B with some layers quantized anew, or restored from A.

    It is true only if a fresh comparison of that model matches. Made by `repair`.
    """

    def __init__(
        self, outcome: RepairRecord, graft: Callable[[Choice], Model], compare: Callable[[], Comparison]
    ) -> None:
        self._outcome, self._graft, self._compare = outcome, graft, compare

    def __bool__(self) -> bool:
        outcome = self._outcome
        is_missed = outcome.held_rows and not outcome.points[-1].assessment.passed
        return not (outcome.stopped or is_missed) and bool(self.comparison)

    @cached_property
    def graph(self) -> Graph:
        """The mended model, with B's inputs and outputs. `graph.save(path)` writes it."""
        return self.at(-1)

    @cached_property
    def comparison(self) -> Comparison:
        """A against the mended model, run afresh: on the rows that were held out, or on a new seed."""
        return self._compare()

    @property
    def restored(self) -> pd.DataFrame:
        """A row per piece that was changed, with the bytes that this adds and `how` it was done."""
        rows = []
        for name, parts in _by_piece(self._outcome.restored).items():
            layer, how = parts[-1].layer, ", ".join(dict.fromkeys(part.how for part in parts))
            cost = sum(part.cost for part in parts)
            rows.append((name, layer.a.node, layer.a.op or layer.b.op, layer.block, cost, how))
        return frame(rows, RESTORED)

    @property
    def steps(self) -> pd.DataFrame:
        """The trade-off from B to the mended model: pieces `restored`, `bytes` added, and the `figure`."""
        return steps_table(self._outcome.points)

    @cached_property
    def times(self) -> pd.DataFrame:
        """A, B and the mended model, timed in turns on one sample. The first use runs them."""
        (a, b), mended = self._outcome.timed(), self._graft(self._outcome.points[-1].choice)
        runs = {"A": a, "B": b, "mended": b._replace(model=mended)}
        try:
            with progress.shown(), borrow(DEFAULT_TIMEOUT) as worker:
                medians = map(median, whole_runs(worker, list(runs.values()), _TIMED_RUNS))
        except RunError:  # B's fault may be that it does not run.
            medians = map(float, [math.nan] * len(runs))
        sizes = a.model.size, b.model.size, b.model.size + self._outcome.points[-1].added_bytes
        return frame(zip(runs, medians, sizes, strict=True), TIMES)

    @property
    def stopped_after(self) -> float | None:
        """The seconds after which an interrupt or the time limit ended the search; None if neither did."""
        return math.ceil(10 * self._outcome.seconds) / 10 if self._outcome.stopped else None

    @property
    def target(self) -> str:
        """The name of the figure in `steps`, such as rel_l2 or top1."""
        return self._outcome.points[0].assessment.name

    @property
    def nodes_to_exclude(self) -> list[str]:
        """A's nodes in the changed pieces, as ONNX Runtime's quantizer and float16 converter take them.

        A Gemm is also listed as `NAME_MatMul`, since `quantize_dynamic` renames it before it looks.
        """
        nodes = [node for part in self._outcome.restored for node in part.nodes]
        bodies = [scope for node in nodes for body in node.bodies.values() for scope in body.walk()]
        nodes += [node for scope in bodies for node in scope.nodes]
        if unnamed := [node for node in nodes if not node.name]:
            warnings.warn(
                f"The {unnamed[0].op} node that makes {unnamed[0].id!r} has no name, and the quantizer "
                "excludes nodes by name. Name A's nodes, and repair again.",
                stacklevel=2,
            )
        names = [node.name for node in nodes if node.name]
        renamed = [f"{node.name}_MatMul" for node in nodes if node.name and node.op == "Gemm"]
        return list(dict.fromkeys([*names, *renamed]))

    @property
    def reason(self) -> str:
        """What was changed and how the mended model does, in a few sentences."""
        outcome, last = self._outcome, self._outcome.points[-1]
        change = f"{'adds' if last.added_bytes >= 0 else 'saves'} {naming.file_size(abs(last.added_bytes))}"
        done = f"{self._deeds()}, which {change},"
        subject = done if outcome.restored else "B itself"
        figure = _figure(outcome.points, last)
        searched = f"{self.target} is {figure:.6g}"
        if outcome.stopped:
            best = f"{subject} is the best so far"
            return f"The search {outcome.stopped}. {best}, with {self.target} at {figure:.6g}."
        if not self.comparison and outcome.held_rows and last.assessment.passed:
            lead = f"{subject} misses the target on rows that the search has not seen."
        elif not self:
            lead = f"No mixture of the two meets the target. {subject} comes closest."
        elif not outcome.restored:
            lead = "B meets the target as it is."
        elif outcome.is_all_of_a:
            lead = f"Only all of A meets the target. That {change}."
        else:
            lead = f"{done} meets the target."
        if outcome.held_rows:
            scope = (
                f"That is on the {count(outcome.held_rows, outcome.row_name)} held out; on the "
                f"{outcome.searched_rows:,} that the search used, {searched}."
            )
        else:
            scope = (
                "These figures are for the given data."
                if outcome.is_for_given_inputs
                else "That was on a new seed."
            )
        return " ".join([lead, self.comparison.reason, scope, *self._speed()])

    def _deeds(self) -> str:
        restored = sum(part.is_restored for part in self._outcome.restored)
        anew = len(self.restored) - restored
        deeds = [f"quantizing {count(anew, 'piece')} anew"] if anew else []
        deeds += [f"restoring {count(restored, 'piece')} of A"] if restored else []
        text = " and ".join(deeds)
        return text[:1].upper() + text[1:]

    def _speed(self) -> Iterator[str]:
        if self._outcome.restored and self.times.median_ms.notna().all():
            a, b, mended = (
                f"{each:.3g} ms" if each < 1000 else f"{each:,.0f} ms" for each in self.times.median_ms
            )
            yield f"A run takes {mended}, against {b} for B and {a} for A."

    def at(self, step: int) -> Graph:
        """The model at one row of `steps`.

        Args:
            step: The row's number. 0 is B itself, and -1 is the mended model.

        Raises:
            OptionError: There is no such row.

        Example:
            >>> mended.at(2).save("smaller.onnx")
        """
        points = self._outcome.points
        if not (isinstance(step, Integral) and -len(points) <= step < len(points)):
            raise OptionError(f"There is no step {step!r}. Give a row of steps, from 0 to {len(points) - 1}.")
        return Graph(self._graft(points[step].choice).also_made_from(self._outcome.subject.files))

    def plot(self) -> "Figure":
        """The target's figure against the bytes added, with each row of `steps` numbered."""
        from onnxlab.views.trade_off import trade_off_plot

        return trade_off_plot(self.steps, self.target)

    def _describe(self, full: bool) -> Iterator[report.Part]:
        if self:
            yield Sentence("Repaired", self.reason, tone(self.comparison))
        else:
            yield Sentence("Not repaired", self.reason, "warn" if self._outcome.stopped else "bad")
        if pieces := len(self.restored):
            steps = self.steps.rename(columns={"figure": self.target})
            plot = Picture(self.plot, f"{self.target} against the bytes added")
            yield Section("Trade-off", [plot, Table(steps, len(steps))])
            yield Section(f"Changed pieces ({pieces:,})", [Table(self.restored, rows_in_full=pieces)])

    def _title(self) -> str:
        return f"Repair of {self._outcome.subject.title}"

    def _closing(self) -> Iterator[report.Part]:
        yield self._outcome.subject.with_options(time_limit=self.stopped_after).reproduction("repair")
