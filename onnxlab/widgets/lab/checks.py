"""The lab's two verdicts: on one rule, and on all that was applied."""

from collections.abc import Mapping
from typing import Any

from onnxlab.comparing import Comparison
from onnxlab.graph import Model
from onnxlab.widgets.common.runs import Result, Runs
from onnxlab.widgets.common.verdict import Verdict

Pair = tuple[Model, Model]  # before and after


class Check(Verdict):
    """The verdict on a pair of models, which changes as rules are typed and applied."""

    def __init__(self, runs: Runs) -> None:
        super().__init__()
        self._runs = runs
        self.result: Result | None = None

    @property
    def comparison(self) -> Comparison | None:
        return self.result.comparison if self.result else None

    def update(self, pair: Pair | None, chosen: Mapping[str, Any]) -> None:
        if pair is None or self._runs.known(*pair) is None:
            self.clear()  # Even faded, another rule's verdict would stand under this one's preview.
        if pair:
            self.result = self._runs.result(*pair, chosen)
            self.show(self.result)

    def code(self, variables: Mapping[str, str], a: str, b: str) -> str | None:
        """The call that gives the verdict on show, given code for the two models."""
        return self.subject.with_variables({**variables, "a": a, "b": b}).call() if self.subject else None
