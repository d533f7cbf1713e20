"""The members of a `Comparison` that look inside the models."""

import os
from collections.abc import Callable
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from onnxlab.alignment.tensors.proposal import propose
from onnxlab.blame import impact, repro
from onnxlab.blame.case import Case
from onnxlab.blame.engines.specification import with_specification
from onnxlab.blame.engines.together import with_hidden_fault
from onnxlab.blame.investigation import Blame, investigate
from onnxlab.blame.optimizers.attribution import with_optimizers
from onnxlab.blame.torch_modules import modules
from onnxlab.comparing import layer_tables
from onnxlab.comparing.impact_metrics import ImpactMetrics
from onnxlab.comparing.subject import Subject
from onnxlab.errors import OptionError, RunError
from onnxlab.metrics import elements
from onnxlab.wording import quoted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UNFINISHED = "Layers need a run that finishes. Raise timeout, or feed smaller inputs."


class Inquiry:
    """Blame, done on first use. It depends on no tolerance, so rejudged comparisons can share it.

    `find` gives the case, which may take runs. Where there is none, `why` is the message that says so.
    `differs` is False where the referee found that rounding explains all.
    """

    def __init__(self, find: Callable[[], Case] | None, why: str = _UNFINISHED, differs: bool = True) -> None:
        self._differs = differs
        self._find, self._why = find, why
        self.found: Blame | None = None
        self._impacts: dict[object, list[impact.Impact]] = {}

    @cached_property
    def case(self) -> Case:
        if self._find is None:
            raise RunError(self._why)
        return self._find()

    @property
    def notes(self) -> list[str]:
        return [*self.case.notes, *self.found.notes] if self.found else []

    def blame(self) -> Blame:
        if self.found is None:
            case = self.case
            layers = modules.investigate(case) if case.a.function else investigate(case, propose)
            found = with_optimizers(layers, case, propose)
            if not case.a.function and case.a.runtime != case.b.runtime:
                is_other_engine = not (case.a.runtime.is_usual and case.b.runtime.is_usual)
                if self._differs and is_other_engine and not any(each.fusion for each in found.culprits):
                    found = with_hidden_fault(found, case)
                found = with_specification(found)
            self.found = found
        return self.found

    def impacts(self, output: str, metrics: ImpactMetrics) -> list[impact.Impact]:
        key = output, *metrics.outputs, *(goal.metric for goal in metrics.goals)
        if key not in self._impacts:
            scoring = impact.Scoring(metrics.outputs, metrics.figures) if metrics.goals else None
            self._impacts[key] = impact.measure(self.blame().culprits, output, scoring)
        return self._impacts[key]


class LayerMembers:
    """The half of `Comparison` that answers "which node is at fault?"."""

    __slots__ = ("_inquiry",)
    _inquiry: Inquiry
    _subject: Subject

    @property
    def has_layers(self) -> bool:
        """Whether `layers` has been computed, so that reading it costs no run."""
        return self._inquiry.found is not None

    @property
    def layers(self) -> pd.DataFrame:
        """A row per paired tensor, in graph order. The first use runs both models again."""
        return layer_tables.layers(self._inquiry.blame().layers, self._inquiry.case.step)

    @property
    def culprits(self) -> pd.DataFrame:
        """The layers that add error of their own, worst first. Each tensor is in it once."""
        return layer_tables.layers(self._inquiry.blame().culprits, self._inquiry.case.step)

    def impact(self, top: int | None = 10, output: str | None = None) -> pd.DataFrame:
        """Measure every culprit's harm: the error of one output when that layer alone is taken from B.

        They are ranked by the required metrics, each of which adds a column, or else by `rel_l2`.

        Args:
            top: How many of the most harmful culprits to return; None for all.
            output: The output to rank them on, by either model's name. By default it is the one that a
                requirement is about, or else the first that differs.

        Raises:
            OptionError: `top` is no count, or `output` is not one of the outputs that were compared.

        Example:
            >>> compare("model.onnx", "int8.onnx").impact(top=5)[["node_a", "rel_l2"]]
        """
        if top is not None and not (isinstance(top, Integral) and top >= 0):
            raise OptionError(f"top is {top!r}. Give the number of culprits to return, or None for all.")
        self._need_two_graphs("impact")
        metrics = self._impact_metrics(output)
        name = _ranked_output(self._inquiry.case, metrics.output if output is None else output)
        return layer_tables.impact(self._inquiry.impacts(name, metrics), name, metrics.goals)[:top]

    def tensors(self, name: str) -> tuple[Any, Any]:
        """A layer's value in A and in B. B's is dequantized and put in A's layout, where it has another form.

        Args:
            name: A `name_a` or `name_b` from `layers`.

        Raises:
            OptionError: No layer has that name.
            RunError: A model fails before it makes the tensor.

        Example:
            >>> in_a, in_b = result.tensors(result.culprits.name_a[0])
        """
        layer = self._inquiry.blame().find(name)
        return modules.tensors(layer) if layer.case.a.function else repro.tensors(layer)

    def save_repro(self, name: str, folder: str | os.PathLike[str]) -> Path:
        """Write a layer and its real inputs as `a.onnx`, `b.onnx` and `test_data_set_0/`, and return the
        folder.

        Args:
            name: A `name_a` or `name_b` from `layers`.
            folder: Where to write. An earlier repro in it is replaced unless this comparison read it,
                and nothing else is.

        Raises:
            OptionError: No layer has that name, or the folder cannot be used.

        Example:
            >>> folder = result.save_repro(result.culprits.name_a[0], "repro")
            >>> compare(folder / "a.onnx", folder / "b.onnx", inputs=folder)
        """
        self._need_two_graphs("save_repro")
        return repro.save_repro(self._inquiry.blame().find(name), folder, self._subject.files)

    def plot(self, name: str | None = None) -> "Figure":
        """Accumulated and own error by depth; or one layer's two distributions and their difference.

        Args:
            name: A `name_a` or `name_b` from `layers`; None for the whole model.

        Raises:
            OptionError: No layer has that name, or it holds strings.

        Example:
            >>> result.plot().savefig("errors.png")
        """
        from onnxlab.views import plots

        if name is None:
            return plots.error_by_depth(self.layers, self.culprits)
        a, b = (
            value if hasattr(value, "dtype") else elements.flatten(value)[1] for value in self.tensors(name)
        )
        if "string" in (elements.kind(a.dtype), elements.kind(b.dtype)):
            raise OptionError(f"{name!r} holds strings, which have no distribution. Use tensors({name!r}).")
        return plots.distributions(a, b, name)

    def _impact_metrics(self, output: str | None) -> ImpactMetrics:
        raise NotImplementedError

    def _need_two_graphs(self, call: str) -> None:
        if self._inquiry.case.a.function:
            raise OptionError(
                f"{call} needs two ONNX graphs, and A is a torch module. Use culprits and tensors."
            )


def _ranked_output(case: Case, wanted: str | None) -> str:
    """A's name of the output that the user means."""
    if wanted is None:
        return impact.first_differing(case)
    shared = {port.a: port.b for port in case.outputs if port.a and port.b}
    if name := wanted if wanted in shared else next((a for a, b in shared.items() if b == wanted), None):
        return name
    raise OptionError(f"output is {wanted!r}, which was not compared. Use {quoted(list(shared))}.")
