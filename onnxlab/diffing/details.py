"""What there is to say about one node in A and in B: its difference in a line, or all of its fields."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import zip_longest

import pandas as pd

from onnxlab.alignment import attributes
from onnxlab.alignment.alignment import Alignment
from onnxlab.alignment.nameless_graph import Tensor
from onnxlab.alignment.nodes.pair_differences import Pair
from onnxlab.alignment.weight_ids import Values
from onnxlab.errors import OptionError
from onnxlab.graph import Model, Node
from onnxlab.graph.analysis.shapes import named_shape
from onnxlab.graph.ops import types
from onnxlab.graph.storage import weights
from onnxlab.views.tables import frame

_MOST_REMARKS = 8  # a wide Concat may differ in every input


def difference(pair: Pair, values: Values) -> str:
    """What differs, in words."""
    a, b = pair.a.node, pair.b.node
    assert a and b
    if not pair.differs:
        return ""
    if _operator(a) != _operator(b):
        return f"operator: {_operator(a)} → {_operator(b)}"
    found = attributes.differences(a, b, values) if pair.a.setting != pair.b.setting else []
    if list(map(bool, a.outputs)) != list(map(bool, b.outputs)):
        found.append(f"outputs: {list(a.outputs)} → {list(b.outputs)}")
    if pair.rewired_bodies or a.bodies.keys() != b.bodies.keys():
        found.append("the inputs or outputs of a body differ")
    found += _operand_differences(pair, a, b)
    if len(found) > _MOST_REMARKS:
        found[_MOST_REMARKS - 1 :] = [f"and {len(found) - _MOST_REMARKS + 1:,} more"]
    return "; ".join(found)


def _operator(node: Node) -> str:
    return ".".join(filter(None, (node.domain, node.op, node.proto.overload)))


def _operand_differences(pair: Pair, a: Node, b: Node) -> Iterator[str]:
    position = _positions(a, b)
    in_a = set(pair.a.operands)
    for tensor in pair.extra:
        names, verb = ((tensor.name, ""), "removed") if tensor in in_a else (("", tensor.name), "added")
        yield f"input {position(*names)} {verb}"
    before = Counter(x.root.identity for x, _, _ in pair.rewired)
    after = Counter(y.root.identity for _, y, _ in pair.rewired)
    if len(pair.rewired) > 1 and before == after:
        yield "inputs swapped"
    else:
        yield from (
            f"input {position(x.name, y.name)} rewired: {x.name} → {y.name}" for x, y, _ in pair.rewired
        )
    for x, y, _ in pair.reweighted:
        yield f"input {position(x.name, y.name)}: {_reweighting(x.root, y.root)}"


def _positions(a: Node, b: Node) -> Callable[[str, str], int]:
    """Where two operands are read. A node may read a tensor twice, and they may have traded places."""
    places: dict[tuple[str, str], list[int]] = {}
    for index, names in reversed(list(enumerate(zip_longest(a.inputs, b.inputs, fillvalue="")))):
        places.setdefault(names, []).append(index)

    def position(x: str, y: str) -> int:
        if found := places.get((x, y)):
            return found.pop()
        return a.inputs.index(x) if x else b.inputs.index(y)

    return position


def _reweighting(x: Tensor, y: Tensor) -> str:
    assert x.weight is not None and y.weight is not None
    if weights.unread(x.weight) or weights.unread(y.weight):
        return "unread"
    before, after = attributes.weight_text(x.weight), attributes.weight_text(y.weight)
    return f"{before} → {after}" if before != after else "values differ"


def node_details(
    alignment: Alignment, scope: str, output_a: str | None, output_b: str | None
) -> pd.DataFrame:
    """The node or pair that a row of `Diff.nodes` stands for, as columns `field`, `a` and `b`."""
    a = _find(alignment.a, scope, output_a)
    b = alignment.partner.get(a) if a else _find(alignment.b, scope, output_b)
    if not (a or b):
        raise OptionError(f"No node makes {output_a or output_b!r} in scope {scope!r}. See `Diff.nodes`.")
    return both_sides(alignment, a, b)


def both_sides(alignment: Alignment, a: Node | None, b: Node | None) -> pd.DataFrame:
    left, right = _fields(alignment.a, a), _fields(alignment.b, b)
    rows = [
        (field, left.get((rank, field)), right.get((rank, field))) for rank, field in sorted(left | right)
    ]
    return frame(rows, {"field": "string", "a": "string", "b": "string"})


def _find(model: Model, path: str, output: str | None) -> Node | None:
    scopes = (scope for scope in model.scopes if scope.path == path)
    return next((node for scope in scopes for node in scope.nodes if node.id == output), None)


def _fields(model: Model, node: Node | None) -> dict[tuple[tuple[int, int], str], str]:
    """Each field under a key that sorts it into place."""
    if node is None:
        return {}
    found = {
        ((0, 0), "operator"): _operator(node),
        ((0, 1), "name"): node.name,
    }
    found |= {
        ((1, 0), name): attributes.text(name, value) for name, value in attributes.effective(node).items()
    }
    found |= {((1, 0), name): f"a {len(body.nodes):,}-node graph" for name, body in node.bodies.items()}
    for rank, kind, names in ((2, "input", node.inputs), (3, "output", node.outputs)):
        found |= {
            ((rank, n), f"{kind} {n}"): _tensor(model, node, name) for n, name in enumerate(names) if name
        }
    return found


def _tensor(model: Model, node: Node, name: str) -> str:
    type_, weight = model.type_of(name, node.scope), model.constant(name, node.scope)
    if type_ is None:
        return name
    described = f"{types.type_name(type_)} {types.shape_text(named_shape(model, name, node.scope))}".strip()
    values = described if weight is None else attributes.weight_text(weight)
    return f"{name}: {described}" + f" = {values}" * (values != described)
