"""Run both sides through one sequence, and read each step as a single call is read."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from onnxlab import progress
from onnxlab.errors import RunError
from onnxlab.graph.ports import Port
from onnxlab.metrics import Gap, choices
from onnxlab.metrics.tally import Tally
from onnxlab.runners import Crash, ModelRunner, Timeout
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict import output_stats
from onnxlab.verdict.judging.criteria import Criteria
from onnxlab.verdict.pair import Letter, Side
from onnxlab.verdict.records import Answers, Context, Outputs, Reading, Rounding, Step
from onnxlab.verdict.referee.referee import Referee
from onnxlab.verdict.steps.driver import Driver, ModelDriver, driving
from onnxlab.verdict.steps.sequences import Generation, Stream
from onnxlab.verdict.tasks import postprocess

Runners = Callable[[Side], ModelRunner | None]  # each side's loaded model; None for a function
_UNSETTLED = Rounding(0, math.inf, 0.0, is_settled=False)
_MISSING = Reading(Gap(None, None, problem="missing from A"))


class Made(NamedTuple):
    """What both sides made at one step."""

    a: Outputs
    b: Outputs
    rows: int  # that have not ended
    errors: dict[Letter, RunError]


class Stepped(NamedTuple):
    """A sequence that has been run. `worst` is the step at which the outputs differ most."""

    steps: tuple[Step, ...]
    readings: dict[Port, Reading]  # of all steps together
    worst: Made
    errors: dict[Letter, RunError]


def lockstep(
    sequence: Generation | Stream,
    outputs: Sequence[Port],
    worker: Worker,
    runners: Runners,
    leader: Letter = "A",
) -> Iterator[Made]:
    """Both sides are fed the `leader`'s tokens. The sequence ends at the first step at which one fails."""
    with ExitStack() as stack:
        drivers = {
            side.letter: stack.enter_context(driving(sequence, side, worker, runners(side)))
            for side in sequence.pair.sides
        }
        wanted = {letter: _wanted(sequence, letter, outputs) for letter in drivers}
        for step in itertools.takewhile(sequence.has, itertools.count()):
            made: dict[Letter, Outputs] = {"A": {}, "B": {}}
            errors: dict[Letter, RunError] = {}
            for letter, driver in drivers.items():
                try:
                    made[letter] = driver.step(wanted[letter])
                except RunError as error:
                    errors[letter] = error
                    if isinstance(error, Crash | Timeout):  # The other side's state is gone too.
                        break
            yield Made(*sequence.judged(step, made["A"], made["B"]), errors)
            if errors or not all(name in made[leader] for name in wanted[leader]):
                return
            sequence.choose(step, leader, made[leader])


def _wanted(sequence: Generation | Stream, letter: Letter, outputs: Sequence[Port]) -> list[str]:
    names = [name for port in outputs if (name := port.a if letter == "A" else port.b)]
    logits = [sequence.decoder(letter).logits] if isinstance(sequence, Generation) else []
    return list(dict.fromkeys([*logits, *names]))


def choices_at(sequence: Generation | Stream, step: int, made: Made) -> tuple[choices.Choices, ...]:
    if not isinstance(sequence, Generation):
        return ()
    a, b = made.a.get(sequence.decoder("A").logits), made.b.get(sequence.decoder("B").logits)
    if a is None or b is None or a.shape != b.shape or not a.size:
        return ()
    return tuple(map(choices.of_row, np.flatnonzero(sequence.active(step)).tolist(), a, b))


