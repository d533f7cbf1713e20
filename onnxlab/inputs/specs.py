"""What two models ask of each input. It is worked out once, and serves every sample."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from onnx import TypeProto

from onnxlab.graph import Model
from onnxlab.graph.ops.types import Shape, tensor_type
from onnxlab.graph.ops.types import shape as shape_of
from onnxlab.graph.ports import Port
from onnxlab.inputs import constraints, masks, ports, user
from onnxlab.inputs.columns import Spread
from onnxlab.metrics import elements

# What an input's values stand for. An `index` picks rows of a table; `bounded` integers are lengths, counts
# and divisors; an `integer` is free; a `condition` is one boolean, and `flags` are many.
Role = Literal[
    "text", "condition", "mask", "float", "flags", "position", "index", "bounded", "category", "integer"
]

_MASK = re.compile("mask(?!ed)", re.IGNORECASE)
_POSITIONS = re.compile(r"position|(^|[^a-z])pos(_?ids?)?$", re.IGNORECASE)


@dataclass(frozen=True)
class InputSpec:
    """One input, as the models that take it see it."""

    port: Port
    sides: Sequence[tuple[Model, str]]  # each of those models with its name for the input, A first
    spreads: Mapping[int, Spread]  # of a table's columns

    @cached_property
    def types(self) -> list[TypeProto]:
        return [ports.input_type(model, name) for model, name in self.sides]

    @cached_property
    def dtypes(self) -> list[np.dtype]:
        return [ports.dtype_of(type_) for type_ in self.types]

    @cached_property
    def shape(self) -> Shape | None:
        """As A declares it, for a tensor."""
        return shape_of(self.types[0])

    def conformed(self, value: Any) -> Any:
        """A copy of the user's value in A's type, or an error that says what A takes."""
        is_right = type(value) is np.ndarray and value.dtype == self.dtypes[0] and self.kind != "string"
        if is_right and self.shape is not None and user.fits(value.shape, self.shape):
            return value.copy()  # This spares each sample of a data set the slow reading of the protobuf.
        return user.conform(self.port.name, value, self.types[0])

    @cached_property
    def kind(self) -> str:
        return elements.kind(self.dtypes[0])

    @cached_property
    def bounds(self) -> list[constraints.Bound]:
        """A's limits on an integer input. B's count only if A has none, or a B that takes less would pass."""
        if self.kind != "int":
            return []
        found = (list(constraints.bounds(model, name)) for model, name in self.sides)
        return next(filter(None, found), [])

    @cached_property
    def vocabulary(self) -> list[Any]:
        """The labels or categories that the models know."""
        textual = self.kind == "string"
        return [word for model, name in self.sides for word in constraints.vocabulary(model, name, textual)]

    @cached_property
    def is_divisor(self) -> bool:
        return any(constraints.is_divisor(model, name) for model, name in self.sides)

    @cached_property
    def role(self) -> Role:
        shape = shape_of(tensor_type(self.types[0]))
        is_single = shape is not None and all(size == 1 for size in shape)
        if self.kind == "string":
            return "text"
        if self.kind == "bool" and is_single:
            return "condition"
        if not self.bounds and any(masks.is_mask(*side, self.kind) for side in self.sides):
            return "mask"
        if self.kind != "int":
            return "float" if self.kind == "float" else "flags"
        # A diffusion model's time step also becomes angles, but it has one number for each row of the batch.
        if len(shape or ()) > 1 and any(constraints.is_position(*side) for side in self.sides):
            return "position"
        if self.bounds:
            return "index" if any(bound.kind == "index" for bound in self.bounds) else "bounded"
        return "category" if self.vocabulary else "integer"

    @cached_property
    def first_role(self) -> Role:
        """The role in the first sample, which alone follows the name, so that a name narrows nothing."""
        if self.role in ("float", "flags", "integer") and _MASK.search(self.port.name):
            return "mask"
        is_row = self.role in ("integer", "index", "bounded") and bool(self.shape)
        return "position" if is_row and _POSITIONS.search(self.port.name) else self.role

    @cached_property
    def compared_with(self) -> list[int]:
        """The constants that the models compare a free integer with, as far as its type holds them."""
        low, high = self.extremes
        found = (value for side in self.sides for value in constraints.compared_with(*side))
        return [value for value in dict.fromkeys(found) if low <= value <= high]

    @cached_property
    def extremes(self) -> tuple[float, float]:
        """The least and the greatest number that the input's type holds on both sides."""
        low, high = -math.inf, math.inf
        for dtype in self.dtypes:
            if elements.kind(dtype) != "string":
                least, greatest = elements.extremes(dtype)
                low, high = max(low, least), min(high, greatest)
        return low, high

    def rounded(self, array: np.ndarray) -> np.ndarray:
        """Numbers in A's type, rounded so that B's type holds them exactly too."""
        for dtype in self.dtypes:
            if elements.kind(dtype) == self.kind == "float":
                array = array.astype(dtype, copy=False)
        return array.astype(self.dtypes[0], copy=False)
