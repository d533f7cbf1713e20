"""One pass of a rewrite: choose the replacements that can go together, and apply them in one edit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from onnxlab.errors import ModelError, RewriteError
from onnxlab.graph import Model, collector
from onnxlab.graph.editing.splice import Splice, futility, splice
from onnxlab.graph.names import FreshNames
from onnxlab.graph.ops import checks
from onnxlab.patterns import replacement, search
from onnxlab.patterns.cycles import Cycles, Tensor
from onnxlab.patterns.inference import Unfit
from onnxlab.patterns.matches import Match
from onnxlab.patterns.syntax import Rule

Replacement = Callable[[Match], Any]


@dataclass
class Outcome:
    """What became of one match."""

    found: search.Found
    change: Splice | None = None
    retyped: bool = False
    reason: str = ""  # why it was skipped


@collector.paused()
def run(
    model: Model, rules: list[Rule], function: Replacement | None, again: bool = False
) -> tuple[Model, list[Outcome]]:
    """`again` skips the replacements that would achieve nothing, so that repeating ends."""
    fresh = FreshNames()
    found = search.find(model, rules)
    for scope in dict.fromkeys(match.nodes[0].scope for match in found):
        for fault, names in checks.wiring_faults(scope).items():
            raise RewriteError(f"{model.name} is broken ({fault}: {names[0]!r}). Repair it before rewriting.")
    outcomes = [_prepare(model, match, function, fresh) for match in found]
    for outcome in outcomes if again else ():
        if outcome.change and (reason := futility(outcome.change)):
            outcome.change, outcome.reason = None, reason
    failure, tried = None, None
    # Cycles and clashing types are rare and costly to foresee, so look for them only after a failure.
    for avoid_cycles, keep_types in ((False, False), (True, False), (True, True)):
        chosen = list(_choose(outcomes, avoid_cycles, keep_types))
        if not chosen:
            return model, outcomes
        try:
            if (attempt := list(map(id, chosen))) != tried:
                return splice(model, chosen, fresh), outcomes
        except ModelError as error:
            failure, tried = error, attempt
    raise RewriteError(
        f"The rewrite would make the model invalid, so nothing was changed: {failure}"
    ) from failure


def _prepare(model: Model, found: search.Found, function: Replacement | None, fresh: FreshNames) -> Outcome:
    try:
        if function is None:
            return Outcome(found, *replacement.from_rule(model, found, fresh))
        if (returned := function(Match(model, found))) is None:
            return Outcome(found, reason="the replacement function declined it")
        return Outcome(found, *replacement.from_protos(model, found, returned, fresh))
    except Unfit as reason:
        return Outcome(found, reason=str(reason))


def _choose(outcomes: list[Outcome], avoid_cycles: bool, keep_types: bool) -> Iterator[Splice]:
    """Two matches conflict if one redefines a value that the other's nodes produce. The first one wins."""
    producing: dict[Tensor, int] = {}
    redefining: dict[Tensor, int] = {}
    cycles = Cycles([outcome.change for outcome in outcomes if outcome.change]) if avoid_cycles else None
    for index, outcome in enumerate(outcomes):
        if (change := outcome.change) is None:
            continue
        produced = [(change.scope, name) for node in outcome.found.nodes for name in node.outputs if name]
        redefined = [(change.scope, name) for name in change.redefined]
        rivals = [producing[t] for t in redefined if t in producing]
        rivals += [redefining[t] for t in produced if t in redefining]
        if rivals:
            outcome.reason = f"it overlaps match {min(rivals)}, which was replaced"
        elif cycles and (name := cycles.through(change)):
            outcome.reason = f"the replacement would make a cycle through {name!r}"
        elif keep_types and outcome.retyped:
            outcome.reason = "the replacement changes a type or a shape, and such changes break the model"
        else:
            outcome.reason = ""
            producing |= dict.fromkeys(produced, index)
            redefining |= dict.fromkeys(redefined, index)
            if cycles:
                cycles.accept(change)
            yield change
