"""The lab's two verdicts: on one rule, and on all that was applied."""

from collections.abc import Mapping
from typing import Any

from onnxlab.comparing import Comparison
from onnxlab.graph import Model
from onnxlab.views import html
from onnxlab.widgets.common.host import Host
from onnxlab.widgets.common.runs import Result, Runs
from onnxlab.widgets.common.verdict import Verdict

Pair = tuple[Model, Model]  # before and after


class Check(Verdict):
    """The verdict on a pair of models, which changes as rules are typed and applied."""

    def __init__(self, runs: Runs, host: Host) -> None:
        super().__init__()
        self._runs, self._host = runs, host
        self.pair: Pair | None = None
        self.result: Result | None = None

    @property
    def comparison(self) -> Comparison | None:
        return self.result.comparison if self.result else None

    def aim(self, pair: Pair | None) -> None:
        """From now on the verdict is about this pair. That on another goes at once."""
        with self._host.painting:
            if pair != self.pair:
                self.pair, self.result = pair, None
                self.clear()
                if pair:
                    self.banner.say(html.verdict("Not checked", "There is no verdict yet.", "neutral"))

    def update(self, chosen: Mapping[str, Any]) -> None:
        if (pair := self.pair) is None:
            return
        self.result = None
        result = self._runs.result(*pair, chosen)
        with self._host.painting:
            if pair == self.pair:
                self.result = result
                self.show(result)

    def code(self, variables: Mapping[str, str], a: str, b: str) -> str | None:
        """The call that gives the verdict on show, given code for the two models."""
        return self.subject.with_variables({**variables, "a": a, "b": b}).call() if self.subject else None
