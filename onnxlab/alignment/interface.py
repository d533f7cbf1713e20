"""The inputs and outputs of two models, side by side."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from onnx import TypeProto

from onnxlab.graph import Model
from onnxlab.graph.ops import types
from onnxlab.graph.ports import pair_names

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


class Port(NamedTuple):
    kind: str  # input or output
    a: str | None
    b: str | None


def pair(a: Model, b: Model, names: Mapping[str, str]) -> list[Port]:
    """By `names`, then by equal name, then by position. Inputs with a default never pair by position."""
    inputs = pair_names(a.fed_inputs, b.fed_inputs, names)
    inputs += pair_names(_optional(a), _optional(b), names, by_position=False)
    ends = {"input": inputs, "output": pair_names(a.main.outputs, b.main.outputs, names)}
    return [Port(kind, port.a, port.b) for kind, ports in ends.items() for port in ports]


def _optional(model: Model) -> list[str]:
    return [name for name in _listed(model, "input") if name in model.main.initializers]


def _listed(model: Model, kind: str) -> list[str]:
    if kind == "output":
        return model.main.outputs
    return model.main.inputs if model.proto.ir_version >= 4 else model.fed_inputs


def rows(a: Model, b: Model, ports: list[Port], rewired: set[Port]) -> list[dict[str, Any]]:
    """`rewired` are the outputs that come from another place."""
    paired = [port for port in ports if None not in port]
    sides = _describe(a, {port[:2] for port in paired}), _describe(b, {port[::2] for port in paired})
    return [_row(port, sides[0].get(port[:2]), sides[1].get(port[::2]), port in rewired) for port in ports]


class _Declared(NamedTuple):
    positions: list[int]
    types: list[TypeProto]


def _describe(model: Model, paired: set[tuple[Any, ...]]) -> dict[tuple[Any, ...], _Declared]:
    """Positions count the paired ones only, so that one removal does not move all the rest."""
    found: dict[tuple[Any, ...], _Declared] = {}
    for kind, values in (("input", model.proto.graph.input), ("output", model.proto.graph.output)):
        position = 0
        for value in values:
            entry = found.setdefault((kind, value.name), _Declared([], []))
            entry.positions.append(position)
            entry.types.append(value.type)
            position += (kind, value.name) in paired
    return found


def _row(port: Port, a: _Declared | None, b: _Declared | None, rewired: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"kind": port.kind, "name_a": port.a, "name_b": port.b, "detail": ""}
    for side, declared in (("a", a), ("b", b)):
        if declared:
            row[f"dtype_{side}"] = types.type_name(declared.types[0])
            row[f"shape_{side}"] = types.shape(declared.types[0])
    if not (a and b):
        return row | {"status": "removed" if a else "added"}
    facts = {
        "type": (row["dtype_a"], row["dtype_b"]),
        "shape": tuple([_inner_shape(type_) for type_ in side.types] for side in (a, b)),
        "position": (a.positions, b.positions),
    }
    found = [f"{name}: {_text(x)} → {_text(y)}" for name, (x, y) in facts.items() if x != y]
    found += ["comes from another node"] * rewired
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
