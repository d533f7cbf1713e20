"""The result of `compare`."""

import os
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from onnxlab.blame.case import Case
from onnxlab.comparing import drawing, report, tables
from onnxlab.comparing.coverage import Coverage
from onnxlab.comparing.impact_metrics import ImpactMetrics
from onnxlab.comparing.layers import Inquiry, LayerMembers
from onnxlab.comparing.steps import FreeRuns, StepMembers
from onnxlab.comparing.subject import Subject
from onnxlab.errors import OptionError
from onnxlab.inputs.feeds import Feed
from onnxlab.inputs.sources.data import Inputs
from onnxlab.runners import Run
from onnxlab.verdict.execution.seeding import Seeder
from onnxlab.verdict.judging import requirements
from onnxlab.verdict.judging.criteria import UNMEASURED, Criteria
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.judging.notes import notes
from onnxlab.verdict.judging.reason import reason, reservations
from onnxlab.verdict.options import Tolerances
from onnxlab.verdict.pipeline import feed_again
from onnxlab.verdict.records import Evidence, Sample
from onnxlab.verdict.steps import tracing
from onnxlab.verdict.worst_samples import wrong_answers
from onnxlab.views.report import (
    Part,
    Reported,
)
from onnxlab.wording import plain, quoted

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Place(NamedTuple):
    """Where blame starts."""

    sample: int
    step: int | None = None
    is_chosen: bool = False  # whether the user chose the step, and not the test in force


