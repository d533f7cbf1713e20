"""From the step that goes wrong to the call in which the error is made.

The sequence is run again, and at each step B is handed A's state. What is wrong then is that step's own
error: in the outputs, or in the state that it hands on. If the wrong step makes little of its error itself,
it was handed bad state, and the fault lies where the state's own error sets in.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from onnxlab import progress
from onnxlab.errors import RunError
from onnxlab.graph.ops import types
from onnxlab.inputs.feeds import Feed
from onnxlab.metrics.gap import Gap, measure_quickly
from onnxlab.metrics.rounding import coarsest
from onnxlab.runners import Crash, ModelRunner, Timeout
from onnxlab.runners.function import FunctionRunner
from onnxlab.runners.process import state
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict.pair import Letter, Pair
from onnxlab.verdict.records import Evidence, Outputs, Sample
from onnxlab.verdict.steps.driver import FunctionDriver, ModelDriver
from onnxlab.verdict.steps.replaying import replay, sequence_of
from onnxlab.verdict.steps.sequences import Generation, Stream

_JUMP = 4  # An error that is this many times all earlier ones has a new cause.
_NEGLIGIBLE = 1e-3  # of the largest error


class Traced(NamedTuple):
    """The call that blame should look into, with all that each side is fed and makes there."""

    step: int
    feed: Feed
    a: Outputs
    b: Outputs
    note: str
    function: FunctionRunner | None = None  # that stands in for A, as it takes this feed


class _OwnError(NamedTuple):
    step: int
    outputs: float
    state: float


def trace(evidence: Evidence, number: int, wrong: int, stays: bool) -> Traced:
    """With `stays`, an error that step `wrong` makes itself is not followed back to its onset."""
    pair, sequence = evidence.pair, sequence_of(evidence, number)
    choices = evidence.samples[number].steps[wrong].choices
    pads_alike = len({each.decoder.pads_right for each in pair.interfaces if each.decoder}) < 2
    if isinstance(sequence, Generation) and sequence.text.is_padded and not pads_alike:
        # Their caches would hold the padding in different places.
        sequence = sequence.alone(max(choices, key=lambda each: each.kl).row if choices else 0)
    with replay(evidence) as again:
        runners = {side.letter: runner for side in pair.sides if (runner := again.runner(side, number))}
        tracer = _Tracer(sequence, again.worker, runners)
        if pair.has_two_graphs and all(each.links for each in pair.interfaces):
            return tracer.through_state(evidence.samples[number], wrong, stays)
        return tracer.at_once(wrong)


def first_calls(
    sequence: Generation | Stream, worker: Worker, runners: dict[Letter, ModelRunner], steps: int
) -> Iterator[Feed]:
    """All that each model is fed in the last call of each of the first steps."""
    with ExitStack() as stack:
        drivers = {
            letter: stack.enter_context(ModelDriver(sequence, letter, worker, runner))
            for letter, runner in runners.items()
        }
        for _ in range(steps):
            feeds: dict[Letter, Outputs] = {"A": {}, "B": {}}
            for letter, driver in drivers.items():
                for call in driver.next_calls():
                    feeds[letter] = call.feed | driver.state()
                    driver.run(call, [])
            yield sequence.first._replace(a=feeds["A"], b=feeds["B"])


class _Tracer:
    def __init__(
        self, sequence: Generation | Stream, worker: Worker, runners: dict[Letter, ModelRunner]
    ) -> None:
        self._sequence, self._worker, self._runners = sequence, worker, runners
        self._pair = pair = sequence.pair
        self._singly = any(each.decoder and each.decoder.reads_singly for each in pair.interfaces)
        self._names = _shared_state(pair)
        floats = (
            name for side in pair.sides for output in side.model.main.outputs for name in side.floats(output)
        )
        self._eps = coarsest(floats).eps

    def through_state(self, sample: Sample, wrong: int, stays: bool) -> Traced:
        seen = [
            max(each.gap.badness for each in step.readings.values()) for step in sample.steps[: wrong + 1]
        ]
        errors = list(self._own_errors(wrong)) if self._names else []
        last = {each.step: each.outputs for each in errors}
        # If A's state only makes B worse, the two mean different things by it.
        if not errors or (all(last[step] > _JUMP * seen[step] for step in list(last)[1:] or [0]) and wrong):
            note = f"B cannot take A's state, so blame looks into step {wrong} with each side's own."
            return self._call(wrong, None, note, shares_state=False)
        if (
            last[wrong] < seen[wrong] / 2
            and (place := _onset([each.state for each in errors[:-1]])) is not None
        ):
            step = errors[place].step
            note = f"Step {wrong} goes wrong because it is handed state that step {step} spoiled."
        else:
            place = None if stays else _onset([each.outputs for each in errors])
            step = wrong if place is None else errors[place].step
            note = f"The error of step {wrong} sets in at step {step}." if step != wrong else ""
        how = f"Blame looks into step {step}" + ", where both sides are handed A's state" * bool(step)
        return self._call(step, place, f"{note} {how}.".strip())

    def at_once(self, step: int) -> Traced:
        """Tensors have counterparts only if both sides read the same, so both read all of the sequence."""
        feeds, made, function = {}, {}, None
        for side in self._pair.sides:
            (call,) = self._sequence.calls(side.letter, step, has_state=False)
            feeds[side.letter] = call.feed | self._sequence.first_state(side.letter)
            if side.is_onnx:
                made[side.letter] = self._whole(side.letter, feeds[side.letter])
            else:
                driver = FunctionDriver(self._sequence, side.letter, side.stand_in)  # type: ignore[arg-type]
                made[side.letter] = driver.run(call._replace(last=None), side.model.main.outputs)
                function = driver.runner
                feeds[side.letter] = {name: feeds[side.letter][name] for name in function.signature.inputs}
        note = f"Blame looks into step {step}."
        if step:
            note = (
                f"The two sides share no state, so for blame both read all up to step {step} at once. If "
                "that shows no culprit, the fault lies in how state is kept or read, for which check() of a "
                "decoder names the node."
            )
        return Traced(
            step,
            self._sequence.first._replace(a=feeds["A"], b=feeds["B"]),
            made["A"],
            made["B"],
            note,
            function,
        )

    @contextmanager
    def _drivers(self) -> Iterator[tuple[ModelDriver, ModelDriver]]:
        with (
            ModelDriver(self._sequence, "A", self._worker, self._runners["A"], self._singly) as a,
            ModelDriver(self._sequence, "B", self._worker, self._runners["B"], self._singly) as b,
        ):
            yield a, b

    def _own_errors(self, last_step: int) -> Iterator[_OwnError]:
        """One for each call."""
        ports = [(port.a, port.b) for port in self._pair.results or self._pair.outputs if port.a and port.b]
        names = {name: own for name, (own, _) in self._names.items()}
        with self._drivers() as (a, b):
            for step in range(last_step + 1):
                progress.report("Following the fault back", step, last_step + 1)
                for call_a, call_b in zip(a.next_calls(), b.next_calls(), strict=True):
                    try:
                        in_a = a.run(call_a, [name for name, _ in ports])
                        in_b = b.run(call_b, [name for _, name in ports])
                    except (Crash, Timeout):
                        raise
                    except RunError:
                        yield from (_OwnError(each, math.inf, 0) for each in range(step, last_step + 1))
                        return
                    in_a, in_b, _ = self._sequence.judged(step, in_a, in_b)
                    outputs = [
                        measure_quickly(in_a[name_a], in_b[name_b], self._eps) for name_a, name_b in ports
                    ]
                    handed_on = self._worker.call(state.gaps, a.group, b.group, names, self._eps)
                    yield _OwnError(step, _largest(outputs), _largest(handed_on))
                    self._worker.call(state.hand_over, a.group, b.group, self._names)

    def _call(self, step: int, place: int | None, note: str, shares_state: bool = True) -> Traced:
        """The call at `place` among all calls, or else the last one of `step`."""
        with self._drivers() as (a, b):
            calls = (
                each for _ in range(step + 1) for each in zip(a.next_calls(), b.next_calls(), strict=True)
            )
            call_a, call_b = next(calls)
            taken = 0
            while taken != place and (following := next(calls, None)):
                progress.report("Running up to the step", taken)
                a.run(call_a, [])
                if not shares_state:
                    b.run(call_b, [])
                (call_a, call_b), taken = following, taken + 1
            state_a, state_b = a.state(), b.state()
        if shares_state and taken:
            state_b = {own: state_a[name].astype(dtype) for name, (own, dtype) in self._names.items()}
        feed = self._sequence.first._replace(a=call_a.feed | state_a, b=call_b.feed | state_b)
        return Traced(step, feed, self._whole("A", feed.a), self._whole("B", feed.b), note)

    def _whole(self, letter: Letter, feed: Outputs) -> Outputs:
        """All outputs of one call; none if it fails, which blame then traces to a node."""
        try:
            return self._runners[letter].run(feed)
        except Timeout:
            raise
        except RunError:
            return {}


def _shared_state(pair: Pair) -> dict[str, tuple[str, np.dtype]]:
    """B's name and type for each tensor of A's state. It is empty unless all of it corresponds."""
    in_a, in_b = ({link.input: link for link in each.links} for each in pair.interfaces)
    links = [(in_a[port.a], in_b[port.b]) for port in pair.inputs if port.a in in_a and port.b in in_b]
    if not len(links) == len(in_a) == len(in_b) or any(
        types.shapes_clash(a.shape, b.shape) for a, b in links
    ):
        return {}
    return {a.input: (b.input, b.dtype) for a, b in links}


def _largest(gaps: Sequence[Gap]) -> float:
    return max((gap.badness for gap in gaps if not gap.rounding), default=0.0)


def _onset(errors: Sequence[float]) -> int | None:
    """Where an error sets in: after a clean start, or else at its last jump. None if there is no error."""
    finite = max((error for error in errors if error < math.inf), default=0)
    jumps, highest = [], 0.0
    for place, error in enumerate(errors):
        if error > _JUMP * highest and error > _NEGLIGIBLE * finite:
            jumps.append(place)
        highest = max(highest, error)
    return (jumps[0] or jumps[-1]) if jumps else None
