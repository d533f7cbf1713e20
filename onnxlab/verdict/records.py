"""What running two models showed, kept so that any tolerance can judge it later."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from onnxlab.graph.ports import Port
from onnxlab.inputs.dimensions import Choice
from onnxlab.inputs.feeds import Feed
from onnxlab.metrics import Gap
from onnxlab.metrics.choices import Choices
from onnxlab.metrics.detection import Counts
from onnxlab.metrics.frontier import Frontier
from onnxlab.metrics.scores import Votes
from onnxlab.metrics.spread import Spread
from onnxlab.metrics.tally import Tally
from onnxlab.verdict.changes import Body, Changes
from onnxlab.verdict.pair import Letter, Pair
from onnxlab.verdict.steps.recording import Recording
from onnxlab.verdict.steps.sequences import Length

Outputs = dict[str, Any]  # of one model, by name; empty if it failed


class Context(NamedTuple):
    """What reading a sample needs to know besides the outputs."""

    rows: int = 1  # of the batch
    labels: np.ndarray | None = None
    least_typical: Mapping[Port, float] = {}  # An edge may shrink an output to mere rounding.
    lengths: tuple[int, ...] = ()  # the first axis of each input
    padding: np.ndarray | None = None  # true where the user's attention mask holds no token


class Count(NamedTuple):
    """How many elements fail the element test under two tolerances."""

    atol: float
    rtol: float
    failing: int


class Rounding(NamedTuple):
    """The referee's ruling on one output, which is the test in force where the user gives no tolerance."""

    failing: int  # the elements that rounding does not explain; 1 for a shape that it does not explain
    excess: float  # the largest error of a float, as a multiple of its budget
    atol: float  # what a typical element near zero was allowed, or the most that any needed
    explained_by: Literal["", "spread", "ties"] = ""  # what it took beyond the strict test
    is_settled: bool = True  # False if it would have taken runs that the test then in force had no use for


class Flip(NamedTuple):
    """A row of the data for which the models choose different classes."""

    row: int  # of the output, within its sample
    class_a: Any
    class_b: Any
    label: Any


class Answers(NamedTuple):
    """What the built-in metrics found in one output of one sample, beside their figures."""

    unclear: tuple[str, ...] = ()  # the metrics that were measured on it, though it may not be their subject
    votes: Mapping[str, Votes] = {}  # by metric
    classes: int = 0  # how many it has scores for
    task: str = ""  # "detector" or "segmenter", if the outputs look like one's
    wrong: float = 0.0  # the share of the boxes or predictions on which the models part
    together: tuple[str, ...] = ()  # the outputs that hold the detections, with the boxes first
    boxes: tuple[Counts, ...] = ()  # for each image
    spreads: Mapping[str, Spread] = {}  # of A's answers, by metric

    @classmethod
    def joined(cls, steps: Sequence["Answers"]) -> "Answers":
        """Of all the steps of one sample."""
        votes: dict[str, Counter[Any]] = {}
        for metric, found in (entry for each in steps for entry in each.votes.items()):
            votes.setdefault(metric, Counter()).update(dict(found))
        return cls(
            tuple(dict.fromkeys(metric for each in steps for metric in each.unclear)),
            {metric: tuple(totals.items()) for metric, totals in votes.items()},
            max(each.classes for each in steps),
            "detector" if any(each.task == "detector" for each in steps) else "",
            sum(each.wrong for each in steps) / len(steps),
            max(each.together for each in steps),
            tuple(counts for each in steps for counts in each.boxes),
            {
                metric: Spread.joined(each.spreads[metric] for each in steps if metric in each.spreads)
                for metric in {metric for each in steps for metric in each.spreads}
            },
        )


class Reading(NamedTuple):
    """One output in one sample."""

    gap: Gap
    size: int = 0  # how many elements were compared
    typical: float = 0.0  # the reference's median magnitude
    only_nan: bool = False  # on both sides
    blank: bool = False  # the reference holds nothing but zeros, NaN and infinities
    frontier: Frontier | None = None  # of floats that differ
    counted: Count | None = None  # of values that differ, if the first comparison gave tolerances
    tallies: tuple[Tally | None, ...] = ()  # for each metric; None where it does not suit the output
    flips: tuple[Flip, ...] = ()
    rows: int = 0  # of the output, if there are metrics
    rounding: Rounding | None = None  # of values that differ
    answers: Answers = Answers()


class Fed(NamedTuple):
    """One input in one sample, as the `inputs` table shows it."""

    name: str
    dtype: str
    shape: tuple[int, ...] | None
    range: tuple[Any, Any] | None  # the least and the greatest value
    why: str  # where its values came from


class Step(NamedTuple):
    """One step of a sample that is a sequence of calls."""

    readings: dict[Port, Reading]
    choices: tuple[Choices, ...] = ()  # of a decoder, for each row that has not ended


