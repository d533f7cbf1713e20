"""Comparisons under changing settings. Nothing here is a widget."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from inspect import signature
from itertools import tee
from typing import Any

from onnxlab import progress
from onnxlab.comparing import Comparison, compare
from onnxlab.comparing.subject import Subject
from onnxlab.errors import ModelError, OnnxLabError, OptionError
from onnxlab.graph import Model
from onnxlab.runners.pool import WarmSessions
from onnxlab.verdict.options import Tolerances
from onnxlab.wording import suggest

TOLERANCES = [field.name for field in fields(Tolerances)]
_DEFAULTS = {name: each.default for name, each in list(signature(compare).parameters.items())[2:]}
_sessions = [WarmSessions()]  # All views share one, so that its memory bound holds however many are open.


@dataclass(frozen=True)
class Result:
    """A comparison, or why there is none, and what it is about."""

    a: Any
    b: Any
    chosen: Mapping[str, Any]  # the options that the controls had set
    subject: Subject
    comparison: Comparison | None
    error: OnnxLabError | None
    run: object  # shared by the results that only judge the same run again


class Runs:
    """Runs a pair of models when they or their inputs change, and otherwise only judges them again."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        for name in options:
            if name not in _DEFAULTS:
                raise OptionError(f"{name!r} is no option of compare.{suggest(name, _DEFAULTS)}")
        self.given = options
        inputs = options.get("inputs")
        self._replay: Iterator[Any] | None = map(deepcopy, inputs) if isinstance(inputs, Iterator) else None
        self._results: list[Result] = []

    def options(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """Options for one call. An iterator of inputs starts again, since each run uses it up."""
        options = {**self.given, **chosen}
        if self._replay is not None:
            self._replay, options["inputs"] = tee(self._replay)
        return options

    def subject(self, a: Any, b: Any, chosen: Mapping[str, Any]) -> Subject:
        return Subject.of(a, b, {**self.given, **chosen}, _DEFAULTS)

    def adopt(self, a: Any, b: Any, comparison: Comparison) -> None:
        """Take a comparison that was made elsewhere with the given options, as if it had run here."""
        self._results = [*self._results, Result(a, b, {}, comparison.subject, comparison, None, object())]

    def known(self, a: Any, b: Any) -> Result | None:
        return next((each for each in self._results if each.a is a and each.b is b), None)

    def result(self, a: Any, b: Any, chosen: Mapping[str, Any]) -> Result:
        """A wrong option is raised if it is the caller's. One from the controls is shown, to be mended."""
        old = self.known(a, b)
        if old and old.chosen is chosen:
            return old
        self._results = [each for each in self._results if each is not old]
        same_run = old and _without_tolerances(old.chosen) == _without_tolerances(chosen)
        new = self._rejudged(old, chosen) if old and same_run and _are_current(a, b) else None
        del old  # Its tensors need not be kept during a run.
        new = new or self._run(a, b, chosen)
        self._results = [*self._results, new]
        return new

    def keep(self, *pairs: tuple[Any, Any]) -> None:
        """Forget the results of all other pairs."""
        self._results = [*filter(None, (self.known(*pair) for pair in dict.fromkeys(pairs)))]

    def close(self) -> None:
        self._results, self._replay = [], None
        drop_sessions()

    def _rejudged(self, old: Result, chosen: Mapping[str, Any]) -> Result | None:
        """None if the new tolerances call for runs that the old ones did not, such as a search."""
        before, after = ({**self.given, **each} for each in (old.chosen, chosen))
        tolerances = {name: after.get(name) for name in TOLERANCES}
        if all(before.get(name) == value for name, value in tolerances.items()):
            return replace(old, chosen=chosen)
        if old.comparison is None:
            return replace(old, chosen=chosen, subject=old.subject.with_options(**tolerances))
        comparison = old.comparison.rejudge(**tolerances)
        if comparison.is_provisional:
            return None
        return replace(old, chosen=chosen, subject=comparison.subject, comparison=comparison)

    def _run(self, a: Any, b: Any, chosen: Mapping[str, Any]) -> Result:
        options = self.options(chosen)
        progress.report("Loading both models")
        try:
            with warm_sessions():
                comparison = compare(a, b, **options)
        except OnnxLabError as error:
            drop_sessions()  # The cause may be a file that changed.
            if isinstance(error, OptionError) and not chosen:
                raise
            subject = self.subject(a, b, chosen)
            return Result(a, b, chosen, subject, None, error.with_traceback(None), object())
        return Result(a, b, chosen, comparison.subject, comparison, None, object())


def warm_sessions() -> AbstractContextManager[None]:
    """Within this block, models stay loaded from one run to the next."""
    return _sessions[0].kept()


def drop_sessions() -> None:
    old, _sessions[0] = _sessions[0], WarmSessions()
    old.close()


def _are_current(*sides: Any) -> bool:
    """Judging an old run again would give a fresh verdict on what a file no longer holds."""
    try:
        for side in sides:
            if isinstance(side, Model):
                side.check_current()
    except ModelError:
        return False
    return True


def _without_tolerances(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in TOLERANCES}
