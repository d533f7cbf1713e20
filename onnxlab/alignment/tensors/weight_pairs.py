"""Pair the weights of two models: through the nodes that read them, and then by value, name and size."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from onnxlab.alignment.nameless_graph import Flow, Tensor, Vertex
from onnxlab.alignment.nodes.grouping import alike
from onnxlab.alignment.nodes.pair_differences import Pair
from onnxlab.alignment.regions import Region

EQUAL = ("same", "renamed")


class WeightPair(NamedTuple):
    """A weight of A and its counterpart in B. One of them is None where there is no counterpart."""

    a: Tensor | None
    b: Tensor | None

    @property
    def status(self) -> str:
        a, b = self.a, self.b
        if not (a and b):
            return "removed" if a else "added"
        return "changed" if a.identity != b.identity else "same" if a.name == b.name else "renamed"


def pair(
    flows: Sequence[Flow], pairs: dict[Vertex, Pair], regions: Callable[[], list[Region]]
) -> list[WeightPair]:
    """In A's order. A weight that one model shares and the other repeats is in several pairs."""
    found = dict.fromkeys(
        (operands.a.root, operands.b.root)
        for vertex in flows[0].vertices
        if vertex.pair
        for operands in pairs[vertex].operands
        if operands.stored
    )
    taken = {tensor for both in found for tensor in both}

    def match(left: Iterable[Tensor], right: Iterable[Tensor], *keys: Callable[[Tensor], Hashable]) -> None:
        """Key by key, pair the weights that share it with one other. Equal values pair in any number."""
        for key in keys:
            left, right = ([t for t in dict.fromkeys(side) if t not in taken] for side in (left, right))
            for xs, ys in alike(left, right, key):
                if len(xs) == len(ys) == 1 or key in (_name_and_value, _value):
                    found.update(dict.fromkeys(zip(xs, ys, strict=False)))
                    taken.update(xs[: len(ys)], ys[: len(xs)])

    all_a, all_b = (flow.weights for flow in flows)
    # Finding the regions is slow, so do it only if both sides have a weight left that some node reads.
    if all(any(tensor.consumers and tensor not in taken for tensor in side) for side in (all_a, all_b)):
        for region in regions():
            match(_read_by(region.a), _read_by(region.b), _name_and_value, _value, _name, _size)
    unused_a, unused_b = ([tensor for tensor in side if not tensor.consumers] for side in (all_a, all_b))
    match(unused_a, unused_b, _name_and_value, _value)
    match(all_a, all_b, _name)
    partners: dict[Tensor, list[Tensor | None]] = {}
    for a, b in found:
        partners.setdefault(a, []).append(b)
    rows = [WeightPair(a, b) for a in all_a for b in partners.get(a, [None])]
    return rows + [WeightPair(None, b) for b in all_b if b not in taken]


def _read_by(vertices: list[Vertex]) -> list[Tensor]:
    return [tensor for vertex in vertices for tensor in vertex.operands if tensor.producer is None]


def _value(tensor: Tensor) -> Hashable:
    return tensor.identity


def _name(tensor: Tensor) -> Hashable:
    return tensor.name


def _name_and_value(tensor: Tensor) -> Hashable:
    return tensor.name, tensor.identity


def _size(tensor: Tensor) -> Hashable:
    return tensor.size if tensor.size > 1 else None