class Stepper:
    """Reads the sequences of one comparison. State is judged by what it does to the other outputs."""

    def __init__(self, criteria: Criteria, worker: Worker, referee: Referee, has_random_nodes: bool) -> None:
        self._criteria, self._worker, self._referee = criteria, worker, referee
        self._has_random_nodes = has_random_nodes
        pair = criteria.pair
        self._outputs = pair.outputs if pair.options.steps else pair.results
        self._is_ordinary = bool(pair.options.steps)  # Otherwise the sequence is one of the search's.

    def run(self, sequence: Generation | Stream, runners: Runners, label: str) -> Stepped:
        steps, worst, badness = list[Step](), Made({}, {}, 0, {}), -1.0
        with _Shadows(sequence, self._worker, self._outputs) as shadows:
            for number, made in enumerate(lockstep(sequence, self._outputs, self._worker, runners)):
                progress.report(label, number + 1, sequence.count)
                shadows.step = number
                errors = dict(made.errors)
                judged = postprocess.of_both(self._criteria.pair, made.a, made.b, errors, f"step {number}")
                choosing, made = made, Made(*judged, made.rows, errors)
                readings = self._read(made, Context(made.rows, sequence.labels(number)), shadows, badness)
                if steps:  # Without outputs, `postprocess` does not tell what it calls them.
                    readings = {port: readings.get(port, _MISSING) for port in steps[0].readings}
                steps.append(Step(readings, choices_at(sequence, number, choosing)))
                if (here := max((each.gap.badness for each in readings.values()), default=0)) > badness:
                    worst, badness = made, here
                if errors:
                    break
        together = {
            port: _together([step.readings[port] for step in steps], sequence.rows) for port in readings
        }
        return Stepped(tuple(steps), together, worst, made.errors)

    def _read(self, made: Made, context: Context, shadows: "_Shadows", worst: float) -> dict[Port, Reading]:
        every = output_stats.read(self._criteria, made.a, made.b, context)
        readings = (
            every
            if self._criteria.pair.options.postprocess
            else {port: every[port] for port in self._outputs}
        )
        # A model's own random numbers could not be drawn again along the way.
        refereed = {port for port, each in readings.items() if self._criteria.is_refereed(port, each)}
        wanted = () if self._has_random_nodes else refereed
        # Where another test is in force, the referee would take longer over each step than a small model.
        # It still sees each step that is the worst so far, so `rejudge` can tell a fault from an open case.
        ruled = {
            port: each
            for port, each in readings.items()
            if port in refereed or each.gap.rounding or each.gap.badness > worst
        }
        model = self._criteria.pair.a.model
        ruled = self._referee.rule(
            ruled, (made.a, made.b), lambda: model, shadows.run, self._is_ordinary, wanted
        )
        return {
            port: ruled.get(port) or each._replace(rounding=_UNSETTLED) for port, each in readings.items()
        }


class _Shadows(ExitStack):
    """The referee's perturbed runs of A. Each has its own state, in which rounding adds up as it does in B's.

    A run catches up only when it is asked for, so none takes a step twice.
    """

    def __init__(self, sequence: Generation | Stream, worker: Worker, outputs: Sequence[Port]) -> None:
        super().__init__()
        self._sequence, self._worker = sequence, worker
        self._wanted = [port.a for port in outputs if port.a]
        self._drivers: dict[int, Driver] = {}
        self.step = 0

    def run(self, runner: ModelRunner, number: int) -> Outputs:
        if number not in self._drivers:
            self._drivers[number] = self.enter_context(ModelDriver(self._sequence, "A", self._worker, runner))
        driver, outputs = self._drivers[number], {}
        while driver.steps_taken <= self.step:
            outputs = driver.step(self._wanted)
        return self._sequence.judged(self.step, outputs, {})[0]


def _together(readings: Sequence[Reading], rows: int) -> Reading:
    """The worst step's reading, with the metrics of all. The steps of one row are not independent."""
    worst = max(readings, key=lambda each: each.gap.badness)
    tallies = []
    for each_step in itertools.zip_longest(*(reading.tallies for reading in readings)):
        suited = [tally for tally in each_step if tally]
        tallies.append(Tally.joined(suited)._replace(independent=rows) if suited else None)
    starts = itertools.accumulate((reading.rows for reading in readings), initial=0)
    flips = (
        flip._replace(row=start + flip.row)
        for start, reading in zip(starts, readings, strict=False)
        for flip in reading.flips
    )
    return worst._replace(
        tallies=tuple(tallies),
        flips=tuple(flips),
        rows=sum(each.rows for each in readings),
        answers=Answers.joined([each.answers for each in readings]),
    )
