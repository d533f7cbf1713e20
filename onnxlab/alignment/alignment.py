"""One alignment of two models feeds the diff, its pictures and the comparison of layers."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from weakref import WeakValueDictionary

from onnxlab.alignment import blocks, interface, nameless_graph, regions
from onnxlab.alignment.nodes import pair_differences, pairing
from onnxlab.alignment.tensors import weight_pairs
from onnxlab.alignment.tensors.counterparts import Links
from onnxlab.alignment.weight_ids import Values
from onnxlab.graph import Model, Node, collector


class Alignment:
    def __init__(self, a: Model, b: Model, names: Mapping[str, str]) -> None:
        self.a, self.b, self.values = a, b, Values()
        with collector.paused():
            self.interface = interface.pair(a, b, names)
            roles: list[dict[tuple[str, str], Hashable]] = [{}, {}]
            for kind, *ends in self.interface:
                for side, name in enumerate(ends):
                    if name is not None:
                        roles[side][kind, name] = (kind, *ends)
            self.flows = nameless_graph.Flow(a, roles[0]), nameless_graph.Flow(b, roles[1])
            nameless_graph.label(self.flows, self.values)
            pairing.pair(*self.flows)
            self.pairs = pair_differences.check(*self.flows)

    @cached_property
    def partner(self) -> dict[Node, Node]:
        """B's node for each of A's that has one, in all scopes. Constant nodes count as weights."""
        pairs = ((vertex.node, vertex.partner and vertex.partner.node) for vertex in self.flows[0].vertices)
        return {a: b for a, b in pairs if a and b}

    @cached_property
    def regions(self) -> list[regions.Region]:
        with collector.paused():
            return regions.find(*self.flows, self.pairs, self._links)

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
        return self._links.comparable(self.a, self.b)

    @cached_property
    def weights(self) -> list[weight_pairs.WeightPair]:
        return weight_pairs.pair(self.flows, self.pairs, lambda: self.regions)

    @cached_property
    def _links(self) -> Links:
        return Links(*self.flows, self.pairs)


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
