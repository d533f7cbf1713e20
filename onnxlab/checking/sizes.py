"""`sizes`: each dynamic dimension really takes other sizes, and outputs have their declared shapes."""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from onnxlab.checking.examinee import Examinee, Session, Values
from onnxlab.checking.finding import Finding, Skipped, name_of
from onnxlab.errors import RunError
from onnxlab.graph import Node
from onnxlab.graph.analysis import traits
from onnxlab.graph.editing import cutting, tapping
from onnxlab.graph.ops import types
from onnxlab.inputs.feeds import TooLarge
from onnxlab.runners import OutOfMemory, Timeout
from onnxlab.wording import quoted

_LONG = 513  # tokens: just past the commonest table of positions
_COSTLY = 100  # From this size on, one row has to do.
_BATCHES = (1, 2, 3, 5)


class Outcome(NamedTuple):
    """How the model took one feed."""

    feed: Values
    error: str = ""
    misshapen: str = ""  # the first output that has another shape than it declares
    shapes: str = ""  # both of them, in words
    has_other_rank: bool = False

    @property
    def is_fine(self) -> bool:
        return not (self.error or self.misshapen)


def outcome(examinee: Examinee, feed: Values) -> Outcome:
    try:
        with examinee.session.running() as runner:
            outputs = runner.run(feed)
    except (Timeout, OutOfMemory):
        raise
    except RunError as error:
        return Outcome(feed, str(error))
    sizes = {
        name: size
        for input, shape in examinee.shapes.items()
        if isinstance(feed[input], np.ndarray)
        for name, size in zip(shape, feed[input].shape, strict=False)
    }
    state = examinee.pair.interfaces.a.wiring
    for name, value in outputs.items():
        declared = types.shape(examinee.model.main.declared.get(name))
        # A merged decoder returns nothing for the part of its cache that stays.
        if declared and isinstance(value, np.ndarray) and (value.size or name not in state):
            wanted = tuple(sizes.get(size) if isinstance(size, str) else size for size in declared)
            if types.shapes_clash(wanted, value.shape):
                made, stated = types.shape_text(value.shape), types.shape_text(declared)
                shapes = f"{name!r} is {made}, but is declared as {stated}"
                if len(declared) == value.ndim:
                    sized = zip(declared, wanted, value.shape, strict=True)
                    off = (f"{dim} = {size}" for dim, size, real in sized if size not in (None, dim, real))
                    shapes += f", with {listed}" if (listed := ", ".join(off)) else ""
                return Outcome(feed, "", name, shapes, len(declared) != value.ndim)
    return Outcome(feed)


def check(examinee: Examinee) -> Finding:
    dimensions = examinee.dimensions
    names = [name for name in dimensions.free if name not in dimensions.following()]
    first = outcome(examinee, examinee.first.a)
    if first.error:  # Nothing ran. Only a Reshape shows that the sizes are to blame, and not the values.
        node = failing_node(examinee.session, first.feed)
        if not (names and node and node.op == "Reshape"):
            raise Skipped(first.error)
        return _failure(examinee, f"At the sizes tried for {quoted(names)}", first, None)
    if not (names or first.is_fine):
        return _failure(examinee, "On the first sample", first, None)
    if not names:
        raise Skipped("No dimension is left dynamic. The outputs have their declared shapes.")
    said, done = [], set()
    for name in sorted(names, key=lambda name: name != examinee.batch):  # The others rely on a batch of one.
        if name in done:
            continue
        size, group = examinee.first.sizes[name], [name]
        tried = _tried(examinee, group)
        peers = [other for other in names if examinee.first.sizes[other] == size]
        alike = [other for other in peers if dimensions.roles[other].kind == dimensions.roles[name].kind]
        for wider in (alike, peers):  # One dimension may go by several names, and an image be square.
            is_stuck = _is_frozen(tried, size) and len(wider) > len(group)
            if is_stuck and not _is_frozen(together := _tried(examinee, wider), size):
                group, tried = wider, together
        done.update(group)
        label = " = ".join(map(repr, group))
        good = next((each for each in tried.values() if each.is_fine), None)
        is_design = examinee.batch not in group and not _is_frozen(tried, size)
        for other, each in sorted(tried.items(), key=lambda item: item[0] == 1):
            if each.has_other_rank or not (each.is_fine or is_design):
                if each.misshapen and not (first.is_fine or each.has_other_rank):  # This size is innocent.
                    return _failure(examinee, "On the first sample", first, good)
                return _failure(examinee, f"With {label} = {other}", each, good)
        said.append(_described(examinee, group, label, tried))
    return Finding("holds", "; ".join(said) + ".", "", examinee.experiment(examinee.model, examinee.samples))


