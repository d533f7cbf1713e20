"""The inputs of one sample, identical for both models: what the user gave, and the rest generated."""

import math
from collections.abc import Collection, Mapping, Sequence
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
from onnxlab.inputs.specs import InputSpec
from onnxlab.metrics import elements

FILLS = ("random", "zeros", "ones")
MAX_ELEMENTS = 1 << 29  # of one sample's generated inputs
_ALWAYS_FITS = 1 << 16
_BYTES_EACH = 32  # that an element may take in this process, while it is drawn, cast and sent


class TooLarge(RunError):
    """Inputs that must not be allocated."""


class Feed(NamedTuple):
    """The values of one sample, by each model's own input names and in its own types."""

    a: dict[str, Any]
    b: dict[str, Any]
    why: dict[Port, str]  # for each input, where its values came from
    sizes: dict[str, int]  # of the dynamic dimensions

    def value(self, port: Port) -> Any:
        return self.a[port.a] if port.a is not None else self.b[port.name]

    def values(self) -> dict[Port, Any]:
        return {port: self.value(port) for port in self.why}


class Feeds:
    """Makes the feeds of one comparison. A feed depends only on the seed and on the sample's number."""

    def __init__(
        self,
        models: tuple[Model, Model],
        inputs: Sequence[Port],
        seed: int,
        dims: Mapping[str, int],
        ranges: Mapping[str, tuple[float, float]],
        fill: str,
        optional: Sequence[Port] = (),
    ) -> None:
        """The `optional` inputs may be given, but are never generated."""
        self._models, self.inputs, self._seed, self._fill = models, inputs, seed, fill
        self.state: Collection[Port] = ()  # the inputs that the model itself makes, and no search may change
        self.dimensions = Dimensions(*models, inputs, dims)
        self._by_name = _by_name(models, [*optional, *inputs])
        self.specs = {port: self._spec(port) for port in dict.fromkeys([*inputs, *self._by_name.values()])}
        self.ranges = {self._ranged(name): limits for name, limits in ranges.items()}
        for port, limits in self.ranges.items():
            _check_range(self.specs[port], limits)

    def takes(self, name: str) -> bool:
        """Whether either model has an input of that name, be it one with a default."""
        return name in self._by_name

    def missing(self, supplied: Mapping[str, Any]) -> list[Port]:
        """The inputs that are left to generate."""
        given = {self._by_name.get(name) for name in supplied}
        return [port for port in self.inputs if port not in given]

    def make(
        self,
        sample: int,
        choice: Choice,
        supplied: Mapping[str, Any],
        wished: Mapping[str, int] | None = None,
    ) -> Feed:
        """One sample. `wished` holds sizes for dimensions that nothing else settles."""
        made = {}
        for name, value in supplied.items():
            spec = self.specs[self.port(name, "inputs")]
            made[spec.port] = spec.conformed(value)
        why = dict.fromkeys(made, "given")
        shapes = {port: value.shape for port, value in made.items() if isinstance(value, np.ndarray)}
        sizes = self.dimensions.sizes(choice, sample, shapes, wished)
        if missing := {port: self.shape(port, sizes) for port in self.inputs if port not in made}:
            _check_size(missing)
            known = self.named_sizes(sizes)
            for place, port in enumerate(self.inputs):
                if port in missing:
                    draw = self._draw(port, place, sample, choice, known)
                    made[port], why[port] = draw.value(self.specs[port].types[0])
        return self.assemble(made, {port: why[port] for port in (*self.inputs, *made)}, sizes)

    def assemble(self, values: Mapping[Port, Any], why: dict[Port, str], sizes: dict[str, int]) -> Feed:
        """A feed from values in A's types."""
        a = {port.a: value for port, value in values.items() if port.a is not None}
        b = {
            port.b: _adapt(port.b, value, self.specs[port].types[-1], self.specs[port].dtypes[-1])
            for port, value in values.items()
            if port.b is not None
        }
        return Feed(a, b, why, sizes)

    def port(self, name: str, option: str) -> Port:
        """The input that the user means, by A's name or else B's."""
        if name not in self._by_name:
            raise OptionError(f"{option} names {name!r}, which is no input. {self.listing()}")
        return self._by_name[name]

    def listing(self) -> str:
        """A sentence that names the inputs and their types."""
        known = (f"{port.name!r} ({ports.describe(self.specs[port].types[0])})" for port in self.inputs[:20])
        return f"The inputs are {', '.join(known) or 'none'}."

    def shape(self, port: Port, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.dimensions.shapes[port])

    def named_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The sizes that the limit of an integer input may refer to."""
        shapes = self.dimensions.shapes.values()
        dynamic = [sizes[size] for shape in shapes for size in shape[1:] if isinstance(size, str)]
        static = [shape[1] for shape in shapes if len(shape) > 1 and isinstance(shape[1], int)]
        longest = min(dynamic or static or [4])
        return {**sizes, constraints.LONGEST: longest, constraints.CACHED: self.dimensions.cached(sizes)}

    def _draw(self, port: Port, place: int, sample: int, choice: Choice, sizes: Mapping[str, int]) -> Draw:
        return Draw(
            spec=self.specs[port],
            shape=self.shape(port, sizes),
            random=np.random.default_rng([self._seed, sample, place]),
            signs=np.random.default_rng([self._seed, sample // 2, place, 1]),
            sample=sample,
            sizes=sizes,
            limits=self.ranges.get(port),
            fill=self._fill,
            positive=choice.positive,
            threshold=self._threshold,
        )

    def _spec(self, port: Port) -> InputSpec:
        named = zip(self._models, (port.a, port.b), strict=True)
        sides = [(model, name) for model, name in named if name is not None]
        return InputSpec(port, sides, self.dimensions.spreads.get(port.name, {}))

    def _ranged(self, name: str) -> Port:
        if (port := self.port(name, "ranges")) not in self.dimensions.shapes:
            raise OptionError(f"ranges names {name!r}, which keeps its stored default. Give it in inputs.")
        return port

    @cached_property
    def _threshold(self) -> float:
        """Ordinary values would never tell Relu from Relu6, and the search may be switched off."""
        a, b = map(constraints.thresholds, self._models)
        return max((limit for limit in a ^ b if 1 < limit < 1000), default=0)


def _by_name(models: tuple[Model, Model], inputs: Sequence[Port]) -> dict[str, Port]:
    """Every input that the user may give. A's names win over B's, and both over inputs with a default."""
    in_a, in_b = (dict.fromkeys(model.main.inputs) for model in models)
    defaults = {n: Port(n if n in in_a else None, n if n in in_b else None) for n in in_a | in_b}
    by_b = {port.b: port for port in inputs if port.b is not None}
    return defaults | by_b | {port.a: port for port in inputs if port.a is not None}


def _check_range(spec: InputSpec, limits: Any) -> None:
    with suppress(TypeError, ValueError):
        low, high = limits
        if spec.kind == "float" and math.isfinite(high - low) and low < high:
            return
        if spec.kind in ("int", "bool"):
            least, most = elements.integer_limits(spec.dtypes[0])
            if least <= math.ceil(low) < math.ceil(high) <= most:
                return
    raise OptionError(
        f"ranges gives the input {spec.port.name!r} {limits!r}. It expects "
        f"{ports.describe(spec.types[0])}: give (low, high) in that type, with high excluded."
    )


def _check_size(shapes: Mapping[Port, tuple[int, ...]]) -> None:
    # A zero in a shape must not excuse the other sizes: NumPy refuses those too.
    counts = {port: math.prod(filter(None, shape)) for port, shape in shapes.items()}
    limit = _ALWAYS_FITS
    if sum(counts.values()) > limit:  # Asking for the free memory takes longer than drawing a small sample.
        limit = min(MAX_ELEMENTS, psutil.virtual_memory().available // _BYTES_EACH)
    if sum(counts.values()) > limit or any(len(shape) > 32 for shape in shapes.values()):
        port = max(counts, key=counts.__getitem__)
        raise TooLarge(
            f"The input {port.name!r} ({types.shape_text(shapes[port])}) is too large to generate: the "
            f"limit here is {limit:,} elements a sample, and 32 axes. Set smaller dims, or pass inputs."
        )


def _adapt(name: str, value: Any, type_: TypeProto, dtype: np.dtype) -> Any:
    """A's value in B's type, where that is the same kind. Otherwise B gets it as it is, and refuses it."""
    if isinstance(value, list):
        return [_adapt(name, item, type_, dtype) for item in value]
    if not isinstance(value, np.ndarray) or value.dtype == dtype:
        return value
    kinds = {elements.kind(value.dtype), elements.kind(dtype)}
    if len(kinds) > 1 and kinds != {"int", "bool"}:
        return value
    try:
        return user.cast(value, dtype)
    except user.Overflow as error:
        raise OptionError(f"B's input {name!r} expects {ports.describe(type_)}, but {error}.") from error
    except (TypeError, ValueError):
        return value
