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

# The operators that ONNX Runtime adds to the default domain.
RUNTIME_OPERATORS = frozenset(
    {"SimplifiedLayerNormalization", "Affine", "Crop", "DynamicSlice", "ImageScaler", "Scale", "ScaledTanh"}
    | {
        "ParametricSoftplus",
        "MemcpyFromHost",
        "MemcpyToHost",
        "DisentangledAttention_TRT",
        "EfficientNMS_TRT",
    }
    | {"MultilevelCropAndResize_TRT", "PyramidROIAlign_TRT"}
)
# ONNX Runtime also runs these in the opsets before ONNX had them, and its optimizer writes them there.
EARLY_OPERATORS = frozenset({"LayerNormalization"})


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
    """The operator as it is in that opset; None if ONNX does not define it there."""
    if version is None:
        return None
    try:
        return onnx.defs.get_schema(op, version, domain)
    except (onnx.defs.SchemaError, TypeError):  # TypeError: a version that is no 32-bit integer
        return None


def counts_outputs(domain: str, op: str, version: int | None) -> bool:
    """Whether an omitted last output still matters: a Split makes as many parts as it lists outputs."""
    found = schema(domain, op, version)
    if found is None:  # ONNX Runtime's own operators only have optional outputs. Of others nothing is known.
        return domain not in ("", "com.microsoft")
    is_variadic = bool(found.outputs) and found.outputs[-1].option == OpSchema.FormalParameterOption.Variadic
    return is_variadic or op == "BatchNormalization"  # which trains when it has further outputs


@cache
def defaults(domain: str, op: str, version: int | None) -> dict[str, Any]:
    """The attributes that have a default, as Python values."""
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
