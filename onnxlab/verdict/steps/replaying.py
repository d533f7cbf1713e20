"""Run a sample's sequence again after the verdict: for blame, and to let B choose its own tokens."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from onnxlab import progress
from onnxlab.errors import RunError
from onnxlab.metrics.choices import Choices
from onnxlab.runners import Crash, ModelRunner, Timeout
from onnxlab.runners.pool import borrow
from onnxlab.runners.process.worker import Worker
from onnxlab.verdict.execution.seeding import Seeder
from onnxlab.verdict.pair import Side
from onnxlab.verdict.records import Evidence
from onnxlab.verdict.steps import sequences, stepping
from onnxlab.verdict.steps.driver import driving
from onnxlab.verdict.steps.sequences import Generation, Stream


class Replay(NamedTuple):
    """The evidence, and the models as they ran. Each is loaded on first use."""

    evidence: Evidence
    worker: Worker
    stack: ExitStack
    loaded: dict[str, ModelRunner]

    def runner(self, side: Side, number: int) -> ModelRunner | None:
        """For one sample, whose number seeds the random operators. None for a function."""
        if not side.is_onnx:
            return None
        seeder = Seeder(self.evidence.pair)
        if seeder.draws or side.letter not in self.loaded:
            runner = ModelRunner(
                self.worker, seeder.model(side, number), side.runtime, reusable=not seeder.draws
            )
            self.loaded[side.letter] = self.stack.enter_context(runner)
        return self.loaded[side.letter]

    def tokens_of_b(self, number: int) -> list[list[int]]:
        """What B generates on its own, for each row. It ends where B fails."""
        generation, side = sequence_of(self.evidence, number, with_tokens=False), self.evidence.pair.b
        assert isinstance(generation, Generation)
        with driving(generation, side, self.worker, self.runner(side, number)) as driver:
            while generation.has(step := driver.steps_taken):
                progress.report(f"Letting B generate on its own, sample {number}", step, generation.count)
                try:
                    generation.choose(step, "B", driver.step([generation.decoder("B").logits]))
                except (Crash, Timeout):
                    raise
                except RunError:
                    break
        return generation.rows_of_tokens()

    def choices_along_b(self, number: int) -> list[tuple[Choices, ...]]:
        """Both sides' choices at each step, when both are fed B's tokens."""
        generation, found = sequence_of(self.evidence, number, with_tokens=False), []
        made = stepping.lockstep(generation, (), self.worker, lambda side: self.runner(side, number), "B")
        for step, each in enumerate(made):
            progress.report("Letting B generate on its own", step, generation.count)
            found.append(stepping.choices_at(generation, step, each))
        return found


@contextmanager
def replay(evidence: Evidence) -> Iterator[Replay]:
    with borrow(evidence.pair.options.timeout) as worker, ExitStack() as stack:
        yield Replay(evidence, worker, stack, {})


def sequence_of(evidence: Evidence, number: int, with_tokens: bool = True) -> Generation | Stream:
    """A sample's sequence. `with_tokens`, a generation goes on with those that A chose."""
    sample, trial = evidence.samples[number], evidence.trials.get(number)
    if trial and trial.length is not None:
        sequence = sequences.of(evidence.pair, trial.feed, trial.length, sample.rows)
    else:
        sequence = Generation(evidence.pair, evidence.prompts[number], int(evidence.pair.options.steps or 0))
    if with_tokens and isinstance(sequence, Generation) and sample.tokens is not None:
        for step, tokens in enumerate(sample.tokens.T):
            sequence.append(step, tokens)
    return sequence
