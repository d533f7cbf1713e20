"""What was found about one property."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from onnxlab.comparing import Comparison, compare
from onnxlab.graph import Model, Node


class Skipped(Exception):
    """A property does not apply. The message says why."""


@dataclass
class Experiment:
    """The arguments of the comparison behind a finding. It runs on first use."""

    a: Model
    b: Model | Callable[..., Any]
    options: Mapping[str, Any]

    @cached_property
    def comparison(self) -> Comparison:
        return compare(self.a, self.b, **self.options)

    def effect(self) -> str:
        """How far the worst output is off. Where there is more to say, the verdict's sentence says it."""
        outputs = self.comparison.outputs
        measured = outputs[(outputs.status == "mismatch") & (outputs.max_abs > 0)]
        if measured.empty or "differs" in list(self.comparison.edges.status):
            reason = self.comparison.reason.rstrip(".")
            return reason[:1].lower() + reason[1:] if reason[1:2].islower() else reason
        worst = measured.sort_values("rel_l2").iloc[-1]
        return f"{worst.name_a!r} changes by up to {worst.max_abs:.3g} (rel_l2 {worst.rel_l2:.2g})"


class Finding(NamedTuple):
    """A row of `findings`, and what lies behind it."""

    status: Literal["holds", "fails", "risk", "skipped"]
    detail: str
    node: str = ""
    experiment: Experiment | None = None
    keep_float32: Sequence[str] = ()
    has_warning: bool = False  # It holds, but its comparison has reservations.


def holding(detail: str, experiment: Experiment) -> Finding:
    """For a comparison that matched. What qualifies the match qualifies the finding."""
    if reservations := experiment.comparison.reservations:
        detail = f"{detail} But {'; '.join(each.removeprefix('warning: ') for each in reservations)}."
    return Finding("holds", detail, "", experiment, has_warning=bool(reservations))


def name_of(node: Node | None) -> str:
    """A node without a name goes by its first output."""
    return (node.name or node.id) if node else ""


def starting_at(node: Node | None) -> str:
    return f" It starts at this {node.op} node." if node else ""
