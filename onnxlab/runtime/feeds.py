"""The inputs of one sample, identical for both models: what the user gave, and the rest generated."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import TensorProto, TypeProto, helper

from onnxlab.errors import OptionError, RunError
from onnxlab.graph import Model, types
from onnxlab.runtime import given, hints, ports, values
from onnxlab.runtime.ports import Port
from onnxlab.runtime.sizes import Choice, Dimensions, tensor_type

FILLS = ("random", "zeros", "ones")
MAX_BYTES = 2 << 30  # of one sample's generated inputs
_WORDS = ("onnx", "Model", "the", "a b", "", "naïve", "42", "1.5")


class TooLarge(RunError):
    """Inputs that must not be allocated."""


class Feed(NamedTuple):
    a: dict[str, Any]
    b: dict[str, Any]
    why: dict[Port, str]  # for each input, where its values came from
    sizes: dict[str, int]

    def value(self, port: Port) -> Any:
        return self.a[port.a] if port.a is not None else self.b[port.name]


class _Draw(NamedTuple):
    """What one generated input may depend on."""

    random: np.random.Generator
    sample: int
    choice: Choice
    sizes: Mapping[str, int]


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
        made = {port: given.conform(port.name, value, self._types(port)[0]) for port, value in made.items()}
        why = dict.fromkeys(made, "given")
        shapes = {port: value.shape for port, value in made.items() if isinstance(value, np.ndarray)}
        sizes = self.dimensions.sizes(choice, sample, shapes)
        missing = {port: self._shape(port, sizes) for port in self.inputs if port not in made}
        self._check_size(missing)
        for port, shape in missing.items():
            random = np.random.default_rng([self._seed, sample, self.inputs.index(port)])
            draw = _Draw(random, sample, choice, sizes)
            made[port], why[port] = self._generate(port, self._types(port)[0], shape, draw)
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
        return [_dtype(tensor_type(type_)) for type_ in self._types(port)]

    def _shape(self, port: Port, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.dimensions.shapes[port])

    def _check_range(self, port: Port, limits: Any) -> None:
        dtype = self._dtypes(port)[0]
        with suppress(TypeError, ValueError):
            low, high = limits
            if values.kind(dtype) == "float" and math.isfinite(high - low) and low < high:
                return
            if values.kind(dtype) in ("int", "bool"):
                least, most = _integer_limits(dtype)
                if least <= math.ceil(low) < math.ceil(high) <= most:
                    return
        raise OptionError(
            f"ranges gives the input {port.name!r} {limits!r}. It expects "
            f"{ports.describe(self._types(port)[0])}: give (low, high) in that type, with high excluded."
        )

    def _check_size(self, shapes: Mapping[Port, tuple[int, ...]]) -> None:
        # A zero in a shape must not excuse the other sizes: NumPy refuses those too.
        cost = {
            p: math.prod(filter(None, shape)) * self._dtypes(p)[0].itemsize for p, shape in shapes.items()
        }
        if sum(cost.values()) > MAX_BYTES or any(len(shape) > 32 for shape in shapes.values()):
            port = max(cost, key=cost.__getitem__)
            raise TooLarge(
                f"The input {port.name!r} ({types.shape_text(shapes[port])}) is too large to generate: "
                f"the limit is {MAX_BYTES >> 30} GiB a sample, and 32 axes. Set smaller dims, or pass inputs."
            )

    def _generate(self, port: Port, type_: TypeProto, shape: tuple[int, ...], draw: _Draw) -> tuple[Any, str]:
        form = type_.WhichOneof("value")
        if form == "optional_type":
            return self._generate(port, type_.optional_type.elem_type, shape, draw)
        if form == "sequence_type":
            items = [self._generate(port, type_.sequence_type.elem_type, shape, draw) for _ in range(3)]
            return [value for value, _ in items], f"3 items, {items[0][1]}"
        if form == "map_type":
            textual = type_.map_type.key_type == TensorProto.STRING
            keys = hints.vocabulary(*self._sides(port)[0], textual) or (_WORDS if textual else range(4))
            row, why = self._tensor(port, _dtype(type_.map_type.value_type), (len(keys),), draw)
            return dict(zip(keys, row.tolist(), strict=True)), why
        return self._tensor(port, _dtype(type_), shape, draw)

    def _tensor(
        self, port: Port, dtype: np.dtype, shape: tuple[int, ...], draw: _Draw
    ) -> tuple[np.ndarray, str]:
        kind = values.kind(dtype)
        if kind == "string":
            words = [word for side in self._sides(port) for word in hints.vocabulary(*side, True)]
            why = "the models' own labels" if words else "assorted words"
            return np.array(words or _WORDS, object)[
                draw.random.integers(len(words or _WORDS), size=shape), ...
            ], why
        array, why = self._numbers(port, dtype, shape, draw)
        for other in self._dtypes(port):  # values that both sides' types hold exactly
            array = array.astype(other, copy=False) if values.kind(other) == kind == "float" else array
        return array.astype(dtype, copy=False), why

    def _numbers(
        self, port: Port, dtype: np.dtype, shape: tuple[int, ...], draw: _Draw
    ) -> tuple[np.ndarray, str]:
        random, kind = draw.random, values.kind(dtype)
        if port in self._ranges:
            low, high = self._ranges[port]
            if kind != "float":
                return _integers(math.ceil(low), math.ceil(high), shape, draw), "given in ranges"
            top = np.nextafter(np.array(high, dtype), np.array(low, dtype))  # rounding must not reach `high`
            return np.asarray(
                np.minimum(random.uniform(low, high, shape).astype(dtype), top)
            ), "given in ranges"
        if self._fill != "random":
            return np.full(shape, self._fill == "ones", dtype), f"fill={self._fill!r}"
        bounds = (
            [bound for side in self._sides(port) for bound in hints.bounds(*side)] if kind == "int" else []
        )
        if kind == "bool" and math.prod(shape) == 1:
            return np.full(shape, draw.sample % 2 == 0), "a condition: true and false in turn"
        if not bounds and any(hints.is_mask(*side, kind) for side in self._sides(port)):
            return _mask(shape, draw), "a mask: no row is all zero"
        if kind == "float":
            return self._floats(dtype, shape, draw)
        if kind == "bool":
            flags = random.random(shape) < 0.5
            flags[..., :1] |= ~flags.any(axis=-1, keepdims=True)  # it may be a mask by another name
            return flags, "true or false: no row is all false"
        low, high, why = _integer_range(bounds, self._dtypes(port), self._longest(draw.sizes), draw)
        return _integers(low, high, shape, draw), why

    def _floats(self, dtype: np.dtype, shape: tuple[int, ...], draw: _Draw) -> tuple[np.ndarray, str]:
        precise = np.float64 if dtype == np.float64 else np.float32
        if draw.choice.positive:
            return np.asarray(
                0.1 + 0.9 * draw.random.random(shape, precise)
            ), "positive: signed values failed"
        array: np.ndarray = np.asarray(draw.random.standard_normal(shape, precise))
        if array.size:  # even a few values take both signs over the samples
            array.flat[0] = abs(array.flat[0]) * (-1) ** draw.sample
        if draw.sample % 3 == 2 and self._threshold:
            array *= 2 * self._threshold
            return array, f"normal, widened past {self._threshold:g}, a limit that only one model has"
        return array, "standard normal"

    @cached_property
    def _threshold(self) -> float:
        """Ordinary values would never tell Relu from Relu6."""
        a, b = map(hints.thresholds, self._models)
        return max((limit for limit in a ^ b if 1 < limit < 1000), default=0)

    def _longest(self, sizes: Mapping[str, int]) -> int:
        shapes = [self._shape(port, sizes) for port in self.inputs]
        dynamic = [
            sizes[n] for shape in self.dimensions.shapes.values() for n in shape[1:] if isinstance(n, str)
        ]
        return min(dynamic or [shape[1] for shape in shapes if len(shape) > 1] or [4])


def _dtype(type_: TypeProto) -> np.dtype:
    try:
        return helper.tensor_dtype_to_np_dtype(types.element_type(type_))
    except KeyError:  # the runtime will say what is wrong with such an input
        return np.dtype(np.float32)


def _adapt(value: Any, type_: TypeProto) -> Any:
    """A's value in B's type, where that is the same kind. Otherwise B gets it as it is, and refuses it."""
    if isinstance(value, list):
        return [_adapt(item, type_) for item in value]
    dtype = _dtype(tensor_type(type_))
    if isinstance(value, np.ndarray) and value.dtype != dtype:
        kinds = {values.kind(value.dtype), values.kind(dtype)}
        if len(kinds) == 1 or kinds == {"int", "bool"}:
            with suppress(ValueError, TypeError):
                return given.cast(value, types.element_type(tensor_type(type_)))
    return value


def _integer_limits(dtype: np.dtype) -> tuple[int, int]:
    if values.kind(dtype) != "int":
        return 0, 2
    return int(ml_dtypes.iinfo(dtype).min), min(int(ml_dtypes.iinfo(dtype).max) + 1, 2**63)


def _integer_range(
    bounds: Sequence[hints.Bound], dtypes: Sequence[np.dtype], longest: int, draw: _Draw
) -> tuple[int, int, str]:
    def end(bound: hints.Bound) -> int:
        sizes = {**draw.sizes, hints.LONGEST: longest}
        return (sizes.get(bound.high, 2) if isinstance(bound.high, str) else bound.high) + bound.extra

    if bounds:
        tightest = min(bounds, key=end)
        low, high, why = max(bound.low for bound in bounds), end(tightest), tightest.why
    elif draw.choice.positive:
        low, high, why = 0, 2, "0 or 1: larger or signed values failed"
    elif dtypes[0].itemsize == 1:
        low, high, why = -128, 256, "the type's whole range"
    else:
        low, high, why = -100, 100, "nothing that reads it sets a limit"
    for least, most in (_integer_limits(d) for d in dtypes if values.kind(d) in ("int", "bool")):
        low, high = max(low, least), min(high, most)
    return low, max(high, low + 1), why


def _integers(low: int, high: int, shape: tuple[int, ...], draw: _Draw) -> np.ndarray:
    """Random integers that include the ends of their range, where mistakes gather."""
    array = np.asarray(draw.random.integers(low, high, shape))
    ends = (
        [high - 1, low]
        if array.size > 3
        else [[high - 1], [], [low]][draw.sample % 3 if draw.sample < 3 else 1]
    )
    if array.size:
        array.flat[draw.random.choice(array.size, len(ends), replace=False)] = ends
    return array


def _mask(shape: tuple[int, ...], draw: _Draw) -> np.ndarray:
    """Ones, then padding, as a tokeniser makes them. The first sample's first row has no padding."""
    if not shape or not math.prod(shape):
        return np.ones(shape, bool)
    lengths = draw.random.integers((shape[-1] + 1) // 2, max(shape[-1], 2), (*shape[:-1], 1))
    if draw.sample == 0:
        lengths.flat[0] = shape[-1]
    return np.arange(shape[-1]) < lengths
