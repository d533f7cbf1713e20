"""The one referee of what rounding is.

What passes a strict test is equal. For the rest, A runs a few times with its rounding perturbed. How far an
element moves in those runs is its budget, and a choice that flips in them is a near tie.
"""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from typing import Any

from onnxlab.errors import OptionError, RunError
from onnxlab.graph import Model
from onnxlab.graph.analysis.flow import Value
from onnxlab.graph.editing import perturbing, tapping
from onnxlab.graph.ops import types
from onnxlab.graph.ports import Port
from onnxlab.metrics.rounding import Spread, float_format
from onnxlab.runners import ModelRunner, Runtime
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict.changes import Changes
from onnxlab.verdict.pair import Pair
from onnxlab.verdict.records import Outputs, Reading, Rounding
from onnxlab.verdict.referee import ties
from onnxlab.verdict.referee.plan import Plan, without_calls
from onnxlab.verdict.tasks import postprocess

# A near tie flips in every other run, so this many leave no doubt even among thousands of them.
_MOST_RUNS = 32
_FEWEST_RUNS = 3
_HOPELESS = 100  # times its budget; more runs widen a spread about threefold

Rerun = Callable[[ModelRunner, int], Outputs]  # gives a perturbed A's outputs, in the run with that number


class Referee:
    """Rules on the samples of one comparison. What it has measured on one spares it runs on the next."""

    def __init__(self, pair: Pair, changes: Changes, worker: Worker, has_random_nodes: bool) -> None:
        self._pair, self._worker, self._has_random_nodes = pair, worker, has_random_nodes
        self._plan = Plan(pair, changes)
        self._slack: dict[Port, float] = {}
        self._has_seen_fault = False
        self._runner: ModelRunner | None = None
        self._may_be_plain = False  # whether the runner allows for an image of one color, as edges have

    def rule(
        self,
        readings: Mapping[Port, Reading],
        outputs: tuple[Outputs, Outputs],
        model: Callable[[], Model],
        run: Rerun,
        is_ordinary: bool,
        wanted: Container[Port],
    ) -> dict[Port, Reading]:
        """The readings with their `rounding`. Only the `wanted` are worth runs, for which `model` gives A."""
        spreads = {
            port: spread for port in readings if (spread := self._spread(port, readings[port], outputs))
        }
        open_ = {
            port: spread
            for port, spread in spreads.items()
            if spread.unexplained()
            and self._may_be_rounding(port, readings[port], is_ordinary, port in wanted)
        }
        measured = {port: spread for port, spread in open_.items() if port in wanted}
        if measured:
            self._measure(measured, model(), run, is_ordinary)
        ruled = dict(readings)
        for port, spread in spreads.items():
            may_jump = port in measured and not self._is_smooth(port)
            failing, atol = spread.unexplained(may_jump), self._slack_of(port) * spread.scale
            ruling = Rounding(
                failing, spread.excess(may_jump), atol, is_settled=port in wanted or port not in open_
            )
            if port in measured and not failing:
                is_tie = self._is_choosing(port) and _jumps(self._pair, port, readings[port])
                ruling = ruling._replace(
                    atol=max(atol, spread.largest_budget), explained_by="ties" if is_tie else "spread"
                )
            ruled[port] = readings[port]._replace(rounding=ruling)
            self._has_seen_fault |= is_ordinary and bool(failing) and ruling.is_settled
        return ruled

    def close(self) -> None:
        if self._runner:
            self._runner.close()

    def _spread(self, port: Port, reading: Reading, outputs: tuple[Outputs, Outputs]) -> Spread | None:
        if reading.gap.equal or reading.gap.problem not in ("", "shape"):
            return None
        a, b = outputs[0][port.a or ""], outputs[1][port.b or ""]
        return Spread(a, b, self._pair.format_of(port, reading.gap), self._slack_of(port), reading.typical)

    def _slack_of(self, port: Port) -> float:
        """Nothing is taken on trust from a narrow type: its budget near zero has to be measured."""
        strict = min(self._pair.format_of(port).rtol, float_format("float32").rtol)
        return max(strict, self._slack.get(port, 0))

    def _may_be_rounding(self, port: Port, reading: Reading, is_ordinary: bool, is_wanted: bool) -> bool:
        gap = reading.gap
        if gap.bits and is_ordinary and (self._has_seen_fault or is_gross(self._pair, port, reading)):
            # Only a near tie can explain that. The first test spares most quantized pairs the plan.
            return ties.has_deciders(self._pair.a.model) and self._is_choosing(port)
        if gap.bits:  # The plan takes an alignment, which a ruling that nobody asked for is not worth.
            return not is_wanted or self._is_moving(port)
        return self._is_choosing(port)

    # What `postprocess` makes may depend on any output, and may itself choose.
    def _is_moving(self, port: Port) -> bool:
        return bool(self._plan.moving) if self._pair.options.postprocess else port in self._plan.moving

    def _is_choosing(self, port: Port) -> bool:
        return self._is_moving(port) if self._pair.options.postprocess else port in self._plan.choosing

    def _is_smooth(self, port: Port) -> bool:
        return not self._pair.options.postprocess and port in self._plan.smooth

    def _measure(self, spreads: dict[Port, Spread], model: Model, run: Rerun, is_ordinary: bool) -> None:
        """If a perturbed A cannot run, nothing is excused, which is the safe side to err on."""
        open_, most = dict(spreads), _MOST_RUNS // 4 if self._has_seen_fault else _MOST_RUNS
        if self._may_be_plain != (may_be_plain := not is_ordinary and bool(self._plan.normed)):
            self.close()
            self._runner, self._may_be_plain = None, may_be_plain
        with suppress(RunError, OptionError):
            for count, outputs in zip(range(1, most + 1), self._runs(model, run), strict=False):
                for port, spread in open_.items():
                    spread.add(outputs.get(port.a or ""))
                open_ = {port: spread for port, spread in open_.items() if self._is_open(port, spread, count)}
                if not open_:
                    break
        for port, spread in spreads.items():
            # Only two graphs show that both sides make the same choices.
            if port in open_ and self._is_choosing(port) and self._pair.has_two_graphs:
                spread.allow_tails()
            if is_ordinary and not self._is_choosing(port):
                self._slack[port] = max(self._slack.get(port, 0), spread.slack)

    def _is_open(self, port: Port, spread: Spread, runs: int) -> bool:
        may_jump = not self._is_smooth(port)
        if not spread.unexplained(may_jump):
            return False
        return (
            runs < _FEWEST_RUNS
            or (may_jump and self._is_choosing(port))
            or spread.excess(may_jump) < _HOPELESS
        )

    def _runs(self, model: Model, run: Rerun) -> Iterator[Outputs]:
        """A model's own random operators would draw other numbers in a second run, so it is loaded anew."""
        for seed in range(_MOST_RUNS):
            if self._runner is None or self._has_random_nodes:
                self.close()
                self._runner = self._perturbed(without_calls(model), seed)
            yield postprocess.judged(self._pair, "A", run(self._runner, seed))

    def _perturbed(self, model: Model, seed: int) -> ModelRunner:
        side = self._pair.a if self._pair.a.is_onnx else self._pair.b
        runtime = Runtime(custom_op_libraries=side.runtime.custom_op_libraries, threads=side.runtime.threads)
        unknown = [name for name in model.main.producers if not types.element_type(model.type_of(name))]
        asked: Mapping[str, Any] = {}
        if unknown:  # onnx's inference stops at the runtime's own operators.
            with ModelRunner(self._worker, tapping.tap(model, unknown), runtime, lean=True) as runner:
                asked = runner.output_types()

        def element_type(value: Value) -> int:
            scope, name = value
            return types.element_type(
                asked.get(name) if scope is model.main and name in asked else model.type_of(name, scope)
            )

        proto = perturbing.perturbed(model, self._plan.noise(model, self._may_be_plain), element_type, seed)
        return ModelRunner(self._worker, proto, runtime)


def is_gross(pair: Pair, port: Port, reading: Reading) -> bool:
    """Whether an output has, as a whole, lost half of the digits that even float16 has."""
    eps = max(pair.format_of(port, reading.gap).eps, float_format("float16").eps)
    return not reading.gap.rel_l2 <= math.sqrt(eps)


def _jumps(pair: Pair, port: Port, reading: Reading) -> bool:
    """Whether an output differs by more than any smooth error: in a class, a shape, or half of its digits."""
    gap = reading.gap
    return not gap.bits or gap.max_abs > math.sqrt(pair.format_of(port, gap).eps) * reading.typical