def _at(examinee: Examinee, group: Sequence[str], size: int) -> Outcome:
    """A decoder need only take a prompt with an empty cache, and one token with a full one."""
    sizes, dimensions = dict.fromkeys(group, size), examinee.dimensions
    if size >= _COSTLY and examinee.batch not in group:
        sizes |= examinee.with_rows(1)
    found = outcome(examinee, examinee.resized(sizes))
    if found.error and (decoder := examinee.pair.interfaces.a.decoder) and dimensions.has_cache:
        if any(map(dimensions.is_cache, group)):
            phase = {str(examinee.shapes[decoder.tokens][-1]): 1}
        else:
            phase = dict.fromkeys(filter(dimensions.is_cache, dimensions.names), 0)
        return outcome(examinee, examinee.resized(sizes | phase))
    return found


def _tried(examinee: Examinee, group: Sequence[str]) -> dict[int, Outcome]:
    """A stride lets multiples pass, and a table of positions smaller sizes. What is frozen takes neither."""
    dimensions, size = examinee.dimensions, examinee.first.sizes[group[0]]
    wanted = {1, size // 2, size, size + 1, 2 * size, 2 * size + 3} - {0}
    if examinee.batch in group:
        wanted = {size, *_BATCHES}
    elif dimensions.roles[group[0]].kind == "other" and len(group) == 1 and not dimensions.is_cache(group[0]):
        is_text = any(group[0] in shape and len(shape) <= 3 for shape in examinee.shapes.values())
        wanted |= {_LONG} if is_text else set()
    tried = {}
    for each in sorted(wanted):
        with suppress(TooLarge, Timeout, OutOfMemory):  # Those are this machine's limits.
            tried[each] = _at(examinee, group, each)
    return tried


def _is_frozen(tried: dict[int, Outcome], size: int) -> bool:
    """Size 1 may broadcast, and a stride may round a near size to the same, so neither counts."""
    far = (each for other, each in tried.items() if other > 1 and not 2 * size / 3 < other < 3 * size / 2)
    return not (all(each.is_fine for each in tried.values()) or any(each.is_fine for each in far))


def _described(examinee: Examinee, group: Sequence[str], label: str, tried: dict[int, Outcome]) -> str:
    taken = [size for size, each in tried.items() if each.is_fine]
    refused = [size for size in tried if size not in taken]
    if not taken:
        return f"{label} could not be varied"
    if not refused:
        return f"{label} takes sizes from {min(taken)} to {max(taken)}"
    if min(refused) < max(taken):
        return f"{label} takes {_listed(taken)} but not {_listed(refused)}, as with a stride or a least size"
    between = range(max(taken), min(refused))
    if not _at(examinee, group, between[-1]).is_fine:
        between = between[: bisect.bisect(between, False, key=lambda n: not _at(examinee, group, n).is_fine)]
    return f"{label} takes sizes from {min(taken)} up to a limit of {between[-1]}"


def _listed(sizes: Sequence[int]) -> str:
    return ", ".join(map(str, sizes))


def _failure(examinee: Examinee, when: str, bad: Outcome, good: Outcome | None) -> Finding:
    session = examinee.session
    node = failing_node(session, bad.feed) if bad.error else session.flat.main.producers.get(bad.misshapen)
    detail = f"{when}, " + (f"the model fails: {bad.error}." if bad.error else f"{bad.shapes}.")
    if node and good:
        with suppress(RunError):
            sources = node.reads if bad.error else node.outputs
            if frozen := next(_frozen_reshapes(session, sources, good.feed, bad.feed), None):
                node, detail = frozen, f"{detail} A Reshape has this size as a constant."
    return Finding("fails", detail, name_of(node), examinee.experiment(examinee.model, [bad.feed]))


def failing_node(session: Session, feed: Values) -> Node | None:
    """The first node that refuses a feed. An engine's message may name none, so the graph is bisected."""
    nodes = [node for node in session.flat.main.order if _makes_tensor(session, node)]

    def fails(last: int) -> bool:
        try:
            with session.tapped([node.id for node in nodes[: last + 1]], tapping.shape_of) as runner:
                runner.run(feed)
        except RunError:
            return True
        return False

    place = bisect.bisect(range(len(nodes)), False, key=fails)
    return nodes[place] if place < len(nodes) else None


def _makes_tensor(session: Session, node: Node) -> bool:
    type_ = session.flat.type_of(node.id)
    return node.op not in {"Constant", *traits.CONTAINERS} and (not type_ or type_.HasField("tensor_type"))


def _frozen_reshapes(session: Session, sources: Sequence[str], good: Values, bad: Values) -> Iterator[Node]:
    """With a -1 in its target, such a Reshape runs, and only a later node fails.

    It hands an axis on at the good size, and still gives that size when the axis has another.
    """
    nodes = [node for node in cutting.upstream(session.flat, sources, ()).nodes if node.op == "Reshape"]
    names = list(dict.fromkeys(name for node in nodes for name in (node.inputs[0], node.id)))
    if not nodes:
        return
    with session.tapped(names, tapping.shape_of) as runner:
        before, after = (dict(zip(names, runner.run(each).values(), strict=True)) for each in (good, bad))
    for node in nodes:
        shapes = (run[name] for run in (before, after) for name in (node.inputs[0], node.id))
        if any(old == kept == still != new for old, kept, new, still in zip(*shapes, strict=False)):
            yield node
