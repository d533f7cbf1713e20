"""One pass of a rewrite: choose the replacements that can go together, and apply them in one edit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from onnxlab.errors import ModelError, RewriteError
from onnxlab.graph import Model, collector
from onnxlab.graph.editing.folding import fold
from onnxlab.graph.editing.splice import futility, splice
from onnxlab.graph.names import FreshNames
from onnxlab.graph.ops import checks
from onnxlab.patterns.language.syntax import Rule
from onnxlab.patterns.matches import Match
from onnxlab.patterns.matching import search
from onnxlab.patterns.rewriting import building, replacement
from onnxlab.patterns.rewriting.cycles import Cycles, Tensor
from onnxlab.patterns.rewriting.inference import Unfit
from onnxlab.patterns.rewriting.replacement import Replacement

Function = Callable[[Match], Any]


@dataclass(frozen=True)
class PassResult:
    """What became of one match: it has either a `replacement`, or a `reason` why it was skipped."""

    found: search.Found
    replacement: Replacement | None = None
    reason: str = ""
    needs_opset: int = 0  # if it was skipped because the model's opset is too early


@dataclass(frozen=True)
class Pass:
    """The model `before` and `after` one pass, and the outcome of each match."""

    before: Model
    after: Model
    outcomes: list[PassResult]

    @property
    def count(self) -> int:
        return sum(outcome.replacement is not None for outcome in self.outcomes)

    @property
    def needs_opset(self) -> int:
        return max((outcome.needs_opset for outcome in self.outcomes), default=0)


@collector.paused()
def run(model: Model, rules: list[Rule], function: Function | None, again: bool = False) -> Pass:
    """`again` skips the replacements that would achieve nothing, so that repeating ends."""
    fresh = FreshNames()
    found = search.find(model, rules)
    for scope in dict.fromkeys(match.nodes[0].scope for match in found):
        for fault, names in checks.wiring_faults(scope).items():
            raise RewriteError(f"{model.name} is broken ({fault}: {names[0]!r}). Repair it before rewriting.")
    prepared = [_prepare(model, match, function, fresh) for match in found]
    if again:
        prepared = list(map(_unless_futile, prepared))
    failure, failed = None, None
    # Cycles and clashing types are rare and costly to foresee, so look for them only after a failure.
    for avoid_cycles, keep_types in ((False, False), (True, False), (True, True)):
        outcomes = list(_choose(prepared, avoid_cycles, keep_types))
        chosen = [outcome.replacement for outcome in outcomes if outcome.replacement]
        if (attempt := list(map(id, chosen))) == failed:
            continue
        try:
            return Pass(model, _apply(model, chosen, fresh), outcomes)
        except ModelError as error:
            failure, failed = error, attempt
    raise RewriteError(
        f"The rewrite would make the model invalid, so nothing was changed: {failure}"
    ) from failure


def count_replaceable(model: Model, rules: list[Rule]) -> int:
    """How many matches the rules could replace, each by itself, in this or a later opset."""
    fresh = FreshNames()
    outcomes = (_prepare(model, found, None, fresh) for found in search.find(model, rules))
    return sum(bool(outcome.replacement or outcome.needs_opset) for outcome in outcomes)


def _prepare(model: Model, found: search.Found, function: Function | None, fresh: FreshNames) -> PassResult:
    try:
        if function is None:
            return PassResult(found, building.from_rule(model, found, fresh))
        if (returned := function(Match(model, found))) is None:
            return PassResult(found, reason="the replacement function declined it")
        return PassResult(found, replacement.from_protos(model, found, returned, fresh))
    except Unfit as unfit:
        return PassResult(found, reason=str(unfit), needs_opset=unfit.needs_opset)


def _unless_futile(outcome: PassResult) -> PassResult:
    reason = futility(outcome.replacement.change) if outcome.replacement else ""
    return _skipped(outcome, reason) if reason else outcome


def _skipped(outcome: PassResult, reason: str) -> PassResult:
    return replace(outcome, replacement=None, reason=reason)


def _choose(outcomes: list[PassResult], avoid_cycles: bool, keep_types: bool) -> Iterator[PassResult]:
    """Two matches conflict if one redefines a value that the other's nodes produce. The first one wins."""
    producing: dict[Tensor, int] = {}
    redefining: dict[Tensor, int] = {}
    changes = [outcome.replacement.change for outcome in outcomes if outcome.replacement]
    cycles = Cycles(changes) if avoid_cycles else None
    for index, outcome in enumerate(outcomes):
        if outcome.replacement is None:
            yield outcome
            continue
        change = outcome.replacement.change
        produced = [
            Tensor(change.scope, name) for node in outcome.found.nodes for name in node.outputs if name
        ]
        redefined = [Tensor(change.scope, name) for name in change.redefined]
        rivals = [producing[t] for t in redefined if t in producing]
        rivals += [redefining[t] for t in produced if t in redefining]
        if rivals:
            yield _skipped(outcome, f"it overlaps match {min(rivals)}, which was replaced")
        elif cycles and (name := cycles.through(change)):
            yield _skipped(outcome, f"the replacement would make a cycle through {name!r}")
        elif keep_types and outcome.replacement.retyped:
            yield _skipped(
                outcome, "the replacement changes a type or a shape, and such changes break the model"
            )
        else:
            producing |= dict.fromkeys(produced, index)
            redefining |= dict.fromkeys(redefined, index)
            if cycles:
                cycles.accept(change)
            yield outcome


def _apply(model: Model, chosen: list[Replacement], fresh: FreshNames) -> Model:
    if not chosen:
        return model
    spliced = splice(model, [each.change for each in chosen], fresh)
    foldable = {name for each in chosen for name in each.foldable}
    return fold(spliced, only=foldable) if foldable else spliced