class Comparison(LayerMembers, StepMembers, Reported):
    """Whether two models compute the same. It is true only on a match. Made by `compare`."""

    __slots__ = ("_blamed", "_coverage", "_evidence", "_free_runs", "_inquiries", "_judge", "_subject")

    def __init__(
        self,
        evidence: Evidence,
        criteria: Criteria,
        subject: Subject,
        inquiries: dict[_Place, Inquiry] | None = None,
        free_runs: FreeRuns | None = None,
        blamed: _Place | None = None,
    ) -> None:
        self._evidence, self._subject, self._judge = evidence, subject, Judge(evidence, criteria)
        # Blame depends on where it looks and on no tolerance, so rejudged comparisons share it.
        self._inquiries = {} if inquiries is None else inquiries
        self._free_runs = free_runs or FreeRuns()
        self._coverage = Coverage(self._judge, lambda: self._inquiry.blame())
        self._blamed = blamed or self._worst_kept()
        if self._blamed not in self._inquiries:
            self._inquiries[self._blamed] = _inquiry(evidence, self._blamed)
        self._inquiry = self._inquiries[self._blamed]

    def __reduce__(self) -> tuple[Any, ...]:
        # Blame is done again on use.
        return Comparison, (
            self._evidence,
            self._judge.criteria,
            self._subject,
            None,
            self._free_runs,
            self._blamed,
        )

    def __bool__(self) -> bool:
        return self.verdict == "match"

    @property
    def verdict(self) -> str:
        """One of "match", "mismatch" and "inconclusive"."""
        return self._judge.verdict

    @property
    def reason(self) -> str:
        """The verdict's grounds, in one sentence."""
        return reason(self._judge)

    @property
    def reservations(self) -> list[str]:
        """The clauses of `reason` that qualify a match, such as that a changed region never ran."""
        return reservations(self._judge)

    @property
    def is_provisional(self) -> bool:
        """Whether these tolerances, from `rejudge`, call for runs that only a new `compare` makes."""
        is_unsearched = self.verdict == "match" and self._evidence.search_is_due
        return is_unsearched or any(each.detail == UNMEASURED for each in self._judge.outputs)

    @property
    def subject(self) -> Subject:
        """What was compared, and with which options."""
        return self._subject

    @property
    def worst_sample(self) -> int:
        """The number of the worst sample by the test in force, which `reason` names and blame looks into."""
        return self._judge.worst.sample.number if self._judge.worst else 0

    @property
    def outputs(self) -> pd.DataFrame:
        """A row per output, with the figures of its worst sample."""
        return tables.outputs(self._judge.outputs)

    @property
    def worst_figures(self) -> pd.DataFrame:
        """As `outputs`, but each figure is the worst of any sample. Reports and views show this."""
        return tables.worst_figures(self._judge)

    @property
    def samples(self) -> pd.DataFrame:
        """A row per sample and output, with a column for each metric."""
        return tables.samples(self._judge.findings, self._evidence.pair.options.metrics)

    @property
    def inputs(self) -> pd.DataFrame:
        """What was fed: a row per sample and input."""
        return tables.inputs(self._evidence)

    @property
    def dims(self) -> dict[str, int]:
        """The size of each dynamic dimension in the first sample."""
        return dict(self._evidence.dimensions)

    @property
    def tolerances(self) -> pd.DataFrame:
        """A row per output, with the tolerances in force for its worst sample.

        `atol` and `rtol` are 0 for exact types, and missing where another test has replaced them.
        """
        return tables.tolerances(self._judge)

    @property
    def edges(self) -> pd.DataFrame:
        """A row per kind of unusual input that the search tried. It is empty if there was no search."""
        return tables.edges(self._evidence)

    @property
    def coverage(self) -> pd.DataFrame:
        """A row per changed region: whether it `differs`, `agrees`, or is `unreached` because it never ran.

        `alone` says what it does on inputs of its own. The first use may run blame and those tests.

        Raises:
            OptionError: One side is no ONNX model.
        """
        if not self._evidence.pair.has_two_graphs:
            raise OptionError("coverage needs two graphs, but one side is no ONNX model. See edges.")
        return self._coverage.table()

    @property
    def scores(self) -> pd.DataFrame:
        """A row per output and metric: the mean over all rows, its 95% interval, and the worst figure."""
        return tables.scores(self._judge)

    @property
    def flipped(self) -> pd.DataFrame:
        """The rows for which the models choose different classes, if a metric is about classes."""
        return tables.flipped(self._judge.findings)

    @property
    def boxes(self) -> pd.DataFrame:
        """A row per image, if `boxes` is a metric: how many boxes B has `kept` and `lost`, and has `new`."""
        return tables.boxes(self._judge.findings)

    @property
    def notes(self) -> list[str]:
        """Assumptions, and what was not compared. Notes on `layers` join once those are computed."""
        found = list(notes(self._judge))
        if self._blamed.sample != self.worst_sample and self._blamed.step is None:
            blamed = self._blamed.sample
            found.append(f"Blame looks into sample {blamed}, since sample {self.worst_sample} was not kept.")
        elif self.has_layers and len(self._evidence.samples) > 1:
            which = ", the least alike" * (self._blamed.sample == self.worst_sample)
            found.append(f"Blame looks into sample {self._blamed.sample}{which}.")
        return [plain(note) for note in (*found, *self._inquiry.notes)]

    def feed(self, sample: int | None = None, inputs: Inputs | None = None) -> dict[str, Any]:
        """The arrays that were fed for a sample, by A's input names.

        Args:
            sample: Its number. By default it is the one that `reason` names.
            inputs: The data that was compared. Only the worst few samples are kept; others are read from it.

        Raises:
            OptionError: There is no such sample, or it was not kept and is not in `inputs`.

        Example:
            >>> session.run(None, result.feed())  # shows the difference in plain ONNX Runtime
            >>> compare(a, b, inputs=result.feed(7)).culprits  # blames another sample
        """
        number, evidence = self._sample(sample).number, self._evidence
        if number in evidence.trials:
            feed: Feed | None = evidence.trials[number].feed
        else:
            is_generated = all(fed.why != "given" for fed in evidence.samples[number].fed)
            feed = (
                feed_again(evidence, number, inputs)
                if is_generated or inputs is not None or evidence.prompts
                else None
            )
        if feed is None:
            raise OptionError(_how_to_get(evidence, number, has_tried=inputs is not None))
        return {port.name: deepcopy(value) for port, value in feed.values().items()}

    @property
    def can_draw(self) -> bool:
        """Whether a metric has found boxes or masks, which `draw` shows."""
        return any(drawing.can_draw(trial.sample) for trial in self._evidence.trials.values())

    def draw(self, sample: int | None = None) -> "Figure":
        """Both models' boxes on a sample's worst image; or both masks, and where they part.

        Args:
            sample: Its number. By default it is the one on which the models part most.

        Raises:
            OptionError: No metric has found boxes or masks, or that sample was not kept.

        Example:
            >>> compare(a, b, inputs="photos", preprocess=load, require="boxes >= 0.9").draw()
        """
        trials = {
            number: each for number, each in self._evidence.trials.items() if drawing.can_draw(each.sample)
        }
        if not trials:
            raise OptionError(
                "There are no boxes or masks to draw. Compare with the metric 'boxes' or 'iou'."
            )
        if sample is None:
            sample = max(
                trials, key=lambda each: (wrong_answers(trials[each].sample), each == self.worst_sample)
            )
        if sample not in trials:
            raise OptionError(
                f"Only the worst samples are kept ({', '.join(map(str, sorted(trials)))}). Draw one of those."
            )
        return drawing.draw(self._judge.criteria, trials[sample])

    def rejudge(self, **tolerances: Any) -> "Comparison":
        """The same runs under other tolerances. No model is run.

        Args:
            **tolerances: Any of `atol`, `rtol`, `max_rel_l2`, `min_cosine` and `require`, as for `compare`.
                Those that are not given stay, and None restores a default.

        Raises:
            OptionError: Another option is given, or `require` names a metric that was not measured.

        Example:
            >>> compare(model, quantized).rejudge(max_rel_l2=0.1).verdict
        """
        known = [*(field.name for field in fields(Tolerances)), "require"]
        if unknown := [name for name in tolerances if name not in known]:
            raise OptionError(f"rejudge takes {quoted(known)}. To change {unknown[0]!r}, call compare again.")
        old, limits = self._judge.criteria, dict(tolerances)
        required = requirements.parse(limits.pop("require")) if "require" in limits else old.required
        criteria = Criteria(old.pair, replace(old.tolerances, **limits), required)
        if criteria.pair.options.postprocess or any(each.output for each in required):
            Judge(self._evidence, criteria).check_metrics()
        subject = self._subject.with_options(**tolerances)
        return Comparison(self._evidence, criteria, subject, self._inquiries, self._free_runs)

    def at(self, step: int | None = None, sample: int | None = None) -> "Comparison":
        """The same comparison, with blame starting from one step. It still follows bad state back.

        Args:
            step: Its number, from 0. By default it is the sample's first that goes wrong.
            sample: The sample that it belongs to. By default it is the one that `reason` names.

        Raises:
            OptionError: There is no such sample or step.

        Example:
            >>> result.at(23, sample=1).culprits
        """
        chosen = self._sample(sample)
        is_chosen = step is not None
        if step is None:
            step = max(self._judge.criteria.findings(chosen), key=lambda finding: finding.rank).step
        if step is None or step not in range(len(chosen.steps)):
            known = f"They count from 0 to {len(chosen.steps) - 1}" if chosen.steps else "Compare with steps="
            raise OptionError(f"Sample {chosen.number} has no step {step!r}. {known}.")
        place = _Place(chosen.number, int(step), is_chosen)
        return Comparison(
            self._evidence, self._judge.criteria, self._subject, self._inquiries, self._free_runs, place
        )

    def _sample(self, number: int | None) -> Sample:
        samples, number = self._evidence.samples, self.worst_sample if number is None else number
        if number not in range(len(samples)):
            raise OptionError(f"There is no sample {number!r}. They count from 0 to {len(samples) - 1}.")
        return samples[int(number)]

    def _impact_metrics(self, output: str | None) -> ImpactMetrics:
        return ImpactMetrics(self._judge, self._inquiry.case.sample, output)

    def minimize(self, folder: str | os.PathLike[str], keep_weights: bool = False) -> "Comparison":
        """Write the smallest repro that still shows the first culprit's fault, and return its comparison.

        The folder has the models, their inputs, a README for a bug report, and a `repro.py` that needs no
        onnxlab and exits with 1 while the fault shows. It holds none of your names.

        Args:
            folder: Where to write. An earlier repro in it is replaced, and nothing else is.
            keep_weights: Whether it may hold parts of your weights and data. By default they are made up.

        Raises:
            OptionError: The models match, the fault needs `keep_weights`, or the folder cannot be used.
            RunError: No part of the models shows the fault by itself.

        Example:
            >>> compare(model, model, runtime_b="openvino").minimize("report")
        """
        from onnxlab.comparing.minimizing import minimize  # It calls `compare`, which imports this module.

        if self:
            raise OptionError("The models match, so there is no fault to minimize.")
        self._need_two_graphs("minimize")
        return minimize(self._inquiry, folder, keep_weights, self._subject.files)

    def _describe(self, full: bool) -> Iterable[Part]:
        # After a match, the graphs have been aligned already, and no output calls for blame.
        is_free = self._evidence.pair.has_two_graphs and (self.has_layers or self.verdict != "mismatch")
        regions = self._coverage.known() if is_free else None
        return report.parts(self, full, regions, self._describe_steps(full))

    def _title(self) -> str:
        return f"{self._subject.a.name} against {self._subject.b.name}"

    def _closing(self) -> Iterable[Part]:
        return [self._subject.reproduction()]

    def _worst_kept(self) -> _Place:
        """The worst sample. Under other tolerances than the first, its tensors may be gone."""
        trials, worst = self._evidence.trials, self._judge.worst
        if self.worst_sample in trials or self._evidence.prompts:
            return _Place(self.worst_sample, worst.step if worst else None)
        kept = (finding for finding in self._judge.findings if finding.sample.number in trials)
        return _Place(max(kept, key=lambda finding: finding.rank).sample.number)


