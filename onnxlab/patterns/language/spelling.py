"""Compare what a pattern spells with what a model holds, and spell it."""

import json
import math
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import traits
from onnxlab.graph.ops import constants, schemas, types
from onnxlab.graph.storage import weights

Bound = dict[str, Any]  # variables to tensor names, and `$captures` to values


def as_array(value: Any) -> np.ndarray | None:
    """An attribute's or a constant's value in its own type; None for graphs and the like."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, TensorProto):
        small = math.prod(value.dims) <= constants.SMALL and not weights.unread(value)
        return weights.to_array(value) if small else None
    first = value[0] if isinstance(value, list) and value else value
    dtype = {float: np.float32, int: np.int64, list: np.int64, str: object}.get(type(first))
    return None if dtype is None else np.array(value, dtype)


def equals(literal: Any, value: Any) -> bool:
    """A number equals one element, and a list a 1-D tensor, in the value's own type and with no slack."""
    if (array := as_array(value)) is None:
        return False
    if not isinstance(literal, list):
        return array.size == 1 and _equals(literal, array.reshape(-1)[0], array.dtype)
    pairs = zip(literal, array.reshape(-1), strict=False)
    return array.shape == (len(literal),) and all(x is None or _equals(x, y, array.dtype) for x, y in pairs)


def _equals(literal: Any, element: Any, dtype: np.dtype) -> bool:
    if isinstance(literal, str) or dtype.kind in "OU":
        return isinstance(literal, str) and isinstance(element, str) and literal == element
    if dtype.kind == "b" or "int" in dtype.name:
        return literal == int(element)
    if math.isnan(literal):
        return bool(element != element)
    with np.errstate(all="ignore"):
        return bool(np.array(float(literal)).astype(dtype) == element)


def same(a: Any, b: Any) -> bool:
    """Whether two captured values are equal."""
    first, second = as_array(a), as_array(b)
    if first is None or second is None:
        return first is second and a == b
    return first.ravel().tolist() == second.ravel().tolist() and (
        first.size == 1 or first.shape == second.shape
    )


def raises_rank(model: Model, node: Node, position: int, rank: int) -> bool:
    """Whether an input of that rank may give the node's result more dimensions than a scalar would."""
    if not rank:
        return False
    if (node.op, position) == ("Gather", 1):
        return True
    if (
        rank == 1
        and schemas.schema(node.domain, node.op, node.version)
        and node.op not in traits.BROADCASTING
    ):
        return False  # a list of axes, sizes or the like
    others = (name for index, name in enumerate(node.inputs) if index != position)
    return all(len(types.shape(model.type_of(name, node.scope)) or ()) < rank for name in others)


def spell(value: Any) -> str:
    """A value as a pattern would write it."""
    if isinstance(value, TensorProto) and (array := as_array(value)) is not None:
        value = array
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return f"[{', '.join(map(spell, value))}]"
    if isinstance(value, np.ndarray):
        value = value[()]
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=not value.isprintable())
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if isinstance(value, np.generic | int | float):
        return str(value).removesuffix(".0")
    return "?" if value is None else f"a {type(value).__name__}"


def brief(subject: str, value: Any, own_type: bool = True) -> str:
    """A value as a message would show it."""
    if value is None:
        return "absent"
    if subject in ("to", "dtype") and isinstance(value, int):
        return types.dtype_name(value)
    array = as_array(value) if own_type else None
    if array is not None and array.size > 8:
        return f"a tensor of shape {list(array.shape)}"
    return spell(value if array is None else array)