class Sample(NamedTuple):
    """What both models made of one feed. It holds no tensor, so it is cheap to keep and to pickle."""

    number: int
    readings: dict[Port, Reading]
    errors: Mapping[Letter, str]
    timed_out: bool = False
    is_out_of_memory: bool = False
    sizes: str = ""  # of the dynamic dimensions, in words
    fed: tuple[Fed, ...] = ()
    rows: int = 1  # of the batch
    is_added: bool = False  # whether it is a counterexample, and so no part of the data
    edge: str = ""  # for one that the search found: what is unusual about it
    is_unoptimized: bool = False  # whether it ran with the optimizers off, though no `Runtime` said so
    was_run_twice: bool = False  # whether it also ran that way
    overflow: str = ""  # what happens in real float16, if that spoils B's outputs
    visited: frozenset[Body] = frozenset()  # the changed bodies that ran
    notes: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # the name of each row's file, or of the one behind all rows
    seconds: Mapping[Letter, Sequence[float]] = {}  # of the runs since the last sample, among variants
    steps: tuple[Step, ...] = ()  # if it has any, `readings` sums them up, and `errors` are of the last
    tokens: np.ndarray | None = None  # that A generated, in rows

    def first_other_token(self, row: int | None = None) -> tuple[int, Choices] | None:
        """The first step at which B would choose otherwise, in this row or in any."""
        choices = ((number, each) for number, step in enumerate(self.steps) for each in step.choices)
        others = (found for found in choices if found[1].tokens_a[0] != found[1].tokens_b[0])
        return next((found for found in others if row in (None, found[1].row)), None)

    @property
    def shows_nothing(self) -> bool:
        """Both models rejected the inputs, or made only NaN of them. One alone doing so is a finding."""
        return len(self.errors) == 2 or any(reading.only_nan for reading in self.readings.values())


class Trial(NamedTuple):
    """A sample together with its tensors."""

    sample: Sample
    feed: Feed
    a: Outputs
    b: Outputs
    spoilt: Outputs | None = None  # B's outputs in real float16, if an overflow spoils them
    labels: Any = None
    draw: int = 0  # picks the seeds of the random operators
    # The same feed with the optimizers off, or one of its calls in real float16, if they differ only then.
    unoptimized: "Trial | None" = None
    length: Length | None = None  # of a sequence, which starts from `feed`; `a` and `b` are its worst step's
    processed: tuple[Outputs, Outputs] | None = None  # what `postprocess` made of both sides

    @property
    def judged(self) -> tuple[Outputs, Outputs]:
        return self.processed or (self.a, self.spoilt or self.b)


class EdgeCaseResult(NamedTuple):
    """A row of the `edges` table."""

    edge: str
    why: str
    samples: int
    status: str
    detail: str
    when: str = ""  # the edge as a clause, such as "'x' holds NaN"


class SearchResult(NamedTuple):
    """What the search tried."""

    edges: Sequence[EdgeCaseResult] = ()
    untried: Sequence[str] = ()  # the edges for which no samples were left
    visited: frozenset[Body] = frozenset()


class Alone(NamedTuple):
    """What a changed region showed on its own inputs."""

    status: Literal["agrees", "untested", "differs"]
    doubt: str = ""  # why that leaves the verdict open, if it does

    @property
    def weight(self) -> tuple[bool, bool, bool]:
        """Of several results for one region, the heaviest counts."""
        return bool(self.doubt), self.status == "differs", self.status == "agrees"


@dataclass(frozen=True)
class Evidence:
    """Everything that the runs of one comparison showed."""

    pair: Pair
    changes: Changes
    samples: Sequence[Sample]
    trials: Mapping[int, Trial]  # the worst few, by sample number
    outputs: Mapping[int, tuple[Outputs, Outputs]]  # of those, and of as many others as fit into a few MiB
    dimensions: Mapping[str, int]  # the dynamic ones, as in the first sample
    choice: Choice  # how inputs were generated
    notes: Sequence[str] = ()
    notes_on_a_match: Sequence[str] = ()  # which tighter tolerances may make untrue
    caveats: Sequence[str] = ()  # the notes that the verdict's sentence must carry
    search: SearchResult | None = None  # None if there was none
    search_is_due: bool = False  # whether a match would have been followed by a search, or by more of it
    alone: Mapping[int, Alone] = field(default_factory=dict)  # by region number
    repeats: int = 1  # in how many samples each row occurs
    prompts: Recording[Feed] = field(default_factory=Recording)  # of all samples, if they are generations

    @property
    def visited(self) -> frozenset[Body]:
        searched = self.search.visited if self.search else frozenset()
        return searched.union(*(sample.visited for sample in self.samples if sample.visited))
