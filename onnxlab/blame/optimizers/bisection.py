"""Find the fewest optimizers that must be switched off to restore a model's result."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from onnxlab.graph import Model
from onnxlab.runners import ModelRunner, Runtime
from onnxlab.runners.pool import borrow


def guilty_optimizers(
    model: Model, runtime: Runtime, is_right: Callable[[Runtime], bool], timeout: float | None
) -> dict[str, Runtime]:
    """A set from which no optimizer can be spared, each with the settings that leave only it on.

    It is empty if switching optimizers off does not help.
    """

    def restores(off: Iterable[str]) -> bool:
        return is_right(_without(runtime, off))

    def active(off: Iterable[str]) -> dict[str, list[str]]:
        with borrow(timeout) as worker:
            return ModelRunner(worker, model, _without(runtime, off)).active_optimizers()

    guilty = _fewest(restores, active)
    return {name: _without(runtime, (other for other in guilty if other != name)) for name in guilty}


def _without(runtime: Runtime, off: Iterable[str]) -> Runtime:
    return replace(runtime, disabled_optimizers=(*runtime.disabled_optimizers, *off))


def _fewest(
    restores: Callable[[list[str]], bool], active: Callable[[list[str]], dict[str, list[str]]]
) -> list[str]:
    off: dict[str, list[str]] = {}
    # With some off, others may step in.
    while more := {name: rules for name, rules in active(list(off)).items() if name not in off}:
        # An early optimizer may only prepare the graph for the one that goes wrong, so the last comes first.
        if alone := next((name for name in reversed(more) if restores([name])), None):
            return _by_rule(restores, {alone: more[alone]})
        off |= more
        if restores(list(off)):
            return _by_rule(restores, {name: off[name] for name in _without_needless(restores, list(off))})
    return []


def _by_rule(restores: Callable[[list[str]], bool], off: dict[str, list[str]]) -> list[str]:
    """The same set with each group of rules replaced by the guilty ones in it, where those are known."""
    with_rules = list(dict.fromkeys(each for name, rules in off.items() for each in rules or [name]))
    if any(off.values()) and restores(with_rules):
        return _without_needless(restores, with_rules)
    return list(off)


def _without_needless(restores: Callable[[list[str]], bool], off: list[str]) -> list[str]:
    for name in list(off):
        if restores(rest := [other for other in off if other != name]):
            off = rest
    return off
