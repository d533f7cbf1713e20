"""The inputs of one sample, identical for both models: what the user gave, and the rest generated."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import psutil
from onnx import TypeProto

from onnxlab.errors import OptionError, RunError
from onnxlab.graph import Model
from onnxlab.graph.ops import types
from onnxlab.graph.ports import Port
from onnxlab.inputs import constraints, ports, user
from onnxlab.inputs.dimensions import Choice, Dimensions
from onnxlab.inputs.generate import Draw
from onnxlab.inputs.ports import dtype_of
from onnxlab.metrics import elements

FILLS = ("random", "zeros", "ones")
MAX_ELEMENTS = 1 << 29  # of one sample's generated inputs
_BYTES_EACH = 32  # that an element may take in this process, while it is drawn, cast and sent


class TooLarge(RunError):
    """Inputs that must not be allocated."""


class Feed(NamedTuple):
    a: dict[str, Any]
    b: dict[str, Any]
    why: dict[Port, str]  # for each input, where its values came from
    sizes: dict[str, int]

    def value(self, port: Port) -> Any:
        return self.a[port.a] if port.a is not None else self.b[port.name]


class Feeds:
    def __init__(
        self,
        models: tuple[Model, Model],
        inputs: Sequence[Port],
        seed: int,
        dims: Mapping[str, int],
        ranges: Mapping[str, tuple[float, float]],
        fill: str,
    ) -> None:
        self._models, self.inputs, self._seed, self._fill = models, inputs, seed, fill
        self.dimensions = Dimensions(*models, inputs, dims)
        self._ranges = {self._port(name, "ranges"): limits for name, limits in ranges.items()}
        for port, limits in self._ranges.items():
            self._check_range(port, limits)

    def generates(self, supplied: Mapping[str, Any]) -> bool:
        """Whether any input is left to generate."""
        return bool(set(self.inputs) - {self._port(name, "inputs") for name in supplied})

    def make(self, sample: int, choice: Choice, supplied: Mapping[str, Any]) -> Feed:
        made = {self._port(name, "inputs"): value for name, value in supplied.items()}
        made = {port: user.conform(port.name, value, self._types(port)[0]) for port, value in made.items()}
        why = dict.fromkeys(made, "given")
        shapes = {port: value.shape for port, value in made.items() if isinstance(value, np.ndarray)}
        sizes = self.dimensions.sizes(choice, sample, shapes)
        missing = {port: self._shape(port, sizes) for port in self.inputs if port not in made}
        self._check_size(missing)
        for port, shape in missing.items():
            draw = Draw(
                sides=self._sides(port),
                shape=shape,
                random=np.random.default_rng([self._seed, sample, self.inputs.index(port)]),
                signs=np.random.default_rng([self._seed, sample // 2, self.inputs.index(port), 1]),
                sample=sample,
                sizes=sizes | {constraints.LONGEST: self._longest(sizes)},
                limits=self._ranges.get(port),
                fill=self._fill,
                positive=choice.positive,
                threshold=self._threshold,
            )
            made[port], why[port] = draw.value(self._types(port)[0])
        a = {port.a: value for port, value in made.items() if port.a is not None}
        b = {
            port.b: _adapt(value, self._types(port)[-1]) for port, value in made.items() if port.b is not None
        }
        order = [*self.inputs, *(port for port in made if port not in self.inputs)]
        return Feed(a, b, {port: why[port] for port in order}, sizes)

    def _port(self, name: str, option: str) -> Port:
        """The input that the user means, by A's name or else B's. One with a default may be given too."""
        for side in (0, 1):
            if port := next((port for port in self.inputs if port[side] == name), None):
                return port
        a, b = (name if name in model.main.inputs else None for model in self._models)
        if option == "inputs" and (a or b):
            return Port(a, b)
        known = ", ".join(
            f"{port.name!r} ({ports.describe(self._types(port)[0])})" for port in self.inputs[:20]
        )
        raise OptionError(f"{option} names {name!r}, which is no input. The inputs are {known or 'none'}.")

    def _sides(self, port: Port) -> list[tuple[Model, str]]:
        return [
            (model, name)
            for model, name in zip(self._models, (port.a, port.b), strict=True)
            if name is not None
        ]

    def _types(self, port: Port) -> list[TypeProto]:
        return [ports.input_type(model, name) for model, name in self._sides(port)]

    def _dtypes(self, port: Port) -> list[np.dtype]:
        return [dtype_of(type_) for type_ in self._types(port)]

    def _shape(self, port: Port, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.dimensions.shapes[port])

    def _check_range(self, port: Port, limits: Any) -> None:
        dtype = self._dtypes(port)[0]
        with suppress(TypeError, ValueError):
            low, high = limits
            if elements.kind(dtype) == "float" and math.isfinite(high - low) and low < high:
                return
            if elements.kind(dtype) in ("int", "bool"):
                least, most = elements.integer_limits(dtype)
                if least <= math.ceil(low) < math.ceil(high) <= most:
                    return
        raise OptionError(
            f"ranges gives the input {port.name!r} {limits!r}. It expects "
            f"{ports.describe(self._types(port)[0])}: give (low, high) in that type, with high excluded."
        )

    def _check_size(self, shapes: Mapping[Port, tuple[int, ...]]) -> None:
        # A zero in a shape must not excuse the other sizes: NumPy refuses those too.
        counts = {port: math.prod(filter(None, shape)) for port, shape in shapes.items()}
        limit = min(MAX_ELEMENTS, psutil.virtual_memory().available // _BYTES_EACH)
        if sum(counts.values()) > limit or any(len(shape) > 32 for shape in shapes.values()):
            port = max(counts, key=counts.__getitem__)
            raise TooLarge(
                f"The input {port.name!r} ({types.shape_text(shapes[port])}) is too large to generate: the "
                f"limit here is {limit:,} elements a sample, and 32 axes. Set smaller dims, or pass inputs."
            )

    @cached_property
    def _threshold(self) -> float:
        """Ordinary values would never tell Relu from Relu6."""
        a, b = map(constraints.thresholds, self._models)
        return max((limit for limit in a ^ b if 1 < limit < 1000), default=0)

    def _longest(self, sizes: Mapping[str, int]) -> int:
        shapes = [self._shape(port, sizes) for port in self.inputs]
        dynamic = [
            sizes[n] for shape in self.dimensions.shapes.values() for n in shape[1:] if isinstance(n, str)
        ]
        return min(dynamic or [shape[1] for shape in shapes if len(shape) > 1] or [4])


def _adapt(value: Any, type_: TypeProto) -> Any:
    """A's value in B's type, where that is the same kind. Otherwise B gets it as it is, and refuses it."""
    if isinstance(value, list):
        return [_adapt(item, type_) for item in value]
    dtype = dtype_of(type_)
    if isinstance(value, np.ndarray) and value.dtype != dtype:
        kinds = {elements.kind(value.dtype), elements.kind(dtype)}
        if len(kinds) == 1 or kinds == {"int", "bool"}:
            with suppress(ValueError, TypeError):
                return user.cast(value, dtype)
    return value
