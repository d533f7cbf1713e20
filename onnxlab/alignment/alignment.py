"""One alignment of two models feeds the diff, its pictures and the comparison of layers."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from onnxlab.alignment import blocks, interface, likeness, regions
from onnxlab.alignment.nameless_graph import Flow
from onnxlab.alignment.nodes import pair_differences, pairing
from onnxlab.alignment.tensors import weight_pairs
from onnxlab.alignment.tensors.counterparts import Counterparts, Link
from onnxlab.alignment.weight_ids import Values
from onnxlab.graph import Model, Node, collector


class Alignment:
    """Which node, tensor and weight of model `a` stands for which of model `b`.

    The nodes are paired at once, and all else on first use. `flows` holds both models as vertices, and
    `pairs` says for each paired vertex, of either side, how it differs from its partner.
    """

    def __init__(self, a: Model, b: Model, names: Mapping[str, str]) -> None:
        self.a, self.b, self.values = a, b, Values()
        self._names = dict(names)
        with collector.paused():
            self.interface = inputs, outputs = interface.pair(a, b, names)
            self.flows = (
                Flow(a, {port.a: port for port in inputs}, {port.a: port for port in outputs}),
                Flow(b, {port.b: port for port in inputs}, {port.b: port for port in outputs}),
            )
            likeness.label(self.flows, self.values)
            pairing.pair(*self.flows, self.values)
            self.pairs = pair_differences.check(*self.flows)

    def __reduce__(self) -> tuple[Any, ...]:
        """Vertices link to each other too deeply for pickle, so a copy is aligned afresh."""
        return align, (self.a, self.b, self._names)

    @cached_property
    def partner(self) -> dict[Node, Node]:
        """B's node for each of A's that has one, in all scopes. Constant nodes count as weights."""
        pairs = ((vertex.node, vertex.partner and vertex.partner.node) for vertex in self.flows[0].vertices)
        return {a: b for a, b in pairs if a and b}

    @cached_property
    def regions(self) -> list[regions.Region]:
        """The connected changes, in the order of the graphs."""
        with collector.paused():
            return regions.find(*self.flows, self.pairs, self.links)

    @cached_property
    def region(self) -> dict[Node, int]:
        """The number of the region that a node of either side lies in."""
        return {v.node: number for number, each in enumerate(self.regions) for v in each.vertices if v.node}

    @cached_property
    def blocks(self) -> dict[Node, str]:
        """The block of every node of either side. Partners share theirs."""
        with collector.paused():
            return blocks.name(self.a, self.b, self.partner, self.regions)

    @cached_property
    def tensors(self) -> list[tuple[str, str]]:
        """The main-graph tensors that are meant to hold the same value, in B's order, each of B's once."""
        return self._counterparts.comparable(self.a, self.b)

    @property
    def links(self) -> list[Link]:
        """The tensors of all scopes that stand for the same value, perhaps in another number format."""
        return self._counterparts.links

    @cached_property
    def weights(self) -> list[weight_pairs.WeightPair]:
        """The weights of both sides, each with its counterpart if it has one."""
        with collector.paused():
            return weight_pairs.pair(self.flows, self.pairs, lambda: self.regions)

    @cached_property
    def _counterparts(self) -> Counterparts:
        return Counterparts(*self.flows, self.pairs)


_in_use: WeakValueDictionary[Hashable, Alignment] = WeakValueDictionary()


def align(a: Model, b: Model, names: Mapping[str, str] | None = None) -> Alignment:
    """Results about the same two models share one alignment, for as long as any of them lives.

    `names` pairs inputs and outputs of A with B's, where their names and positions would mislead.
    """
    names = names or {}
    found = _in_use.get(key := (id(a), id(b), frozenset(names.items())))
    if found is None:
        found = _in_use[key] = Alignment(a, b, names)
    return found
