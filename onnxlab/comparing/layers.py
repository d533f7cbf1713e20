"""The members of a `Comparison` that look inside the models."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from onnxlab.blame.case import Case
from onnxlab.blame.investigation import Blame
from onnxlab.blame.repro import save_repro
from onnxlab.comparing import layer_tables
from onnxlab.errors import OptionError, RunError
from onnxlab.metrics import elements

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Inquiry:
    """Blame, done on first use. It depends on no tolerance, so rejudged comparisons can share it."""

    def __init__(self, case: Case | None) -> None:
        self.case = case
        self.found: Blame | None = None

    def blame(self) -> Blame:
        if self.case is None:
            raise RunError("Layers need a run that finishes. Raise timeout, or feed smaller inputs.")
        self.found = self.found or Blame(self.case)
        return self.found

    @property
    def notes(self) -> list[str]:
        return self.found.notes if self.found else []


class LayerMembers:
    """The half of `Comparison` that answers "which node is at fault?"."""

    __slots__ = ("_inquiry",)
    _inquiry: Inquiry

    @property
    def has_layers(self) -> bool:
        """Whether `layers` has been computed, so that reading it costs no run."""
        return self._inquiry.found is not None

    @property
    def layers(self) -> pd.DataFrame:
        """A row per paired tensor, in graph order. The first use runs both models again."""
        return layer_tables.layers(self._inquiry.blame().layers)

    @property
    def culprits(self) -> pd.DataFrame:
        """The layers that add error of their own, worst first."""
        return layer_tables.layers(self._inquiry.blame().culprits)

    def impact(self, top: int = 10) -> pd.DataFrame:
        """For the top culprits: the worst output's error when that layer alone is taken from B."""
        if not isinstance(top, int) or top < 0:
            raise OptionError(f"top is {top!r}. Give the number of culprits to measure.")
        return layer_tables.impact(list(self._inquiry.blame().impacts(top)))

    def tensors(self, name: str) -> tuple[Any, Any]:
        """A layer's value in A and in B."""
        blame = self._inquiry.blame()
        return blame.tensors(blame.find(name))

    def save_repro(self, name: str, folder: str | os.PathLike[str]) -> Path:
        """Write a layer and its real inputs as `a.onnx`, `b.onnx` and `test_data_set_0/` in a folder."""
        blame = self._inquiry.blame()
        return save_repro(blame, blame.find(name), blame.case.inputs, folder)

    def plot(self, name: str | None = None) -> "Figure":
        """Accumulated and own error by depth; or one layer's two distributions and their difference."""
        from onnxlab.views import plots

        if name is None:
            return plots.error_by_depth(self.layers, self.culprits)
        a, b = (
            value if hasattr(value, "dtype") else elements.flatten(value)[1] for value in self.tensors(name)
        )
        if "string" in (elements.kind(a.dtype), elements.kind(b.dtype)):
            raise OptionError(f"{name!r} holds strings, which have no distribution. Use tensors({name!r}).")
        return plots.distributions(a, b, name)
