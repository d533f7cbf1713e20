"""`repair`: from blame, through the search, to a fresh comparison of the mended model."""

import math
import time
from collections import Counter
from collections.abc import Callable
from functools import cache, lru_cache, partial
from numbers import Real
from typing import Any

import pandas as pd

from onnxlab import progress
from onnxlab.alignment.tensors.proposal import propose
from onnxlab.blame import pieces
from onnxlab.blame.case import Case
from onnxlab.blame.investigation import Blame, investigate
from onnxlab.blame.optimizers.attribution import with_optimizers
from onnxlab.comparing import Comparison, compare, is_reference, prepare
from onnxlab.comparing.result import case_of
from onnxlab.comparing.subject import Subject
from onnxlab.errors import OptionError, RunError
from onnxlab.graph import Model, ModelLike, as_model, collector
from onnxlab.inputs.sources.data import repeatable
from onnxlab.repairing import harm, minimize, parts, result
from onnxlab.repairing import holdout as held
from onnxlab.repairing.evaluator import Choice, Tester
from onnxlab.repairing.graft import Grafter
from onnxlab.repairing.parts import Part
from onnxlab.repairing.requantizing.requantizer import Requantizer
from onnxlab.repairing.result import Repair, RepairRecord
from onnxlab.runners import Run
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.target import Target

_MOST_SEEDS = 6  # on which a mended model may fail before the search gives up


def repair(
    a: ModelLike,
    b: ModelLike,
    *,
    time_limit: float | None = None,
    on_step: Callable[[pd.DataFrame], object] | None = None,
    requantize: bool = True,
    holdout: float | None = None,
    **options: Any,
) -> Repair:
    """Change `b` as little as it takes to pass `compare` against `a`. Neither model is changed.

    Args:
        a: The model that is right, such as the float one.
        b: The model to mend, such as its quantized form.
        time_limit: Seconds after which the search stops, as it does on an interrupt. The result is then the
            best model so far, and is false.
        on_step: Called with the `steps` table so far, each time another mixture has been measured.
        requantize: Whether a layer may be quantized anew. If not, it can only be restored from `a`.
        holdout: The share of your rows that the search never sees, and on which the target is confirmed. By
            default it is a quarter, if there are 40 rows or more. 0 holds none out.
        **options: Those of `compare`. Its tolerances, or `require`, are the target.

    Raises:
        OptionError: An option does not fit, or one side is no ONNX model.
        RewriteError: A's nodes cannot go into B, such as for an opset that cannot be upgraded.
        RunError: A does not run on the inputs, so there is nothing to aim for.

    Example:
        >>> mended = repair("a.onnx", "int8.onnx", inputs="data.npz", batch_size=8, require="top1 >= 0.98")
        >>> if mended:
        ...     mended.graph.save("mended.onnx")
    """
    if is_reference(a) or is_reference(b):
        raise OptionError("repair moves nodes from one graph into the other, so it needs two ONNX models.")
    if time_limit is not None and not (isinstance(time_limit, Real) and time_limit > 0):
        raise OptionError(f"time_limit is {time_limit!r}. Give seconds above 0, or None.")
    if on_step is not None and not callable(on_step):
        raise OptionError(f"on_step is {on_step!r}. Give a function that takes the steps table, or None.")
    if not isinstance(requantize, bool):
        raise OptionError(f"requantize is {requantize!r}. Give True or False.")
    held.check(holdout)
    deadline = time.monotonic() + (time_limit or math.inf)
    with progress.shown():
        course = _Course(as_model(a), as_model(b), repeatable(options), requantize, holdout, on_step)
        return course.run(deadline)


class _Mixer:
    """Makes the model for a choice of parts. It holds no sample, so a result can keep it."""

    def __init__(self, grafter: Grafter, requantizer: Requantizer | None = None) -> None:
        def with_requantized(chosen: Choice) -> Grafter:
            return grafter.onto(requantizer.apply(chosen)) if requantizer else grafter

        self._with_requantized = lru_cache(2)(with_requantized)

    @collector.paused()
    def __call__(self, choice: Choice) -> Model:
        grafter = self._with_requantized(Choice(part for part in choice if not part.is_restored))
        return grafter.graft([part.name for part in choice if part.is_restored])


