"""A whole model as a map of its blocks. Only one level is drawn at a time, so any size stays readable."""

import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from statistics import median

import networkx as nx

from onnxlab.views.picture_data import EdgeData, Kind, NodeData
from onnxlab.wording import count

_MOST_BOXES, _STRETCHES = 40, 12  # a level with more boxes is cut into this many stretches
_FEW_NODES = 4  # between blocks, up to this many nodes each keep a box
_MOST_PORTS = 4
_MOST_OF_A_LEVEL = 0.8  # a block with a larger share is drawn opened, or the level would say nothing
_ODD = 4  # a block whose figure is this many times the median of its series is kept apart
_EQUAL = ("same", "renamed")
_NUMBER = re.compile(r"[._ ]*\d+$")


@dataclass(frozen=True)
class Figures:
    """What colours a map: a figure for some of its nodes, in one model or in each of two."""

    values: Sequence[Mapping[str, float]]  # by key
    combine: Callable[[Iterable[float]], float]  # `max` or `sum`
    spell: Callable[[float], str]
    status: str | None = None  # a mark for each box that has a figure, in place of a shade

    def of(self, keys: Sequence[str]) -> list[float]:
        return [self.combine([0, *(side[key] for key in keys if key in side)]) for side in self.values]


@dataclass(frozen=True, eq=False)
class Part:
    """One box on the map: a node, a block, a series of like blocks, or a stretch of nodes or blocks."""

    kind: Kind
    label: str
    keys: tuple[str, ...]  # of the nodes in it, in the order of the graph
    block: str = ""  # the path of the block that it is, or lies in
    inside: tuple["Part", ...] = ()  # of a series or a stretch; a block's parts follow from the paths

    @property
    def opens(self) -> bool:
        return self.kind == "block" or bool(self.inside)