def case_of(evidence: Evidence, number: int, step: int | None = None, stays: bool = False) -> Case:
    """One sample as blame takes it. Of a sequence, that is the call to which `step` leads back."""
    pair, seeder = evidence.pair, Seeder(evidence.pair)
    limits = pair.options.timeout, pair.options.memory_budget
    if step is not None:
        call = tracing.trace(evidence, number, step, stays)
        a = Run(seeder.model(pair.a, number), pair.a.runtime, call.feed.a, call.a, call.function)
        b = Run(seeder.model(pair.b, number), pair.b.runtime, call.feed.b, call.b)
        inputs, outputs = pair.interfaces.ports(pair.a.model, pair.b.model, pair.names)
        state = (port for port in outputs if pair.interfaces.is_state(port) and port.a in call.a and port.b)
        outputs = list(dict.fromkeys([*pair.outputs, *state]))
        return Case(number, a, b, inputs, outputs, pair.names, *limits, call.step, (call.note,))
    trial = evidence.trials[number]
    side_a, side_b = (side.unoptimized if trial.sample.is_unoptimized else side for side in pair.sides)
    a = Run(seeder.model(side_a, trial.draw), side_a.runtime, trial.feed.a, trial.a, side_a.stand_in)
    b = Run(seeder.model(side_b, trial.draw), side_b.runtime, trial.feed.b, trial.b)
    return Case(number, a, b, pair.inputs, pair.outputs, pair.names, *limits)


