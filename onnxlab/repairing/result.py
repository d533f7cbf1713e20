"""`Repair`: the mended model, what it cost, and the trade-off on the way."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING

import pandas as pd

from onnxlab.comparing import Comparison
from onnxlab.comparing.subject import Subject
from onnxlab.errors import OptionError
from onnxlab.graph import Graph, Model
from onnxlab.repairing.evaluator import Choice, Point
from onnxlab.repairing.parts import Part
from onnxlab.views import naming, report
from onnxlab.views.report import Picture, Reported, Section, Sentence, Table
from onnxlab.views.tables import frame
from onnxlab.wording import count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESTORED = {**dict.fromkeys(("name_a", "node_a", "op", "block"), "string"), "bytes": "int64"}
STEPS = {"restored": "int64", "bytes": "int64", "figure": "float64", "passes": "bool"}


@dataclass(frozen=True)
class RepairRecord:
    """Where the search ended. The last of `points` is the mended model."""

    points: list[Point]
    restored: list[Part]
    is_all_of_a: bool
    stopped: str  # why the search ended early, if it did
    is_for_given_inputs: bool
    subject: Subject


def trade_off(points: Mapping[Choice, Point], final: Choice) -> list[Point]:
    """B itself, each cheaper mixture that does better than all before it, and the final one."""
    last, found = points[final], [points[Choice()]]
    for point in sorted(points.values(), key=lambda point: (point.added_bytes, len(point.choice))):
        is_cheaper = (point.added_bytes, len(point.choice)) < (last.added_bytes, len(last.choice))
        if (
            is_cheaper
            and not point.assessment.passed
            and point.assessment.excess < found[-1].assessment.excess
        ):
            found.append(point)
    return [*found, last] if final else found[:1]


def steps_table(points: Sequence[Point]) -> pd.DataFrame:
    rows = (
        (len(each.choice), each.added_bytes, each.assessment.figure, each.assessment.passed)
        for each in points
    )
    return frame(rows, STEPS)


class Repair(Reported):
    """B with some pieces of A.

    It is true only if a fresh comparison of that model matches. Made by `repair`.
    """

    def __init__(
        self, outcome: RepairRecord, graft: Callable[[Choice], Model], compare: Callable[[], Comparison]
    ) -> None:
        self._outcome, self._graft, self._compare = outcome, graft, compare

    def __bool__(self) -> bool:
        return not self._outcome.stopped and bool(self.comparison)

    @cached_property
    def graph(self) -> Graph:
        """The mended model, with B's inputs and outputs. `graph.save(path)` writes it."""
        return self.at(-1)

    @cached_property
    def comparison(self) -> Comparison:
        """A against the mended model, run afresh. Generated inputs come from a seed that is new."""
        return self._compare()

    @property
    def restored(self) -> pd.DataFrame:
        """A row per piece taken from A, with the bytes that its weights add."""
        labels = ((part, part.layer.a) for part in self._outcome.restored)
        return frame(
            (
                (part.name, label.node, label.op or part.layer.b.op, part.layer.block, part.cost)
                for part, label in labels
            ),
            RESTORED,
        )

    @property
    def steps(self) -> pd.DataFrame:
        """The trade-off from B to the mended model: pieces `restored`, `bytes` added, and the `figure`."""
        return steps_table(self._outcome.points)

    @property
    def target(self) -> str:
        """The name of the figure in `steps`, such as rel_l2 or top1."""
        return self._outcome.points[0].assessment.name

    @property
    def nodes_to_exclude(self) -> list[str]:
        """The names of A's restored nodes, as ONNX Runtime's quantizer and float16 converter take them.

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
        """What was restored and how the mended model does, in a sentence or two."""
        outcome, last = self._outcome, self._outcome.points[-1]
        change = f"{'adds' if last.added_bytes >= 0 else 'saves'} {naming.file_size(abs(last.added_bytes))}"
        done = f"Restoring {count(len(outcome.restored), 'piece')} of A, which {change},"
        if outcome.stopped:
            best = f"{done} is the best so far" if outcome.restored else "B itself is the best so far"
            return (
                f"The search {outcome.stopped}. {best}, with {self.target} at {last.assessment.figure:.3g}."
            )
        if not self.comparison:
            closest = done if outcome.restored else "B itself"
            lead = f"No mixture of the two meets the target. {closest} comes closest."
        elif not outcome.restored:
            lead = "B meets the target as it is."
        elif outcome.is_all_of_a:
            lead = f"Only all of A meets the target. That {change}."
        else:
            lead = f"{done} meets the target."
        scope = (
            "These figures are for the given data."
            if outcome.is_for_given_inputs
            else "That was on a new seed."
        )
        return f"{lead} {self.comparison.reason} {scope}"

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
            yield Sentence("Repaired", self.reason, "good")
        else:
            yield Sentence("Not repaired", self.reason, "warn" if self._outcome.stopped else "bad")
        if pieces := len(self._outcome.restored):
            steps = self.steps.rename(columns={"figure": self.target})
            plot = Picture(self.plot, f"{self.target} against the bytes added")
            yield Section("Trade-off", [plot, Table(steps, len(steps))])
            yield Section(f"Restored ({pieces:,})", [Table(self.restored, rows_in_full=pieces)])

    def _title(self) -> str:
        return f"Repair of {self._outcome.subject.title}"

    def _closing(self) -> Iterator[report.Part]:
        yield self._outcome.subject.reproduction("repair")
