"""Which of A's operators may round otherwise than B's, and by how much."""

from collections.abc import Iterator
from functools import cached_property

from onnx import inliner

from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import flow, precision, traits
from onnxlab.graph.analysis.flow import Value
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.editing.perturbing import Noise
from onnxlab.graph.ports import Port
from onnxlab.metrics.rounding import FloatFormat, coarsest, float_format
from onnxlab.verdict.changes import Changes
from onnxlab.verdict.pair import Pair
from onnxlab.verdict.referee import ties

_RECURRENT_ULPS = 16
# These add up a whole image in float32. If it is plain, every term rounds the same way: ONNX Runtime's mean
# is then off by 600 ulps at 224×224, and by 12,000 at 1024×1024.
_IMAGE_NORMS = ("InstanceNormalization", "GroupNormalization")
_ULPS_PER_TERM = 1 / 16


class Plan:
    """Up to the first change, both models compute the very same bits, so nothing is perturbed there.

    Without two graphs, the one that there is stands for both.
    """

    def __init__(self, pair: Pair, changes: Changes) -> None:
        self._pair, self._changes = pair, changes
        self._a, self._b = pair.a.model, pair.b.model

    def noise(self, model: Model, may_be_plain: bool) -> dict[Node, Noise]:
        """For A as it runs, which may have seeds, and has no function calls. Its tensors keep their names."""
        found: dict[Node, Noise] = {}
        handed_back: dict[str, FloatFormat] = {}
        original = self._a.main.producers
        for node in reversed(model.main.order):
            names = [name for name in node.outputs if name]
            formats = [handed_back[name] for name in names if name in handed_back]
            formats += [self._formats[name] for name in names if name in self._formats]
            if not formats:
                continue
            format = max(formats, key=lambda each: each.eps)
            # A tensor without a counterpart is as coarse as the next one that has one.
            for name in node.reads:
                if name not in self._counterparts and (name not in original or name in self._formats):
                    handed_back[name] = max(format, handed_back.get(name, format), key=lambda each: each.eps)
            for each in (
                node,
                *(inner for body in node.bodies.values() for scope in body.walk() for inner in scope.nodes),
            ):
                if traits.rounds(each) or (each is node and original.get(node.id) in self._tipped):
                    adds_one = (
                        traits.has(each.op, Trait.ADDS_ONE) or original.get(each.id) in self._adding_one
                    )
                    # A recurrent layer adds one in each gate of each step.
                    ulps = _RECURRENT_ULPS if each.op in traits.RECURRENT_OPERANDS else 2 * adds_one
                    ulp = min(format.eps, float_format("float32").eps)
                    per_term = _ULPS_PER_TERM * (may_be_plain and each.op in _IMAGE_NORMS)
                    found[each] = Noise(format.noise, ulps * ulp, per_term * ulp)
        return found

    @cached_property
    def moving(self) -> set[Port]:
        """The outputs that any perturbation reaches."""
        return self._outputs(self._moved)

    @cached_property
    def choosing(self) -> set[Port]:
        """The outputs that depend on a choice which rounding can tip."""
        deciders = (
            node
            for node in ties.deciders(self._a)
            if node in self._tipped or not self._moved.isdisjoint(flow.operands(node))
        )
        return self._outputs(flow.downstream(self._a, flow.results(deciders)))

    @cached_property
    def normed(self) -> set[Port]:
        """The outputs behind a norm over whole images."""
        norms = (node for node in self._a.nodes if node.op in _IMAGE_NORMS)
        return self._outputs(flow.downstream(self._a, flow.results(norms)))

    @cached_property
    def smooth(self) -> set[Port]:
        """The outputs in which no jump is excused: a rule for ties changed, or B would vouch for itself."""
        # What a norm makes of a plain image is the operator's weakness, however the export is written.
        unchecked = set() if self._pair.a.is_onnx else set(self._pair.outputs) - self.choosing - self.normed
        return unchecked | ties.with_changed_rule(self._pair, self._changes)

    def _outputs(self, values: set[Value]) -> set[Port]:
        return {port for port in self._pair.outputs if (self._a.main, port.a) in values}

    @cached_property
    def _moved(self) -> set[Value]:
        rounding = (node for node in self._a.nodes if traits.rounds(node) or node in self._tipped)
        return flow.downstream(self._a, self._after_change.intersection(flow.results(rounding)))

    @cached_property
    def _is_all_changed(self) -> bool:
        return not self._pair.has_two_graphs or self._pair.a.runtime != self._pair.b.runtime

    @cached_property
    def _counterparts(self) -> dict[str, list[str]]:
        """B's tensors for each of A's main graph."""
        pairs = list(self._changes.alignment.tensors) if self._changes.regions else []
        found: dict[str, list[str]] = {}
        for name_a, name_b in (*pairs, *((port.a, port.b) for port in self._pair.outputs)):
            if name_a and name_b:
                found.setdefault(name_a, []).append(name_b)
        return found

    @cached_property
    def _after_change_b(self) -> set[Value]:
        return flow.downstream(
            self._b, flow.results(node for region in self._changes.regions for node in region.b)
        )

    @cached_property
    def _after_change(self) -> set[Value]:
        a, b = self._a, self._b
        # Equal graphs may still be optimized differently, as when their nodes stand in another order.
        if self._is_all_changed or not self._changes.regions:
            return set(flow.results(a.nodes))
        changed = flow.results(node for region in self._changes.regions for node in region.a)
        for name, in_b in self._counterparts.items():
            if name in a.main.producers and any((b.main, each) in self._after_change_b for each in in_b):
                changed.append((a.main, name))
        after = flow.downstream(a, changed)
        # What a change does to the state comes back in the next call.
        links = self._pair.interfaces.a.links
        if any((a.main, link.output) in after for link in links):
            after |= flow.downstream(a, ((a.main, link.input) for link in links))
        return after

    @cached_property
    def _formats(self) -> dict[str, FloatFormat]:
        """For each tensor of A's main graph that comes after a change, the coarser of the two sides."""
        unseen = {name for side in self._pair.sides for name in side.module_floats} | self._pair.state_floats
        found = {}
        for scope, name in self._after_change:
            if scope is self._a.main:
                in_b = (precision.floats(self._b, each) for each in self._counterparts.get(name, ()))
                found[name] = coarsest(unseen.union(precision.floats(self._a, name), *in_b) or ["float32"])
        return found

    @cached_property
    def _tipped(self) -> set[Node]:
        """A's choices that B makes on rounded values, even where A's own are exact."""
        rounding = self._after_change_b.intersection(flow.results(filter(traits.rounds, self._b.nodes)))
        rounded = flow.downstream(self._b, rounding)
        tipped = {node for node in ties.deciders(self._b) if not rounded.isdisjoint(flow.operands(node))}
        return set(ties.deciders(self._a, self._standing_for(tipped))) if tipped else set()

    @cached_property
    def _adding_one(self) -> set[Node]:
        changed = (node for region in self._changes.regions for node in region.b)
        spelt_out = self._standing_for({node for node in changed if traits.has(node.op, Trait.ADDS_ONE)})
        return {node for node in spelt_out if node.id in self._counterparts}

    def _standing_for(self, in_b: set[Node]) -> Iterator[Node]:
        """A's nodes that do the work of these."""
        yield from (self._changes.partner[node] for node in in_b if node in self._changes.partner)
        yield from (
            node for region in self._changes.regions if not in_b.isdisjoint(region.b) for node in region.a
        )


def without_calls(model: Model) -> Model:
    """The types of a function's tensors are known only where it is called."""
    return (
        model.derive(inliner.inline_local_functions(model.proto))
        if model.functions and not model.problems
        else model
    )
