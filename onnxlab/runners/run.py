"""The record of one run."""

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
