"""ONNX types in the user's words."""

from functools import cache

import numpy as np
from onnx import TensorProto, TensorShapeProto, TypeProto, helper

Shape = tuple[int | str | None, ...]  # a size, a dynamic dimension's name, or None for one without a name


@cache
def dtype_name(element_type: int) -> str:
    """NumPy's name for an element type, such as float32."""
    if element_type == TensorProto.STRING:
        return "string"
    try:
        return helper.tensor_dtype_to_np_dtype(element_type).name
    except KeyError:
        return "undefined" if element_type == TensorProto.UNDEFINED else f"type {element_type}"


@cache
def dtypes() -> dict[str, int]:
    """Element types by name: NumPy's names, and those of ONNX's text format, such as float."""
    known = {name.lower(): number for name, number in TensorProto.DataType.items() if number}
    return known | {dtype_name(number): number for number in known.values()}


def converted(array: np.ndarray, element_type: int) -> np.ndarray:
    """Floats are rounded. Raises `ValueError` where text, an integer or a boolean would change."""
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    if (array.dtype.kind in "OSU") != (dtype.kind == "O"):
        raise ValueError(f"expected {'text' if dtype.kind == 'O' else 'numbers'}")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    if (dtype.kind == "b" or "int" in dtype.name) and not np.array_equal(result, array):
        raise ValueError("the values would change")
    return result


def element_type(type_: TypeProto | None) -> int:
    """A tensor's element type; 0 when it is unknown or the value is no tensor."""
    return 0 if type_ is None else type_.tensor_type.elem_type or type_.sparse_tensor_type.elem_type


def tensor_type(type_: TypeProto) -> TypeProto:
    """The type of the tensors in a sequence or optional; a tensor's own."""
    while (form := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type_ = getattr(type_, form).elem_type
    return type_


def shape(type_: TypeProto | None) -> Shape | None:
    """A tensor's shape; None when even its rank is unknown."""
    if type_ is None:
        return None
    tensor = type_.sparse_tensor_type if type_.HasField("sparse_tensor_type") else type_.tensor_type
    return tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None


def _dimension(dim: TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in ("", "?", "-1") else dim.dim_param


def shapes_clash(a: Shape | None, b: Shape | None) -> bool:
    """Whether two shapes are known to differ, in their rank or in a fixed size."""
    if a is None or b is None:
        return False
    fixed = ((x, y) for x, y in zip(a, b, strict=False) if isinstance(x, int) and isinstance(y, int))
    return len(a) != len(b) or any(x != y for x, y in fixed)


def is_nameless(size: int | str | None) -> bool:
    """Whether a size is unknown and has no name, or only one that inference made up."""
    return size is None or str(size).startswith("unk__")


def without_made_up_names(dims: Shape | None) -> Shape | None:
    return dims and tuple(None if is_nameless(size) else size for size in dims)


def shape_text(dims: Shape | None) -> str:
    if dims is None:
        return ""
    return "×".join("?" if size is None else str(size) for size in dims) or "scalar"


def type_name(type_: TypeProto | None) -> str:
    """A type without its shape, such as float32 or sequence(map(int64, float32))."""
    if type_ is None or not (kind := type_.WhichOneof("value")):
        return "undefined"
    if kind == "tensor_type":
        return dtype_name(element_type(type_))
    if kind == "sparse_tensor_type":
        return f"sparse({dtype_name(element_type(type_))})"
    if kind == "map_type":
        return f"map({dtype_name(type_.map_type.key_type)}, {type_name(type_.map_type.value_type)})"
    if kind == "opaque_type":
        return f"opaque({type_.opaque_type.domain}, {type_.opaque_type.name})"
    return f"{kind.removesuffix('_type')}({type_name(getattr(type_, kind).elem_type)})"
