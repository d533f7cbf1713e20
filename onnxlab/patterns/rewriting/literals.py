"""Give a value on a rule's right side the type that its place needs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, defs, helper, numpy_helper

from onnxlab.graph import Model
from onnxlab.graph.ops import schemas, types
from onnxlab.patterns.language import spelling
from onnxlab.patterns.rewriting.inference import Unfit

_SCALARS = {
    AttributeProto.FLOAT: TensorProto.FLOAT,
    AttributeProto.INT: TensorProto.INT64,
    AttributeProto.STRING: TensorProto.STRING,
}
_LISTS = {
    AttributeProto.FLOATS: TensorProto.FLOAT,
    AttributeProto.INTS: TensorProto.INT64,
    AttributeProto.STRINGS: TensorProto.STRING,
}


class Ties:
    """Which tensors must have one type, going by the schemas of some nodes."""

    def __init__(self) -> None:
        self._groups: dict[str, list[list[str]]] = {}

    def add(self, node: NodeProto, schema: defs.OpSchema | None) -> None:
        if schema is None and node.op_type == "SimplifiedLayerNormalization":
            schema = defs.get_schema("LayerNormalization")  # whose inputs and first output it shares
        if schema is None:
            return
        groups: dict[str, list[str]] = {}  # by the schema's type variable
        for names, parameters in ((node.input, schema.inputs), (node.output, schema.outputs)):
            for position, name in enumerate(names):
                if name and parameters and (formal := _formal(parameters, position)).is_homogeneous:
                    groups.setdefault(formal.type_str, []).append(name)
                    self._groups.setdefault(name, []).append(groups[formal.type_str])

    def of(self, name: str) -> Iterator[str]:
        """The tensors that must have this one's type, the nearest first."""
        found, seen = [name], {name}
        for current in found:
            for other in (other for group in self._groups.get(current, ()) for other in group):
                if other not in seen:
                    seen.add(other)
                    found.append(other)
                    yield other


def _formal(parameters: Sequence[defs.OpSchema.FormalParameter], position: int) -> Any:
    return parameters[min(position, len(parameters) - 1)]  # the last one may be variadic


def as_array(value: Any) -> np.ndarray:
    """A literal's or a capture's value, with all its digits."""
    array = np.asarray(value) if isinstance(value, int | float | str | list) else spelling.as_array(value)
    if array is None or (array.dtype == object and not all(isinstance(x, str) for x in array.flat)):
        what = "a function's attribute" if isinstance(value, AttributeProto) else spelling.spell(value)
        raise Unfit(f"{what} cannot become a tensor")
    return array


def is_text(array: np.ndarray) -> bool:
    return array.dtype.kind in "OU"


def is_whole(array: np.ndarray) -> bool:
    return array.dtype.kind in "iub" or not array.size


def allowed_types(schema: defs.OpSchema | None, position: int) -> list[int]:
    """The element types that an input may have; none without a schema."""
    names: list[str] = []
    if schema and schema.inputs:
        # An input's own `types` would be shorter, but onnx 1.20 cannot hand that to Python.
        kind = _formal(schema.inputs, position).type_str
        constraints = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
        names = sorted(constraints.get(kind, [kind]))
    return [number for name in names if (number := types.dtypes().get(name.removeprefix("tensor(")[:-1]))]


def natural_type(array: np.ndarray, allowed: list[int], beside: list[int]) -> int:
    """For a value that no other tensor decides. It follows the floats beside it, as Pow's exponent should."""
    if is_text(array):
        return TensorProto.STRING
    floats = [number for number in beside if "float" in types.dtype_name(number)]
    whole = [TensorProto.INT64] if is_whole(array) else []
    if not allowed:
        return [*whole, *floats, TensorProto.FLOAT][0]
    return next(number for number in (*floats, *whole, TensorProto.FLOAT, *allowed) if number in allowed)


def converted(array: np.ndarray, element_type: int) -> np.ndarray:
    """Raises `Unfit` where the values would change by more than rounding."""
    try:
        return types.converted(array, element_type)
    except ValueError as error:
        name = types.dtype_name(element_type)
        raise Unfit(f"{spelling.spell(array)} does not fit the type {name} that its place needs") from error


def attribute_kind(model: Model, node: NodeProto, name: str, schema: defs.OpSchema | None) -> int | None:
    """From the schema or else, for a function or a custom operator, from how the model uses it."""
    if schema:
        declared: Any = schema.attributes.get(name)
        return int(declared.type) if declared else None
    if node.op_type in schemas.RUNTIME_OPERATORS and name == "epsilon":
        return AttributeProto.FLOAT
    if function := model.functions.get((schemas.domain(node.domain), node.op_type, "")):
        inside = (a for scope in function.walk() for inner in scope.nodes for a in inner.proto.attribute)
        return next((a.type for a in inside if a.ref_attr_name == name), None)
    others = (other for scope in model.scopes for other in scope.by_op.get(node.op_type, ()))
    other = next((other for other in others if other.domain == node.domain), None)
    return next((a.type for a in other.proto.attribute if a.name == name), None) if other else None


def attribute(name: str, value: Any, kind: Any) -> AttributeProto:
    """The kind, if it is known, decides between 1, 1.0 and [1]."""
    if isinstance(value, AttributeProto):  # a reference to a function's attribute
        return AttributeProto(name=name, type=value.type, ref_attr_name=value.ref_attr_name)
    try:
        if kind == AttributeProto.TENSOR and not isinstance(value, TensorProto):
            value = numpy_helper.from_array(np.asarray(spelling.as_array(value)))
        elif kind in _SCALARS or kind in _LISTS:
            items = converted(as_array(value), (_SCALARS | _LISTS)[kind]).reshape(-1).tolist()
            value = items[0] if kind in _SCALARS and len(items) == 1 else items
        elif isinstance(value, np.ndarray):
            value = value.item() if value.size == 1 and value.dtype.kind == "f" else value.tolist()
        return helper.make_attribute(name, value, attr_type=kind)
    except (TypeError, ValueError, OverflowError, NotImplementedError, AssertionError) as error:
        raise Unfit(f"{spelling.spell(value)} does not fit the attribute {name}") from error
