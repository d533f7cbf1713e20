"""The record of one run."""

from dataclasses import replace
from typing import Any, NamedTuple

from onnxlab.graph import Model
from onnxlab.runners.settings import Runtime


class Run(NamedTuple):
    """One model on one sample: all that is needed to run it again."""

    model: Model
    runtime: Runtime
    feed: dict[str, Any]
    outputs: dict[str, Any]  # empty if it failed
    function: Any = None  # its runner, if this side is a Python function; `model` then lends a signature

    @property
    def is_optimized(self) -> bool:
        return self.function is None and self.runtime.optimization != "none"

    def unoptimized(self) -> "Run":
        """The same run with the optimizers off. `outputs` stay those that were judged."""
        return self._replace(runtime=replace(self.runtime, optimization="none"))