class BlockMap:
    """`graph` lists its nodes with producers first, and each of kind "node" has a `block`."""

    def __init__(self, graph: nx.DiGraph, title: str) -> None:
        self.graph = graph
        self._nodes = dict(graph.nodes.items())
        self._order = {key: place for place, key in enumerate(graph)}
        self._paths = {key: _split(node.get("block", "")) for key, node in self._nodes.items()}
        self._sizes = Counter(self._paths.values())  # how many nodes each block has of its own
        self.whole = Part("block", title, tuple(graph))

    @cached_property
    def blocks(self) -> list[str]:
        """The path of every block, parents included."""
        paths = dict.fromkeys(self._paths.values())
        return list(dict.fromkeys("/".join(path[:n]) for path in paths for n in range(1, len(path) + 1)))

    def blocks_within(self, keys: Collection[str]) -> set[str]:
        """The paths of the blocks that hold no other nodes than these."""
        outside = {path for key, path in self._paths.items() if key not in keys}
        return set(self.blocks) - {"/".join(path[:n]) for path in outside for n in range(1, len(path) + 1)}

    def parts(self, level: Part, figures: Figures | None = None) -> list[Part]:
        """The boxes that `level` opens into."""
        if level.inside:
            return _bounded(level.inside, level.block)
        blocks, nodes = self._divide(level.keys, level.block, level.block)
        blocks = list(self._folded(blocks, figures))
        parts = sorted([*blocks, *self._gathered(nodes, blocks, level.block)], key=self._end)
        return _bounded(parts, level.block)

    def way_to_node(self, key: str, figures: Figures | None = None) -> list[Part]:
        """The levels from the whole model down to the one on which the node has a box of its own."""
        way = [self.whole]
        while (part := next(each for each in self.parts(way[-1], figures) if key in each.keys)).opens:
            way.append(part)
        return way

    def way_to_block(self, block: str, figures: Figures | None = None) -> list[Part]:
        """The levels from the whole model down to the inside of a block."""
        path = _split(block)
        keys = tuple(key for key, each in self._paths.items() if each[: len(path)] == path)
        if not path:
            return [self.whole]
        above = [part for part in self.way_to_node(keys[0], figures)[1:] if len(part.keys) > len(keys)]
        return [self.whole, *above, Part("block", path[-1], keys, block)]

    def picture(self, parts: Sequence[Part], figures: Figures | None = None) -> nx.DiGraph:
        """The boxes, each under its position in `parts` as text, and the edges that lead down among them."""
        picture: nx.DiGraph = nx.DiGraph()
        boxes = [self._describe(part) for part in parts]
        if figures:
            self._colour(boxes, parts, figures)
        picture.add_nodes_from((str(number), box) for number, box in enumerate(boxes))
        holder = {key: number for number, part in enumerate(parts) for key in part.keys}
        edges: dict[tuple[str, str], EdgeData] = {}
        for key, target in holder.items():
            for source, edge in self.graph.pred[key].items():
                if holder.get(source, target) < target:
                    edges[str(holder[source]), str(target)] = _neutral(
                        edge, self._nodes[source]["kind"] == "input"
                    )
        picture.add_edges_from(edges)
        # Shapes and masks reach every block, and would bury the way that the data takes.
        kept = picture.edges if len(edges) < 1.5 * len(parts) else nx.transitive_reduction(picture).edges
        shown = [(source, target, {**edges[source, target]}) for source, target in sorted(kept)]
        picture.clear_edges()
        picture.add_edges_from(shown)
        return picture

    def _divide(self, keys: Sequence[str], block: str, level: str) -> tuple[list[Part], list[Part]]:
        """The blocks just inside `block`, and its own nodes. Labels are paths from `level`."""
        depth, inner, nodes = len(_split(block)), dict[str, list[str]](), list[Part]()
        for key in keys:
            if len(path := self._paths[key]) > depth:
                inner.setdefault(path[depth], []).append(key)
            else:
                nodes.append(self._single(key))
        blocks: list[Part] = []
        for name, members in inner.items():
            path_text = "/".join([*_split(block), name])
            nested = sum(len(self._paths[key]) > depth + 1 for key in members)
            is_most = len(members) > _MOST_OF_A_LEVEL * len(keys) and 2 * nested > len(members)
            if len(members) == len(keys) or (is_most and not _NUMBER.search(name)):
                more_blocks, more_nodes = self._divide(members, path_text, level)
                blocks, nodes = blocks + more_blocks, nodes + more_nodes
            elif len(members) == 1:
                nodes.append(self._single(members[0]))
            else:
                label = path_text.removeprefix(level).lstrip("/")
                blocks.append(Part("block", label, tuple(members), path_text))
        return sorted(blocks, key=self._end), sorted(nodes, key=self._end)

    def _folded(self, blocks: list[Part], figures: Figures | None) -> Iterator[Part]:
        """Neighbours in a numbered series become one box, if they are built alike and changed alike."""
        series: dict[str, list[Part]] = {}
        for block in blocks:
            series.setdefault(_NUMBER.sub("", block.label), []).append(block)
        for name, members in series.items():
            if len(members) == 1:
                yield members[0]
                continue
            odd = _odd_ones(members, figures)
            likeness = {part: part if part in odd else self._build(part) for part in members}
            for _, alike in groupby(members, likeness.__getitem__):
                if len(run := tuple(alike)) == 1:
                    yield run[0]
                else:
                    keys = sorted((key for part in run for key in part.keys), key=self._order.__getitem__)
                    parent = run[0].block.rpartition("/")[0]
                    yield Part("series", f"{name or 'block'} ×{len(run)}", tuple(keys), parent, run)

    def _build(self, block: Part) -> object:
        """What is equal for repeats of a block: the blocks inside, or else its operators, and its changes."""
        depth = len(_split(block.block))
        nodes = [self._nodes[key] for key in block.keys]
        inner = {self._paths[key][depth:] for key in block.keys} - {()}
        changes = Counter((node["op"], node["status"]) for node in nodes if node["status"] not in _EQUAL)
        return inner or {node["op"] for node in nodes}, changes

    def _gathered(self, singles: list[Part], blocks: list[Part], block: str) -> Iterator[Part]:
        """Many inputs or outputs share a box. So do the nodes between two blocks, if there are many.

        A node that is a module by itself, such as `q_proj`, counts as a block.
        """
        for kind in ("input", "output"):
            ports = [part for part in singles if part.kind == kind]
            yield from ports if len(ports) <= _MOST_PORTS else [_stretch(ports, block, kind)]
        nodes = [part for part in singles if part.kind == "node"]
        modules = [part for part in nodes if self._module(part)]
        if not (blocks or modules) or len(nodes) <= _FEW_NODES:
            yield from nodes
            return
        yield from modules
        nodes = [part for part in nodes if not self._module(part)]
        ends = sorted(map(self._end, [*blocks, *modules]))
        for _, between in groupby(nodes, lambda node: bisect_left(ends, self._end(node))):
            run = list(between)
            yield from run if len(run) <= 2 else [_stretch(run, block)]

    def _single(self, key: str) -> Part:
        node = self._nodes[key]
        return Part(node["kind"], node["op"], (key,), node.get("block", ""))

    def _module(self, part: Part) -> str:
        """The name of the block that a node has to itself, if any."""
        path = self._paths[part.keys[0]]
        return path[-1] if path and part.kind == "node" and self._sizes[path] == 1 else ""

    def _end(self, part: Part) -> int:
        return self._order[part.keys[-1]]

    def _describe(self, part: Part) -> NodeData:
        if not part.opens:
            box = NodeData(**self._nodes[part.keys[0]])  # type: ignore[typeddict-item]
            box["status"] = "same" if box["status"] in _EQUAL else box["status"]
            if module := self._module(part):
                box["note"] = module
            return box
        nodes = [self._nodes[key] for key in part.keys]
        statuses = Counter(node["status"] for node in nodes if node["status"] not in _EQUAL)
        status = "changed" if statuses else "same"
        if len(statuses) == 1 and (statuses.total() == len(nodes) or "reweighted" in statuses):
            (status,) = statuses
        note = count(len(nodes), "node")
        if statuses:
            note = f"{statuses.total():,} of {note} differ"
        elif part.kind == "collapsed" and not part.inside[0].opens:
            common = [op for op, _ in Counter(node["op"] for node in nodes).most_common(3)]
            note = ", ".join(common[:2]) + ", …" * (len(common) > 2)
        name = f"{part.inside[0].label} to {part.inside[-1].label}" if part.kind == "series" else part.block
        return NodeData(op=part.label, name=name, kind=part.kind, side="both", status=status, note=note)

    def _colour(self, boxes: list[NodeData], parts: Sequence[Part], figures: Figures) -> None:
        found = [figures.of(part.keys) for part in parts]
        # Sums are shaded by their share of this level. An error keeps one shade on every level.
        scale = found if figures.combine is sum else [figures.of(self.whole.keys)]
        top = max((value for values in scale for value in values), default=0)
        if math.isinf(top):  # A fault without a figure must not make all the others pale.
            top = max(filter(math.isfinite, figures.values[0].values()), default=0)
        for box, part, values in zip(boxes, parts, found, strict=True):
            box["status"] = "same"
            box["note"] = (
                count(len(part.keys), "node") if part.kind in ("block", "series") else self._module(part)
            )
            if any(values):
                box["note"] = " → ".join(map(figures.spell, values))
                if figures.status:
                    box["status"] = figures.status
                else:
                    box["heat"] = 1 if max(values) >= top else max(values) / top


