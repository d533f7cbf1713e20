"""All that there is to say about one node, in A and in B."""

import pandas as pd

from onnxlab.errors import OptionError
from onnxlab.graph import Model, Node, types
from onnxlab.structure import attributes
from onnxlab.structure.alignment import Alignment
from onnxlab.views.tables import frame


def node_details(
    alignment: Alignment, scope: str, output_a: str | None, output_b: str | None
) -> pd.DataFrame:
    """The node or pair that a row of `Diff.nodes` stands for, as columns `field`, `a` and `b`."""
    a = _find(alignment.a, scope, output_a)
    b = alignment.partner.get(a) if a else _find(alignment.b, scope, output_b)
    if not (a or b):
        raise OptionError(f"No node makes {output_a or output_b!r} in scope {scope!r}. See `Diff.nodes`.")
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
        ((0, 0), "operator"): ".".join(filter(None, (node.domain, node.op))),
        ((0, 1), "name"): node.name,
    }
    found |= {
        ((1, 0), name): attributes.text(name, value) for name, value in attributes.effective(node).items()
    }
    found |= {((1, 0), name): f"a graph of {len(body.nodes):,} nodes" for name, body in node.bodies.items()}
    for rank, kind, names in ((2, "input", node.inputs), (3, "output", node.outputs)):
        found |= {
            ((rank, n), f"{kind} {n}"): _tensor(model, node, name) for n, name in enumerate(names) if name
        }
    return found


def _tensor(model: Model, node: Node, name: str) -> str:
    type_, weight = model.type_of(name, node.scope), model.constant(name, node.scope)
    if type_ is None:
        return name
    described = f"{types.type_name(type_)} {attributes.shape_text(type_)}".strip()
    values = described if weight is None else attributes.weight_text(weight)
    return f"{name}: {described}" + f" = {values}" * (values != described)
