"""The inputs and outputs that a comparison feeds and reads, and how to word them."""

from collections.abc import Mapping

import numpy as np
from onnx import TypeProto, helper

from onnxlab.errors import OptionError
from onnxlab.graph import Model
from onnxlab.graph.ops import types
from onnxlab.graph.ports import Port, pair_names
from onnxlab.wording import quoted


def pair_ports(a: Model, b: Model, names: Mapping[str, str]) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs, paired by `names`, then by equal name, then by position."""
    for name_a, name_b in names.items():
        if not any(
            name_a in getattr(a.main, end) and name_b in getattr(b.main, end) for end in ("inputs", "outputs")
        ):
            raise OptionError(
                f"names pairs {name_a!r} with {name_b!r}, but they are not both inputs or both outputs. "
                f"A has {quoted([*a.fed_inputs, *a.main.outputs])}; "
                f"B has {quoted([*b.fed_inputs, *b.main.outputs])}."
            )
    if len(set(names.values())) < len(names):
        raise OptionError("names gives one of B's names to two of A's. Give each its own.")
    return pair_names(_fed(a, b), _fed(b, a), names), pair_names(a.main.outputs, b.main.outputs, names)


def _fed(model: Model, other: Model) -> list[str]:
    """The inputs to feed. A stored default gives way where the other model needs a value."""
    shared = (name for name in other.fed_inputs if name in model.main.inputs and model.constant(name) is None)
    return list(dict.fromkeys([*model.fed_inputs, *shared]))


def input_type(model: Model, name: str) -> TypeProto:
    return model.main.declared.get(name, TypeProto())


def dtype_of(type_: TypeProto) -> np.dtype:
    """The element type of a tensor, or of those in a sequence or optional."""
    try:
        return helper.tensor_dtype_to_np_dtype(types.element_type(types.tensor_type(type_)))
    except KeyError:  # the runtime will say what is wrong with such an input
        return np.dtype(np.float32)


def describe(type_: TypeProto) -> str:
    """Such as `float32[batch×3]`."""
    shape = types.shape(type_)
    return types.type_name(type_) + (f"[{types.shape_text(shape)}]" if shape else "")
