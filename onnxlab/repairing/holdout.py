"""Keep some of the user's rows from the search, so that the target is confirmed on data that is new."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from onnxlab.comparing import prepare
from onnxlab.errors import OptionError
from onnxlab.verdict.records import Sample, Trial
from onnxlab.verdict.steps.recording import Recording
from onnxlab.verdict.target import Target

_SHARE = 0.25
_ENOUGH = 40  # rows; a share of fewer confirms next to nothing, and the search needs them more
_FEWEST_SAMPLES = 4
_SURE = 0.84  # the chance with which a choice should pass on the rows that are held out


class Holdout(NamedTuple):
    """`searched` has the samples that the search may use, and `options` make `compare` run the others."""

    searched: Target
    options: Mapping[str, Any]
    samples: int = 0
    rows: int = 0

    def has_margin(self, target: Target, samples: Sequence[Sample], flattering: Collection[int] = ()) -> bool:
        """Whether a choice that passes on the searched samples is likely to pass on as many new ones.

        The `flattering` samples, to which it was fitted, count only where the others show no spread.
        """
        if not self.samples or len(samples) < 2:
            return True
        every = np.array([target.assess([sample]).excess for sample in samples])
        fair = every[[sample.number not in flattering for sample in samples]]
        fair = fair if fair.size else every
        if target.criteria.required:
            spread = NormalDist().inv_cdf(_SURE) * math.sqrt(1 / fair.size + 1 / self.samples)
        else:  # Each of the new samples must pass.
            spread = NormalDist().inv_cdf(_SURE ** (1 / self.samples))
        return bool(fair.mean() + spread * (fair if fair.size > 1 else every).std(ddof=1) <= 1)


def check(share: Any) -> None:
    if share is not None and not (isinstance(share, Real) and 0 <= float(share) < 1):
        raise OptionError(f"holdout is {share!r}. Give a share from 0 to below 1, such as 0.25, or None.")


def split(target: Target, options: Mapping[str, Any], share: float | None) -> Holdout:
    """Samples are taken evenly from all of the data, since it may be sorted."""
    whole, rows = Holdout(target, options), _rows(target.trials)
    if share == 0 or (share is None and rows * _steps(target) < _ENOUGH):
        return whole
    if 0 < len(_given(target)) < _FEWEST_SAMPLES and rows > len(_given(target)) and _can_be_cut(target):
        size = max(1, round(rows * min(share or _SHARE, _SHARE)))
        target = prepare(target.pair.a.model, target.pair.b.model, **{**options, "batch_size": size})
    given = _given(target)
    if len(given) < (2 if share else _FEWEST_SAMPLES):
        if share is None:
            return whole
        raise OptionError(
            "holdout needs two or more samples of your own data, and a stream is only one. Give inputs "
            "and batch_size, or leave holdout out."
        )
    count = min(max(round((share or _SHARE) * len(given)), 1), len(given) - 1)
    numbers = {given[int((place + 0.5) * len(given) / count)].sample.number for place in range(count)}
    held = [trial for trial in given if trial.sample.number in numbers]
    inputs = [_entries(trial, options.get("labels")) for trial in held]
    unseen = {**options, "inputs": inputs, "batch_size": None, "samples": None, "preprocess": None}
    kept = [trial for trial in target.trials if trial.sample.number not in numbers]
    return Holdout(_with_only(target, kept), unseen, count, _rows(held))


def first_sample(target: Target) -> Target:
    return _with_only(target, target.trials[:1])


def _given(target: Target) -> list[Trial]:
    """The samples that each hold other rows of the user's."""
    if target.evidence.repeats > 1 or target.pair.options.steps is True:
        return []
    own = (trial for trial in target.trials if not trial.sample.is_added)
    return [trial for trial in own if "given" in trial.feed.why.values()]


def _rows(trials: Sequence[Trial]) -> int:
    return sum(trial.sample.rows for trial in trials)


def _steps(target: Target) -> int:
    return int(target.pair.options.steps or 1)


def _can_be_cut(target: Target) -> bool:
    """Whether every input that was given has the rows along a dynamic first axis."""
    pair = target.pair
    return pair.options.batch_size is None and all(
        np.shape(trial.feed.value(port))[:1] == (trial.sample.rows,)
        and not isinstance((pair.a.model.shape_of(port.name) or (None,))[0], int)
        and not isinstance((pair.b.model.shape_of(port.b or "") or (None,))[0], int)
        for trial in _given(target)
        for port, why in trial.feed.why.items()
        if why == "given"
    )


def _entries(trial: Trial, labels: str | None) -> dict[str, Any]:
    values = {port.name: trial.feed.value(port) for port, why in trial.feed.why.items() if why == "given"}
    return ({labels: trial.labels} if labels else {}) | values


def _with_only(target: Target, trials: Sequence[Trial]) -> Target:
    evidence = target.evidence
    prompts = Recording(trial.feed for trial in trials if evidence.prompts)
    kept = {
        number: trial._replace(sample=trial.sample._replace(number=number))
        for number, trial in enumerate(trials)
    }
    samples = [trial.sample for trial in kept.values()]
    return Target(
        replace(evidence, samples=samples, trials=kept, outputs={}, prompts=prompts), target.criteria
    )
