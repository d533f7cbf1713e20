"""What ONNX says about operators."""

from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, helper
from onnx.defs import OpSchema

# For models that onnxlab builds. onnx's own default is newer than ONNX Runtime loads.
DEFAULT_OPSET = 21
DEFAULT_IR_VERSION = 10

COMMUTATIVE = frozenset(
    {"Add", "Mul", "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal"}
    | {"Max", "Min", "Sum", "Mean"}
)
RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
    | {"Dropout"}
)


def domain(name: str) -> str:
    """The default domain has two spellings; this is the one in use."""
    return "" if name == "ai.onnx" else name


@cache
def operators() -> dict[str, frozenset[str]]:
    """The names of the operators that ONNX defines, by domain."""
    known = onnx.defs.get_all_schemas()
    return {name: frozenset(s.name for s in known if s.domain == name) for name in {s.domain for s in known}}


@cache
def schema(domain: str, op: str, version: int | None) -> OpSchema | None:
    if version is None:
        return None
    try:
        return onnx.defs.get_schema(op, version, domain)
    except (onnx.defs.SchemaError, TypeError):  # TypeError: a version that is no 32-bit integer
        return None


@cache
def defaults(domain: str, op: str, version: int | None) -> dict[str, Any]:
    found = schema(domain, op, version)
    attributes = found.attributes.items() if found else ()
    return {name: value(entry.default_value) for name, entry in attributes if entry.default_value.type}


def value(attribute: AttributeProto) -> Any:
    """An attribute as a Python value. Tensors, graphs and types stay protos.

    So does an attribute that has no value of its own: one without a type, or a function's reference.
    """
    if attribute.ref_attr_name or not attribute.type:
        return attribute
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="surrogateescape")
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="surrogateescape") for text in attribute.strings]
    return helper.get_attribute_value(attribute)
