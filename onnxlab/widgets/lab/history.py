"""The rules applied to a model so far."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnxlab.errors import RewriteError
from onnxlab.graph import Graph, Model, as_model
from onnxlab.patterns import Rewrite
from onnxlab.wording import count

_LARGEST_COPY = 2**30  # bytes; a larger model is not copied to save it from being overwritten


class Step(NamedTuple):
    """One change to the model."""

    rule: str | None  # None for an upgrade of the opset
    code: str  # Python that takes `graph` past this step, and leaves the old one in `before`
    before: Model
    result: Rewrite | None


class History:
    """The model that was opened, the steps since, and the model that they lead to."""

    def __init__(self, model: Model) -> None:
        self.opened = self.model = model
        self.steps: list[Step] = []
        self.source_replaced = False
        self._final = 0  # so many steps cannot be undone

    @property
    def can_undo(self) -> bool:
        return len(self.steps) > self._final

    def apply(self, rule: str, result: Rewrite) -> None:
        if not result.count:
            raise RewriteError("The rule replaces nothing, so there is nothing to apply.")
        step = Step(
            rule, f"before, graph = graph, onnxlab.rewrite(graph, {rule!r}).graph", self.model, result
        )
        self.steps, self.model = [*self.steps, step], as_model(result.graph)

    def upgrade(self, opset: int) -> None:
        graph = Graph(self.model)
        graph.upgrade_opset(opset)
        step = Step(
            None,
            f"before, graph = graph, onnxlab.Graph(graph)\ngraph.upgrade_opset({opset})",
            self.model,
            None,
        )
        self.steps, self.model = [*self.steps, step], as_model(graph)

    @property
    def done(self) -> str:
        """Such as "2 rules applied"."""
        rules = sum(step.rule is not None for step in self.steps)
        upgraded = f" and the opset raised to {self.model.opsets['']}" if rules < len(self.steps) else ""
        return f"{count(rules, 'rule')} applied{upgraded}"

    def undo(self) -> None:
        if not self.can_undo:
            raise RewriteError("There is nothing to undo.")
        self.steps, self.model = self.steps[:-1], self.steps[-1].before

    def save(self, target: Path) -> None:
        """Earlier models read their weights from the source. Those that the checks need are copied."""
        needed = dict.fromkeys([self.opened, *(step.before for step in self.steps[-1:])])
        copies = {model: _copy(model) for model in needed if _reads(model, target)}
        graph = Graph(self.model)
        graph.save(target)
        if as_model(graph) is not self.model or copies:
            self.model, self._final, self.source_replaced = as_model(graph), len(self.steps), True
            self.opened = copies.get(self.opened, self.opened)
            self.steps = [step._replace(before=copies.get(step.before, step.before)) for step in self.steps]


def _reads(model: Model, file: Path) -> bool:
    return any(place.location == os.path.realpath(file) for place in model.files)


def _copy(model: Model) -> Model:
    if model.size > _LARGEST_COPY or model.is_stale():
        return model
    copy = as_model(model.to_proto())
    return Model(
        copy.proto, replace(model.origin, originals=copy.origin.originals, spills=copy.origin.spills)
    )
