"""Count what matches between two models, and note what differs outside the nodes."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from onnxlab.alignment import Alignment, interface
from onnxlab.alignment.nameless_graph import Tensor
from onnxlab.alignment.tensors.weight_pairs import EQUAL
from onnxlab.diffing import metadata
from onnxlab.diffing.outline import Tally
from onnxlab.wording import count

_SCORED = ("initializers", "inputs", "outputs", "nodes")


class Tallies:
    """The findings that a diff's verdict rests on. Each is computed on first use."""

    def __init__(self, alignment: Alignment) -> None:
        self._alignment = alignment

    @cached_property
    def fields(self) -> list[metadata.Field]:
        return metadata.rows(self._alignment.a, self._alignment.b)

    @cached_property
    def ports(self) -> list[dict[str, Any]]:
        alignment = self._alignment
        rewired = {vertex.role for vertex, pair in alignment.pairs.items() if vertex.role and pair.rewired}
        return interface.rows(alignment.a, alignment.b, alignment.interface, rewired)

    @cached_property
    def counts(self) -> dict[str, Tally]:
        """The rows of `Diff.summary`."""
        flow_a, flow_b = flows = self._alignment.flows
        pairs = self._alignment.pairs
        equal = min(sum(tensor not in self._unequal for tensor in flow.weights) for flow in flows)
        counts = {"initializers": Tally(equal, len(flow_a.weights), len(flow_b.weights))}
        for kind in ("input", "output"):
            counts[f"{kind}s"] = _tally(row["status"] for row in self.ports if row["kind"] == kind)
        nodes_a, nodes_b = ([vertex for vertex in flow.vertices if vertex.node] for flow in flows)
        matched = sum(vertex in pairs and not pairs[vertex].changed for vertex in nodes_a)
        counts["nodes"] = Tally(matched, len(nodes_a), len(nodes_b))
        for level in ("graph", "model"):
            counts[f"{level} fields"] = _tally(field.status for field in self.fields if field.level == level)
        return counts

    @cached_property
    def remarks(self) -> list[str]:
        """What rules out `same_graph` and shows in no node's status."""
        alignment = self._alignment
        found = metadata.differences(alignment.a, alignment.b, alignment.values)
        if any(row["status"] != "same" for row in self.ports):
            found.append("inputs or outputs differ")
        if self._a_function_returns_another_tensor():
            found.append("a function returns something else")
        if unread := sum(tensor.value < 0 for tensor in self._unequal):
            found.append(f"{count(unread, 'weight')} unread")
        return found

    @cached_property
    def same_graph(self) -> bool:
        flows, pairs = self._alignment.flows, self._alignment.pairs
        return (
            all(vertex.pair and not pairs[vertex].differs for flow in flows for vertex in flow.vertices)
            and not self._unequal
            and not self.remarks
        )

    @cached_property
    def identical(self) -> bool:
        a, b, values = self._alignment.a, self._alignment.b, self._alignment.values
        return (
            self.same_graph
            and all(pair.status == "same" for pair in self._alignment.pairs.values())
            and a.origin.originals == b.origin.originals
            and metadata.without_storage(a, values).SerializeToString(deterministic=True)
            == metadata.without_storage(b, values).SerializeToString(deterministic=True)
        )

    @property
    def score(self) -> float:
        if self.same_graph:
            return 1.0
        scored = [self.counts[kind] for kind in _SCORED]
        total = sum(tally.total_a + tally.total_b for tally in scored)
        # What differs may be in no row, such as an opset version, so one more item stands for that.
        return 2 * sum(tally.matched for tally in scored) / (total + 1)

    @cached_property
    def _unequal(self) -> set[Tensor]:
        """The weights of either model that are changed, added or removed."""
        differing = (both for both in self._alignment.weights if both.status not in EQUAL)
        return {tensor for both in differing for tensor in (both.a, both.b) if tensor}

    def _a_function_returns_another_tensor(self) -> bool:
        """A subgraph's outputs count for its owner, but a function has no owner."""
        return any(
            vertex.role and vertex.role.kind == "body output" and not vertex.owner and pair.differs
            for vertex, pair in self._alignment.pairs.items()
        )


def _tally(statuses: Iterable[str]) -> Tally:
    counts = Counter(statuses)
    return Tally(counts["same"], counts.total() - counts["added"], counts.total() - counts["removed"])
