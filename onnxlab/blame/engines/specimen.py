"""A specimen is a small pair of models with a feed. Running it on its two runtimes shows a fault, or none."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from onnxlab.errors import RunError
from onnxlab.graph import Model
from onnxlab.graph.analysis import precision
from onnxlab.metrics import elements, failing, measure, typical
from onnxlab.metrics.rounding import coarsest
from onnxlab.runners import Crash, ModelRunner, Run, Timeout, Unavailable
from onnxlab.runners.process.worker import Worker

Result = dict[str, Any] | RunError  # the outputs by name, or why there are none

_FADED = 30  # A fault that has shrunk this many times may be rounding that was amplified.


class Fault(NamedTuple):
    """How two results differ."""

    kind: Literal["values", "shape", "type", "a fails", "b fails"]
    output: str = ""
    size: float = math.inf  # the relative L2 error
    cause: str = ""  # of a failure, without the names and numbers that shrinking changes

    def is_like(self, other: "Fault | None") -> bool:
        """Whether `other` is still this fault, and no new one that shrinking has brought in."""
        if other is None or (other.kind, other.cause) != (self.kind, self.cause):
            return False
        return other.size >= min(self.size, 1) / _FADED

    def may_come_from(self, other: "Fault | None") -> bool:
        """Whether `other`, in a part of the model, may lead to this. A wrong shape makes later nodes fail."""
        if other is None or other.kind.endswith("fails"):
            return other is not None and other.kind == self.kind
        return other.size >= min(self.size, 1) / _FADED


@dataclass(frozen=True)
class Specimen:
    """Both runs take the same feed, and name their outputs alike. Their `outputs` are not used."""

    a: Run
    b: Run

    @property
    def is_one_model(self) -> bool:
        return self.a.model is self.b.model

    def rtol(self, output: str) -> float:
        floats = precision.floats(self.a.model, output) | precision.floats(self.b.model, output)
        return coarsest(floats or ["float32"]).rtol

    def observe(self, worker: Worker, expected: Fault | None = None) -> Fault | None:
        """Many candidates for an `expected` fault are invalid, so the side that should run goes first."""
        if expected and expected.kind == "a fails":
            b = result_of(worker, self.b)
            return None if isinstance(b, RunError) else self.fault(result_of(worker, self.a), b)
        a = result_of(worker, self.a)
        return None if expected and isinstance(a, RunError) else self.fault(a, result_of(worker, self.b))

    def fault(self, a: Result, b: Result) -> Fault | None:
        """None if the results agree, or if neither side runs."""
        if isinstance(a, RunError):
            return None if isinstance(b, RunError) else Fault("a fails", cause=_gist(a))
        if isinstance(b, RunError):
            return Fault("b fails", cause=_gist(b))
        faults = (difference(name, a[name], b[name], self.rtol(name)) for name in a)
        return max(filter(None, faults), key=lambda fault: fault.size, default=None)


def result_of(worker: Worker, run: Run) -> Result:
    try:
        with ModelRunner(worker, run.model, run.runtime) as runner:
            return runner.run(run.feed)
    except (Timeout, Unavailable):
        raise
    except RunError as error:
        return error


def difference(name: str, a: Any, b: Any, rtol: float) -> Fault | None:
    """By the plain element test, which a script without onnxlab can repeat."""
    gap = measure(a, b)
    if gap.problem:
        return Fault("shape" if gap.problem == "shape" else "type", name)
    if gap.rounding or not failing(elements.flatten(a)[1], elements.flatten(b)[1], atol(a, rtol), rtol).size:
        return None
    return Fault("values", name, gap.badness)


def atol(a: Any, rtol: float) -> float:
    row = elements.flatten(a)[1]
    return rtol * typical(row) if elements.kind(row.dtype) == "float" else 0.0


def on_both(model: Model, feed: Mapping[str, Any], like: Specimen) -> Specimen:
    """One model on the runtimes of another specimen."""
    return Specimen(*(Run(model, run.runtime, dict(feed), {}) for run in (like.a, like.b)))


def _gist(error: RunError) -> str:
    return (
        "crash"
        if isinstance(error, Crash)
        else re.sub(r"""'[^']*'|"[^"]*"|[^A-Za-z]""", "", str(error))[:120]
    )
