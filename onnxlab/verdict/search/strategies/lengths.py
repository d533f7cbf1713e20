"""Lengths just past a cut, a window or a cap that a changed node has."""

from collections.abc import Iterator

from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import uses
from onnxlab.verdict.search.edge_cases import Attempt, EdgeCase
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.wording import quote

_ENDLESS = 1 << 20  # From here on, a constant stands for "no limit".
_THINNED = 4  # A list of what passed some test takes this many times as many candidates.


def edges(space: InputSpace, model: Model, node: Node) -> Iterator[EdgeCase]:
    why = f"{node.op} {quote(node.id)}"
    for axis, length in _lengths_by_axis(model, node):
        yield EdgeCase(
            "limits", f"{why} keeps {length:,} along an axis", _along(space, model, node, axis, length)
        )
    if node.op == "NonMaxSuppression" and (most := uses.number(model, node, 2, "int")):
        yield EdgeCase("limits", f"{why} keeps {most:g} boxes", longer_than(space, _THINNED * int(most)))
    if node.op == "Trilu" and (band := uses.number(model, node, 1, "int")):
        yield EdgeCase(
            "limits", f"{why} keeps a band of {abs(band):g}", longer_than(space, int(abs(band)) + 1)
        )
    for length in _ending_on_padding(model, node) if node.op == "Pad" else ():
        ending = Attempt(
            f"{{0}} {{1}} {length:,}", sizes=dict.fromkeys(space.dims("other", "audio", "image"), length)
        )
        yield EdgeCase(
            "limits", f"{why} is read only where a window ends on it", [ending] * bool(ending.sizes)
        )
    for name, size in node.attributes.items() if node.domain else ():
        if "window" in name and isinstance(size, int):
            yield EdgeCase("limits", f"{why} has a window of {size}", longer_than(space, size + 1))


def longer_than(space: InputSpace, length: int, names: list[str] | None = None) -> list[Attempt]:
    """Without `names`, the dimensions are guessed."""
    names = names or space.dims("other", "audio") or space.dims("image") or space.dims("batch")
    names = [name for name in names if space.sizes[name] <= length < _ENDLESS]
    when = f"{{0}} {{1}} more than {length:,}"
    return [Attempt(when, sizes={name: length + 1}, beside=space.small_batch()) for name in names[:2]]


def _lengths_by_axis(model: Model, node: Node) -> Iterator[tuple[int, int]]:
    """How long a Slice or a Resize lets its result be, counted from either end."""
    if node.op == "Slice":
        starts, ends, axes = (_integers(model, node, place) for place in (1, 2, 3))
        for bounds in ([-each for each in starts], ends):
            places = axes if node.input(3) else range(len(bounds))
            yield from ((axis, n) for axis, n in zip(places, bounds, strict=False) if 1 < n < _ENDLESS)
    elif node.op == "Resize":  # Shrinking takes other rules than enlarging.
        sizes = _integers(model, node, 3)
        yield from zip(node.attributes.get("axes") or range(len(sizes)), sizes, strict=False)


def _ending_on_padding(model: Model, pad: Node) -> Iterator[int]:
    """Lengths at which a stride leaves no padding over. For a stride of 2, the odd sizes see to that."""
    pads = _integers(model, pad, 1)
    for reader, _ in uses.consumers(model, pad.scope, pad.id) if pads and not pad.input(3) else ():
        stride = (reader.attributes.get("strides") or [1])[-1]
        kernel = reader.attributes.get("kernel_shape") or uses.operand_shape(model, reader, 1)
        if stride > 2 and kernel and isinstance(kernel[-1], int):
            yield kernel[-1] + (stride - pads[len(pads) // 2 - 1] - pads[-1]) % stride + stride


def _integers(model: Model, node: Node, position: int) -> list[int]:
    value = uses.constant(model, node, position)
    return [] if value is None else list(map(int, value.ravel()))


def _along(space: InputSpace, model: Model, node: Node, axis: int, length: int) -> list[Attempt]:
    shape = uses.operand_shape(model, node, 0)
    if shape is not None and not (-len(shape) <= axis < len(shape) and not isinstance(shape[axis], int)):
        return []
    size = shape[axis] if shape else None
    if isinstance(size, str) and (name := space.feeds.dimensions.main(size)) in space.sizes:
        return longer_than(space, length, [name])
    return longer_than(space, length) + longer_than(space, _THINNED * length)
