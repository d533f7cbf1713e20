"""What an executor is asked to run."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from onnxlab.inputs.feeds import Feed
from onnxlab.verdict.pair import Letter, Side
from onnxlab.verdict.records import Context, Outputs
from onnxlab.verdict.steps.sequences import Length

# An `ordinary` sample is also run in real float16, and so is a `candidate` for B on one. On an `edge`, a
# function may raise. For a `glance` at an edge, random operators carry on from the last run, which spares
# loading the models again.
Purpose = Literal["ordinary", "candidate", "edge", "glance"]


class Task(NamedTuple):
    """One sample to run."""

    number: int
    feed: Feed
    context: Context
    draw: int = 0  # picks the seeds of the random operators
    purpose: Purpose = "ordinary"
    known: Mapping[Letter, Outputs] = {}  # the outputs of a side that need not run again
    is_unoptimized: bool = False  # whether to run it with the optimizers off
    is_second_look: bool = False  # whether that is only to confirm that the plain sessions agree
    is_thorough: bool = False  # whether to run it both ways, even if that is not cheap
    length: Length | None = None  # of the sequence that starts from the feed; None for a single call

    @property
    def is_usual(self) -> bool:
        return self.purpose in ("ordinary", "candidate")

    def feed_of(self, side: Side) -> Outputs:
        return self.feed.a if side.letter == "A" else self.feed.b