def _inquiry(evidence: Evidence, place: _Place) -> Inquiry:
    if evidence.samples[place.sample].timed_out:
        return Inquiry(None)
    if evidence.pair.has_two_graphs or evidence.pair.a.module is not None:
        return Inquiry(partial(case_of, evidence, *place), differs=_differs(evidence.samples[place.sample]))
    return Inquiry(None, "Layers need two graphs, or a torch module as A. One side shows only its outputs.")


def _differs(sample: Sample) -> bool:
    """Whether a sample shows more than rounding, whatever the tolerances."""
    rulings = (
        each.rounding.failing if each.rounding else each.gap.problem for each in sample.readings.values()
    )
    return bool(sample.errors) or any(rulings)


def _how_to_get(evidence: Evidence, number: int, has_tried: bool) -> str:
    first, rows = sum(earlier.rows for earlier in evidence.samples[:number]), evidence.samples[number].rows
    where = f"row {first}" if rows == 1 else f"rows {first} to {first + rows - 1}"
    if has_tried:
        return f"Sample {number} was {where} of the data, but inputs holds other values. Give the same data."
    kept = ", ".join(map(str, sorted(evidence.trials)))
    return (
        f"Only the worst samples keep their inputs ({kept}). Sample {number} is {where} of your data. "
        f"To read it again, call feed({number}, inputs=your_data)."
    )
