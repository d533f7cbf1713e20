"""Tell whether a side's optimized run departs from its unoptimized run by enough to matter."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from onnxlab.blame.case import Case
from onnxlab.blame.layer import Layer
from onnxlab.errors import RunError
from onnxlab.graph.ports import Port
from onnxlab.metrics import measure_output
from onnxlab.runners import ModelRunner, Run, Runtime, Timeout, retry_after_crash
from onnxlab.runners.pool import borrow

Letter = Literal["a", "b"]


@dataclass(frozen=True)
class Departure:
    """One side whose optimizers make much of the error."""

    letter: Letter
    run: Run  # as it failed
    unoptimized: Mapping[str, Any]  # its outputs with the optimizers off
    # For each output that departs, the error from `unoptimized` that is left to amplified rounding.
    slack: Mapping[str, float]
    timeout: float | None

    def is_gone_with(self, runtime: Runtime) -> bool:
        """Whether the model gives its unoptimized outputs under these settings."""
        outputs = _outputs(self.run._replace(runtime=runtime), self.timeout)
        return all(
            _error(self.unoptimized[name], outputs.get(name)) <= slack for name, slack in self.slack.items()
        )


def departures(case: Case, layers: list[Layer]) -> Iterator[Departure]:
    """The sides that optimizing brings further from each other. `layers` were measured without optimizers.

    They show how far apart the unoptimized outputs are, so innocent optimizers cost no run.
    """
    if not (case.a.is_optimized or case.b.is_optimized):
        return
    gaps = {layer.piece.pair.name_b: layer.measurement.accumulated for layer in layers}
    plain = {name: 0 if gap.rounding else gap.badness for name, gap in gaps.items() if gap}
    if case.a.outputs and case.b.outputs:
        errors = {
            port: _error(case.a.outputs.get(port.a), case.b.outputs.get(port.b))
            for port in case.outputs
            if port.a and port.b
        }
    else:
        errors = {port: math.inf for port in case.outputs if port.a and port.b}
    # Independent errors add up as squares, so beyond this bound the optimizers make most of the error.
    worse = {
        port: error for port, error in errors.items() if error > math.sqrt(2) * plain.get(port.b or "", 0)
    }
    agreeing = {port for port in worse if not plain.get(port.b or "")}
    sides: dict[Letter, Run] = {"a": case.a, "b": case.b}
    for letter, run in sides.items():
        if worse and run.is_optimized and (found := _departure(letter, run, worse, agreeing, case.timeout)):
            yield found


def _departure(
    letter: Letter, run: Run, errors: Mapping[Port, float], agreeing: set[Port], timeout: float | None
) -> Departure | None:
    unoptimized, slack = _outputs(run.unoptimized(), timeout), {}
    for port, error in errors.items():
        if (name := getattr(port, letter)) in unoptimized:
            moved = _error(unoptimized[name], run.outputs.get(name))
            # The two sides together moved by 1 - 1/√2 of the error at least, so one moved by half of that.
            if moved >= error / 8:
                slack[name] = 0 if port in agreeing else min(moved, 1) / 2
    return Departure(letter, run, unoptimized, slack, timeout) if slack else None


def _error(wanted: Any, made: Any) -> float:
    gap = measure_output(wanted, made)
    return 0 if gap.rounding else gap.badness


def _outputs(run: Run, timeout: float | None) -> dict[str, Any]:
    """Empty if the model fails."""
    with borrow(timeout) as worker, ModelRunner(worker, run.model, run.runtime) as runner:
        try:
            return retry_after_crash(lambda: runner.run(run.feed))
        except Timeout:
            raise
        except RunError:
            return {}
