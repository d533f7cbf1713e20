"""Tell whether a side's optimized run departs from its unoptimized run by enough to matter."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from onnxlab.blame.case import Case
from onnxlab.blame.layer import Layer
from onnxlab.errors import RunError
from onnxlab.graph.ports import Port
from onnxlab.metrics import Gap, measure
from onnxlab.runners import ModelRunner, Run, Runtime, Timeout, retry_after_crash
from onnxlab.runners.pool import borrow

Letter = Literal["a", "b"]


class _Output(NamedTuple):
    """How far apart the two sides are in one output, beyond rounding."""

    port: Port
    judged: float
    unoptimized: float
    eps: float  # of the narrowest float type that its layer computes in


class Slack(NamedTuple):
    """How far an output may be from its unoptimized value, and still count as restored."""

    error: float  # Where the sides differ anyway, as quantized ones do, later layers amplify any rounding.
    eps: float


@dataclass(frozen=True)
class Departure:
    """One side whose optimizers make much of the error."""

    letter: Letter
    run: Run  # as it was judged
    unoptimized: Mapping[str, Any]  # its outputs with the optimizers off
    slack: Mapping[str, Slack]  # for each output that departs
    timeout: float | None

    @property
    def is_only_cause(self) -> bool:
        """Whether the two sides agree in these outputs without optimizers."""
        return not any(slack.error for slack in self.slack.values())

    def is_gone_with(self, runtime: Runtime) -> bool:
        """Whether the model gives its unoptimized outputs under these settings."""
        outputs = _run_again(self.run._replace(runtime=runtime), self.timeout)
        return all(
            _error(measure(self.unoptimized[name], outputs.get(name), slack.eps)) <= slack.error
            for name, slack in self.slack.items()
        )


def departures(case: Case, layers: Sequence[Layer]) -> Iterator[Departure]:
    """The sides that optimizing brings further from each other. `layers` were measured without optimizers.

    They show how far apart the unoptimized outputs are, so innocent optimizers cost no run.
    """
    sides: dict[Letter, Run] = {"a": case.a, "b": case.b}
    # Independent errors add up as squares, so beyond this bound the optimizers make most of the error.
    worse = [each for each in _outputs(case, layers) if each.judged > math.sqrt(2) * each.unoptimized]
    for letter, run in sides.items():
        if (
            worse
            and run.is_optimized
            and run.runtime.is_built_in
            and (found := _departure(letter, run, worse, case.timeout))
        ):
            yield found


def _outputs(case: Case, layers: Sequence[Layer]) -> Iterator[_Output]:
    by_name = {layer.piece.pair.name_b: layer for layer in layers}
    for port in case.outputs:
        if port.a and (layer := by_name.get(port.b or "")):
            a, b = case.a.outputs.get(port.a), case.b.outputs.get(layer.piece.pair.name_b)
            judged = _error(measure(a, b, layer.piece.eps)) if case.a.outputs and case.b.outputs else math.inf
            yield _Output(port, judged, _error(layer.measurement.accumulated), layer.piece.eps)


def _departure(letter: Letter, run: Run, worse: Sequence[_Output], timeout: float | None) -> Departure | None:
    unoptimized, slack = _run_again(run.unoptimized(), timeout), {}
    for output in worse:
        if (name := getattr(output.port, letter)) in unoptimized:
            moved = _error(measure(unoptimized[name], run.outputs.get(name), output.eps))
            # The two sides together moved by 1 - 1/√2 of the error at least, so one moved by half of that.
            if moved >= output.judged / 8:
                slack[name] = Slack(min(moved, 1) / 2 if output.unoptimized else 0, output.eps)
    return Departure(letter, run, unoptimized, slack, timeout) if slack else None


def _error(gap: Gap | None) -> float:
    return math.inf if gap is None else 0 if gap.rounding else gap.badness


def _run_again(run: Run, timeout: float | None) -> dict[str, Any]:
    """The outputs, or none if the model fails."""
    with borrow(timeout) as worker, ModelRunner(worker, run.model, run.runtime) as runner:
        try:
            return retry_after_crash(lambda: runner.run(run.feed))
        except Timeout:
            raise
        except RunError:
            return {}
