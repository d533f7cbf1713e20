"""The inputs and outputs of two models, side by side."""

from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from onnx import TypeProto, ValueInfoProto

from onnxlab.alignment.nameless_graph import Role
from onnxlab.graph import Model
from onnxlab.graph.ops import types
from onnxlab.graph.ports import Port, pair_names

COLUMNS = {
    "kind": "string",
    "status": "string",
    "name_a": "string",
    "name_b": "string",
    "dtype_a": "string",
    "dtype_b": "string",
    "shape_a": "object",
    "shape_b": "object",
    "detail": "string",
}


class Interface(NamedTuple):
    """Which inputs and outputs of A stand for which of B."""

    inputs: list[Port]
    outputs: list[Port]


class _Declared(NamedTuple):
    """Where a model lists an input or output, and with which type. It may list one several times."""

    positions: list[int]
    types: list[TypeProto]


def pair(a: Model, b: Model, names: Mapping[str, str]) -> Interface:
    """By `names`, then by equal name, then by position. Inputs with a default never pair by position."""
    inputs = pair_names(a.fed_inputs, b.fed_inputs, names)
    inputs += pair_names(_with_default(a), _with_default(b), names, by_position=False)
    return Interface(inputs, pair_names(a.main.outputs, b.main.outputs, names))


def _with_default(model: Model) -> list[str]:
    if model.proto.ir_version < 4:  # then every initializer had to be listed, and none could be fed
        return []
    return [name for name in model.main.inputs if name in model.main.initializers]


def rows(a: Model, b: Model, ports: Interface, rewired: Container[Role]) -> list[dict[str, Any]]:
    """A row for each port. `rewired` are the outputs that come from another place."""
    graph_a, graph_b = a.proto.graph, b.proto.graph
    kinds = [
        ("input", ports.inputs, graph_a.input, graph_b.input),
        ("output", ports.outputs, graph_a.output, graph_b.output),
    ]
    found = []
    for kind, listed, values_a, values_b in kinds:
        paired = [port for port in listed if port.a is not None and port.b is not None]
        in_a = _declared(values_a, {port.a for port in paired})
        in_b = _declared(values_b, {port.b for port in paired})
        for port in listed:
            row = _row(port, in_a.get(port.a), in_b.get(port.b), Role(kind, port) in rewired)
            found.append({"kind": kind} | row)
    return found


def _declared(values: Iterable[ValueInfoProto], paired: set[str | None]) -> dict[str | None, _Declared]:
    """Positions count the paired ones only, so that one removal does not move all the rest."""
    found: dict[str | None, _Declared] = {}
    position = 0
    for value in values:
        entry = found.setdefault(value.name, _Declared([], []))
        entry.positions.append(position)
        entry.types.append(value.type)
        position += value.name in paired
    return found


def _row(port: Port, a: _Declared | None, b: _Declared | None, rewired: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"name_a": port.a, "name_b": port.b, "detail": ""}
    for side, declared in (("a", a), ("b", b)):
        if declared:
            row[f"dtype_{side}"] = types.type_name(declared.types[0])
            row[f"shape_{side}"] = types.shape(declared.types[0])
    if not (a and b):
        return row | {"status": "removed" if a else "added"}
    facts = {
        "type": (row["dtype_a"], row["dtype_b"]),
        "shape": (list(map(_inner_shape, a.types)), list(map(_inner_shape, b.types))),
        "position": (a.positions, b.positions),
    }
    found = [f"{name}: {_text(x)} → {_text(y)}" for name, (x, y) in facts.items() if x != y]
    if rewired:
        found.append("comes from another node")
    status = "changed" if found else "same" if port.a == port.b else "renamed"
    return row | {"status": status, "detail": "; ".join(found)}


def _inner_shape(type_: TypeProto) -> types.Shape | None:
    """The shape of a tensor, or of the tensors in a sequence, map or optional."""
    while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
        type_ = type_.map_type.value_type if kind == "map_type" else getattr(type_, kind).elem_type
    return types.shape(type_)


def _text(fact: Any) -> str:
    if isinstance(fact, list):
        return ", ".join(map(_text, fact))
    return str(fact) if isinstance(fact, str | int) else types.shape_text(fact) or "unknown"