class _Course:
    """One repair, with what is known so far, so that an interrupt can still return the best of it."""

    def __init__(
        self,
        a: Model,
        b: Model,
        options: dict[str, Any],
        requantize: bool,
        share: float | None,
        on_step: Callable[[pd.DataFrame], object] | None,
    ) -> None:
        self._start = time.monotonic()
        self._a, self._b, self._requantize, self._on_step = a, b, requantize, on_step
        own = {"requantize": None if requantize else False, "holdout": share}
        self._subject = Subject.of(a, b, options | own)
        target = prepare(a, b, **options)
        judge = Judge(target.evidence, target.criteria)
        if judge.verdict == "inconclusive":
            raise RunError(f"There is nothing to aim for. {compare(a, b, **options).reason}")
        # A model that passes is not searched for, so it has seen none of the rows.
        self._holdout = held.split(target, options, 0 if judge.passes else share)
        self._target = self._holdout.searched
        self._mix = _Mixer(Grafter(a, b, target.pair.inputs, target.pair.outputs, []))
        self._tester = Tester(self._holdout, lambda choice: self._mix(choice), self._report)
        self._parts: list[Part] = []

    def run(self, deadline: float) -> Repair:
        try:
            with progress.until(deadline):
                choice, comparison = self._search()
        except progress.OutOfTime:
            return self._result(self._best(), None, "reached its time limit")
        except (KeyboardInterrupt, progress.Cancelled):
            return self._result(self._best(), None, "was interrupted")
        return self._result(choice, comparison, "")

    def _search(self) -> tuple[Choice, Comparison]:
        choice: Choice | None = Choice()
        blamed, harms = self._target, None
        for attempt in range(1, _MOST_SEEDS + 1):
            if not self._tester.confirm(Choice()):
                harms = harms or cache(partial(harm.of_weights, *self._find_parts(blamed)))
                choice = minimize.choose(self._tester, parts.stages(self._parts, harms))
            found = self._best() if choice is None else choice
            comparison = self._compare(found, attempt)
            if comparison or choice is None or self._has_only_given_inputs or attempt == _MOST_SEEDS:
                break
            blamed = prepare(self._a, self._mix(found), **self._seeded(attempt))
            self._tester.add_samples(blamed)
        return found, comparison

    def _find_parts(self, target: Target) -> tuple[list[Part], Case]:
        blame, grafter = blame_for_grafting(target)
        requantizer = None
        if self._requantize:
            requantizer = Requantizer(self._a, self._b, blame, target.evidence, bool(self._holdout.samples))
        found = [*(requantizer.parts if requantizer else ()), *parts.find(blame, grafter.cut_points)]
        self._mix, self._parts = _Mixer(grafter, requantizer), parts.in_graph_order(self._a, found)
        return self._parts, blame.case

    @property
    def _has_only_given_inputs(self) -> bool:
        """Rows that were held out would be new no longer if the search went on after them."""
        fed = (fed for trial in self._target.trials for fed in trial.sample.fed)
        return bool(self._holdout.samples) or all(each.why == "given" for each in fed)

    def _seeded(self, attempt: int) -> dict[str, Any]:
        """Generated inputs are confirmed on a seed that the search has not seen."""
        options = dict(self._holdout.options)
        return (
            options if self._has_only_given_inputs else options | {"seed": options.get("seed", 0) + attempt}
        )

    def _compare(self, choice: Choice, attempt: int = 1) -> Comparison:
        return compare(self._a, self._mix(choice), **self._seeded(attempt))

    def _best(self) -> Choice:
        """The cheapest choice that has passed, or else the one that came closest."""
        points = self._tester.points.values()
        if passing := [point for point in points if point.assessment.passed]:
            return min(passing, key=lambda point: (not point.is_safe, *result.price(point))).choice
        return min(
            points, key=lambda point: (point.assessment.excess, point.assessment.rel_l2, point.added_bytes)
        ).choice

    def _report(self) -> None:
        if self._on_step:
            self._on_step(result.steps_table(result.trade_off(self._tester.points, self._best())))

    def _result(self, choice: Choice, comparison: Comparison | None, stopped: str) -> Repair:
        effective = set(parts.in_effect(choice))
        restorable = [part for part in self._parts if part.is_restored]
        outcome = RepairRecord(
            points=result.trade_off(self._tester.points, choice),
            restored=[part for part in self._parts if part in effective],
            is_all_of_a=_is_all_of_a(choice, restorable, self._a, self._mix(choice)),
            stopped=stopped,
            seconds=time.monotonic() - self._start,
            is_for_given_inputs=self._has_only_given_inputs,
            searched_rows=sum(trial.sample.rows for trial in self._target.trials),
            held_rows=self._holdout.rows,
            row_name="prompt" if self._target.trials[0].sample.tokens is not None else "row",
            subject=self._subject,
            timed=partial(_timed, held.first_sample(self._target)),
        )
        compared = partial(compare, self._a, self._mix(choice), **self._seeded(1))
        return Repair(outcome, self._mix, compared if comparison is None else lambda: comparison)


def _timed(target: Target) -> tuple[Run, Run]:
    """Both models on the first sample, or on its first step."""
    case = case_of(target.evidence, 0, 0 if target.trials[0].length else None, stays=True)
    return case.a._replace(outputs={}), case.b._replace(outputs={})


def blame_for_grafting(target: Target) -> tuple[Blame, Grafter]:
    """Blame on the worst sample, and what mixes the models at its pairs.

    Bodies stay whole, because a mended model must serve every sample and not only the blamed one.
    """
    case, pair = _case(target), target.pair
    blame = with_optimizers(investigate(case, propose, enter_bodies=False), case, propose)
    return blame, Grafter(pair.a.model, pair.b.model, pair.inputs, pair.outputs, parts.cut_points(blame))


def _is_all_of_a(choice: Choice, every: list[Part], a: Model, mixture: Model) -> bool:
    """Whether nothing of B's is left: no operator of its own, and none of its layers with weights."""
    weighted = [part for part in every if any(map(pieces.is_heavy, part.nodes))]
    if not (choice and choice.issuperset(weighted or (part for part in every if part.nodes))):
        return False
    in_a, in_mixture = (
        Counter(node.op for node in model.main.nodes if node.op != "Constant") for model in (a, mixture)
    )
    return in_mixture <= in_a


def _case(target: Target) -> Case:
    """The sample on which the two differ most."""
    worst = Judge(target.evidence, target.criteria).worst
    return case_of(target.evidence, worst.sample.number, worst.step) if worst else case_of(target.evidence, 0)
