"""`repair`: from blame, through the search, to a fresh comparison of the mended model."""

import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from numbers import Real
from typing import Any

import pandas as pd

from onnxlab import progress
from onnxlab.alignment.tensors.proposal import propose
from onnxlab.blame import impact, pieces
from onnxlab.blame.case import Case
from onnxlab.blame.investigation import Blame, investigate
from onnxlab.blame.optimizers.attribution import with_optimizers
from onnxlab.comparing import Comparison, compare, is_reference, prepare
from onnxlab.comparing.result import case_of
from onnxlab.comparing.subject import Subject
from onnxlab.errors import OptionError, RunError
from onnxlab.graph import Model, ModelLike, as_model
from onnxlab.inputs.data import repeatable
from onnxlab.repairing import minimize, parts, result
from onnxlab.repairing.evaluator import Choice, OutOfTime, Tester
from onnxlab.repairing.graft import Grafter
from onnxlab.repairing.parts import Part
from onnxlab.repairing.result import Repair, RepairRecord
from onnxlab.verdict.judging.judge import Judge
from onnxlab.verdict.target import Target

_BROKEN = 1e9  # the harm of a piece that breaks the model
_MOST_SEEDS = 6  # on which a mended model may fail before the search gives up


def repair(
    a: ModelLike,
    b: ModelLike,
    *,
    time_limit: float | None = None,
    on_step: Callable[[pd.DataFrame], object] | None = None,
    **options: Any,
) -> Repair:
    """Put as few pieces of `a` into `b` as it takes to pass `compare`. Neither model is changed.

    Args:
        a: The model that is right, such as the float one.
        b: The model to mend, such as its quantized form.
        time_limit: Seconds after which the search stops, as it does on an interrupt. The result is then the
            best model so far, and is false.
        on_step: Called with the `steps` table so far, each time another mixture has been measured.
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
    deadline = time.monotonic() + (time_limit or math.inf)
    with progress.shown():
        return _Course(as_model(a), as_model(b), repeatable(options), deadline, on_step).run()


class _Course:
    """One repair, with what is known so far, so that an interrupt can still return the best of it."""

    def __init__(
        self,
        a: Model,
        b: Model,
        options: dict[str, Any],
        deadline: float,
        on_step: Callable[[pd.DataFrame], object] | None,
    ) -> None:
        self._a, self._b, self._options, self._on_step = a, b, options, on_step
        self._target = prepare(a, b, **options)
        if Judge(self._target.evidence, self._target.criteria).verdict == "inconclusive":
            raise RunError(f"There is nothing to aim for. {compare(a, b, **options).reason}")
        self._grafter = Grafter(a, b, self._target.pair.inputs, self._target.pair.outputs, [])
        self._tester = Tester(self._target, self._graft, deadline, self._report)
        self._parts: list[Part] = []

    def run(self) -> Repair:
        try:
            return self._search()
        except (KeyboardInterrupt, progress.Cancelled):
            return self._result(self._best(), None, "was interrupted")
        except OutOfTime:
            return self._result(self._best(), None, "reached its time limit")

    def _search(self) -> Repair:
        choice: Choice | None = Choice()
        blamed, harm = self._target, None
        for attempt in range(1, _MOST_SEEDS + 1):
            if not self._tester.confirm(Choice()):
                harm = harm or cache(partial(self._harm, self._find_parts(blamed)))
                choice = minimize.choose(self._tester, parts.stages(self._parts, harm))
            found = self._best() if choice is None else choice
            comparison = self._compare(found, attempt)
            if comparison or choice is None or self._has_given_inputs or attempt == _MOST_SEEDS:
                break
            blamed = prepare(self._a, self._graft(found), **self._seeded(attempt))
            self._tester.add_samples(blamed)
        return self._result(found, comparison, "")

    def _find_parts(self, target: Target) -> Blame:
        blame, self._grafter = blame_for_grafting(target)
        self._tester.check_time()
        self._parts = parts.find(blame, self._grafter.cut_points)
        return blame

    def _harm(self, blame: Blame) -> dict[Part, float]:
        """For each culprit with weights, the error of an output when it alone is B's."""
        weighty = {part.layer: part for part in self._parts if part.is_culprit and not part.is_free}
        harm = {}
        with closing(impact.one_by_one(weighty, impact.first_differing(blame.case))) as impacts:
            for each in impacts:
                self._tester.check_time()
                harm[weighty[each.layer]] = min(each.gap.badness, _BROKEN) if each.gap else _BROKEN
        return harm

    @property
    def _has_given_inputs(self) -> bool:
        return all(fed.why == "given" for trial in self._target.trials for fed in trial.sample.fed)

    def _seeded(self, attempt: int) -> dict[str, Any]:
        """Generated inputs are confirmed on a seed that the search has not seen."""
        return (
            self._options
            if self._has_given_inputs
            else self._options | {"seed": self._options.get("seed", 0) + attempt}
        )

    def _graft(self, choice: Choice) -> Model:
        return self._grafter.graft([part.name for part in choice])

    def _compare(self, choice: Choice, attempt: int = 1) -> Comparison:
        return compare(self._a, self._graft(choice), **self._seeded(attempt))

    def _best(self) -> Choice:
        """The cheapest choice that has passed, or else the one that came closest."""
        points = self._tester.points.values()
        if passing := [point for point in points if point.assessment.passed]:
            return min(passing, key=lambda point: (point.added_bytes, len(point.choice))).choice
        return min(
            points, key=lambda point: (point.assessment.excess, point.assessment.rel_l2, point.added_bytes)
        ).choice

    def _report(self) -> None:
        if self._on_step:
            self._on_step(result.steps_table(result.trade_off(self._tester.points, self._best())))

    def _result(self, choice: Choice, comparison: Comparison | None, stopped: str) -> Repair:
        outcome = RepairRecord(
            points=result.trade_off(self._tester.points, choice),
            restored=[part for part in self._parts if part in choice],
            is_all_of_a=_is_all_of_a(choice, self._parts, self._a, self._graft(choice)),
            stopped=stopped,
            is_for_given_inputs=self._has_given_inputs,
            subject=Subject.of(self._a, self._b, self._options),
        )
        return Repair(
            outcome,
            self._graft,
            (lambda: comparison) if comparison is not None else partial(self._compare, choice),
        )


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
