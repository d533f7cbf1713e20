"""The rules applied to a model so far."""

import os
from pathlib import Path
from typing import NamedTuple

from onnxlab.errors import OptionError, RewriteError
from onnxlab.graph import Graph, Model, as_model
from onnxlab.patterns import Rewrite


class Step(NamedTuple):
    rule: str
    before: Model
    result: Rewrite


class History:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.steps: list[Step] = []
        self._final = 0  # so many steps cannot be undone
        self._claimed: set[Path] = set()

    @property
    def last(self) -> Step | None:
        """The step that `undo` would take back."""
        steps = self.steps
        return steps[-1] if len(steps) > self._final else None

    def apply(self, rule: str, result: Rewrite) -> None:
        if not result.count:
            raise RewriteError("The rule replaces nothing, so there is nothing to apply.")
        self.steps, self.model = [*self.steps, Step(rule, self.model, result)], as_model(result.graph)

    def undo(self) -> None:
        if not (last := self.last):
            raise RewriteError("There is nothing to undo.")
        self.steps, self.model = self.steps[:-1], last.before

    def save(self, path: str | os.PathLike[str]) -> None:
        graph = Graph(self.model)
        graph.save(path)
        if as_model(graph) is not self.model:  # the earlier models' weights were in the file just replaced
            self.model, self._final = as_model(graph), len(self.steps)

    def claim(self, path: str) -> None:
        """One stray click must not replace a file."""
        if not path.strip():
            raise OptionError("Type the path to save the model to.")
        target = Path(path).expanduser().absolute()
        known, self._claimed = target in self._claimed, self._claimed | {target}
        if target.is_file() and not known:
            raise OptionError(f"{path} exists. Save again to replace it, or choose another path.")