def _odd_ones(series: list[Part], figures: Figures | None) -> set[Part]:
    if figures is None:
        return set()
    values = {part: max(figures.of(part.keys)) for part in series}
    usual = median(values.values())
    return {part for part, value in values.items() if value > _ODD * usual or value < usual / _ODD}


def _bounded(parts: Sequence[Part], block: str) -> list[Part]:
    """At most `_MOST_BOXES`. The inputs and outputs keep their own."""
    if len(parts) <= _MOST_BOXES:
        return list(parts)
    inner = [part for part in parts if part.kind not in ("input", "output")]
    if len(inner) < 2 * _STRETCHES:
        inner, parts = list(parts), []
    cuts = [len(inner) * n // _STRETCHES for n in range(_STRETCHES + 1)]
    stretches = [_stretch(inner[cuts[n] : cuts[n + 1]], block) for n in range(_STRETCHES)]
    inputs, outputs = ([part for part in parts if part.kind == kind] for kind in ("input", "output"))
    return [*inputs, *stretches, *outputs]


def _stretch(parts: Sequence[Part], block: str, noun: str = "node") -> Part:
    keys = tuple(key for part in parts for key in part.keys)
    names = [part.label for part in parts if part.kind in ("block", "series")]
    label = f"{names[0]} … {names[-1]}" if len(names) > 1 else count(len(keys), noun)
    return Part("collapsed", label, keys, block, tuple(parts))


def _neutral(edge: Mapping[str, str], from_input: bool) -> EdgeData:
    """Between blocks, an edge only says where data goes. The inputs' shapes would make the map too wide."""
    if from_input:
        return EdgeData(side="both", status="same", tensor="")
    side = "b" if edge["side"] == "b" else "a"
    return EdgeData(side=side, status="same", tensor=edge["tensor"], shape=edge.get("shape", ""))


def _split(block: str) -> tuple[str, ...]:
    return tuple(block.split("/")) if block else ()
