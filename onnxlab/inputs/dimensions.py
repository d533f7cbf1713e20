"""Dynamic dimensions: which are one and the same, and what sizes to try."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxlab.errors import OptionError
from onnxlab.graph import Model
from onnxlab.graph.ops import operators, types
from onnxlab.graph.ports import Port
from onnxlab.inputs import columns, constraints, masks, ports
from onnxlab.metrics import elements
from onnxlab.wording import quoted

_MOST_CHANNELS = 4  # of an image that has them last


class Choice(NamedTuple):
    """One usual way to make inputs. Each list of sizes is gone through sample by sample."""

    description: str
    batch: Sequence[int] = (2, 1, 3)
    other: Sequence[int] = (8, 5, 13)
    image: Sequence[int] = (64, 32, 96)
    rows: Sequence[int] = (64, 1, 256)  # of a table; a few would reach only a few leaves of a tree
    audio: Sequence[int] = (16000, 8000, 24000)
    distinct: bool = True  # unequal sizes expose swapped axes
    positive: bool = False
    decoding: bool = True  # a mask spans the cache and the new tokens


def _square(size: int) -> Choice:
    return Choice(f"batch 1 and size {size}", (1,), (size,), (size,), distinct=False, decoding=False)


_AUDIO = Choice("one second of audio", (1,), (16000,), distinct=False)
CHOICES = (
    Choice("varied sizes"),
    Choice("positive values", positive=True),
    Choice("equal sizes", other=(8, 4, 16), distinct=False),
    Choice("one size for all dimensions", (2, 4, 3), (2, 4, 3), (2, 4, 3), distinct=False, decoding=False),
    Choice("batch 1", batch=(1,)),
    *map(_square, (64, 224, 256, 640)),
    _AUDIO,
    _square(224)._replace(description="size 224 and positive values", positive=True),
    _square(1)._replace(description="size 1 and positive values", positive=True),
)


class Role(NamedTuple):
    """What a dynamic dimension stands for, and where it was first seen."""

    kind: str  # the field of `Choice` that its sizes come from
    axis: int


class Dimensions:
    """Both models' input shapes, merged. A dynamic dimension without a name is called `input[axis]`."""

    def __init__(self, a: Model, b: Model, inputs: Sequence[Port], requested: Mapping[str, int]) -> None:
        self._alias: dict[str, str] = {}
        self.roles: dict[str, Role] = {}
        self.spreads = columns.spreads(b) | columns.spreads(a)  # of the inputs that are tables
        self._needed: dict[str, int] = {}  # sizes that a layer's weights ask for
        self.fixed: dict[str, int] = {}  # dimensions that only one model leaves dynamic
        self._caches: list[str] = []  # the lengths of a decoder's past keys and values
        self._masks: list[str] = []  # the lengths of masks
        self._tokens: list[int | str] = []  # the lengths of other inputs
        self._has_ids = False  # whether the first of those belongs to integers
        self._waveform = False  # whether an input may be one
        self.shapes = {port: self._merge(port, a, b) for port in inputs}
        self.fixed = {self.main(name): size for name, size in self.fixed.items()}
        self.names = list(dict.fromkeys(map(self.main, self.roles)))
        self.requested = {self._known(name, size): int(size) for name, size in requested.items()}

    def choices(self) -> list[Choice]:
        """What to try, in order. A text model would take minutes over as many tokens as audio has samples."""
        return [choice for choice in CHOICES if choice != _AUDIO or self._waveform]

    @property
    def free(self) -> list[str]:
        """The dimensions whose size neither a model nor the user has settled."""
        return [name for name in self.names if name not in self._settled()]

    def need_one_row(self) -> None:
        self._needed |= {name: 1 for name, role in self.roles.items() if role.kind == "batch"}

    def cached(self, sizes: Mapping[str, int]) -> int:
        """How many tokens a decoder's cache holds; 0 for other models."""
        return sizes[self._caches[0]] if self._caches else 0

    @property
    def has_cache(self) -> bool:
        return bool(self._caches and self._tokens)

    def earlier(self, sizes: Mapping[str, int]) -> list[dict[str, int]]:
        """The sizes of the calls that fill a decoder's cache: one, unless its length is fixed."""
        past, tokens = self.cached(sizes), self._tokens[0]
        calls = []
        for cached in range(0, past, max(tokens if isinstance(tokens, int) else past, 1)):
            pinned = {self.main(self._caches[0]): cached} | (
                {self.main(tokens): past} if isinstance(tokens, str) else {}
            )
            chosen = {**sizes, **pinned, **self._decoding({**sizes, **pinned}, pinned)}
            calls.append({name: chosen[self.main(name)] for name in self.roles})
        return calls

    def is_cache(self, name: str) -> bool:
        return name in map(self.main, self._caches)

    def following(self) -> list[str]:
        """The dimensions that a decoder derives from others: the length of its mask, and of later caches."""
        if not (self._caches and self._tokens):
            return []
        derived = self._decoding(dict.fromkeys(self.names, 1), {})
        return [name for name in derived if name != self.main(self._caches[0])]

    def _settled(self) -> dict[str, int]:
        return {self.main(name): size for name, size in self._needed.items()} | self.fixed | self.requested

    def sizes(
        self,
        choice: Choice,
        sample: int,
        given: Mapping[Port, Sequence[int]],
        wished: Mapping[str, int] | None = None,
    ) -> dict[str, int]:
        """The size of every dynamic dimension, under each of its names.

        The shapes of the `given` inputs come first, then what is settled, then the `wished` sizes.
        """
        chosen, steps = {}, dict[str, dict[object, int]]()
        for name in self.names:
            role, axis = self.roles[name]
            # Unnamed dimensions on the same axis are usually one, such as a sequence and its mask.
            seen = steps.setdefault(role, {})
            step = seen.setdefault(axis if name.endswith("]") else name, len(seen)) * choice.distinct
            options = getattr(choice, role)
            chosen[name] = options[sample % len(options)] + step * (32 if role == "image" else 1)
        pinned = {**(wished or {}), **self._settled()}
        for port, shape in given.items():
            for dim, size in zip(self.shapes.get(port, ()), shape, strict=False):
                if isinstance(dim, str):
                    if self.requested.get(self.main(dim), size) != size:
                        raise OptionError(f"dims sets {dim!r}, but the input {port.name!r} has {size} there.")
                    pinned[self.main(dim)] = size
        if choice.decoding and self._caches and self._tokens:
            chosen |= self._decoding(chosen | pinned, pinned)
        chosen |= pinned
        return {name: chosen[self.main(name)] for name in self.roles}

    def _decoding(self, sizes: Mapping[str, int], pinned: Mapping[str, int]) -> dict[str, int]:
        """One length for all caches, and that plus the new tokens for a mask. Either may settle the other."""
        caches = list(map(self.main, self._caches))
        tokens = self._tokens[0] if isinstance(self._tokens[0], int) else self.main(self._tokens[0])
        new = tokens if isinstance(tokens, int) else sizes[tokens]
        # A mask that shares its length with another input spans that one, as an encoder's does.
        shared = {*caches, *(self.main(size) for size in self._tokens if isinstance(size, str))}
        spanning = [name for name in map(self.main, self._masks) if name not in shared]
        implied = (pinned[name] - new for name in spanning if name in pinned and pinned[name] >= new)
        past = next(
            itertools.chain((pinned[name] for name in caches if name in pinned), implied), sizes[caches[0]]
        )
        return dict.fromkeys(caches, past) | dict.fromkeys(spanning, past + new)

    def _classify(self, model: Model, name: str, shape: Sequence[int | str]) -> None:
        if len(shape) < 2:
            self._waveform |= any(isinstance(size, str) for size in shape)
            return
        kind = elements.kind(ports.dtype_of(ports.input_type(model, name)))
        length, past = shape[-1], shape[-2]
        if isinstance(past, str) and len(shape) > 2 and constraints.is_extended(model, name, len(shape)):
            self._caches.append(past)
        elif not any(constraints.bounds(model, name) if kind == "int" else ()) and (
            masks.is_mask(model, name, kind) or (kind != "float" and masks.gates(model, name))
        ):
            self._masks += [length] if isinstance(length, str) else []
        elif len(shape) < 4:
            # Token ids come before an encoder's states, whose length has nothing to do with the cache.
            self._tokens.insert(0 if kind == "int" and not self._has_ids else len(self._tokens), shape[1])
            self._has_ids |= kind == "int"
            self._waveform |= kind == "float" and isinstance(length, str)

    def _merge(self, port: Port, a: Model, b: Model) -> tuple[int | str, ...]:
        sides = [(model, name) for model, name in ((a, port.a), (b, port.b)) if name is not None]
        shapes = [types.shape(types.tensor_type(ports.input_type(model, name))) for model, name in sides]
        known = [shape for shape in shapes if shape is not None]
        rank, channels = constraints.image_layer(*sides[0]) or (2, None)
        first = known[0] if known else (None,) * rank
        second = known[-1] if known and len(known[-1]) == len(first) else first
        merged: list[int | str] = []
        for axis, sizes in enumerate(zip(first, second, strict=True)):
            names = list(dict.fromkeys(size for size in sizes if isinstance(size, str)))
            static = [size for size in sizes if isinstance(size, int)]
            if len(static) == 2:
                merged.append(static[0])
                continue
            names = names or [f"{port.name}[{axis}]"]
            for name in names:
                if name not in self.roles:
                    self.roles[name] = Role(self._kind(*sides[0], axis, first), axis)
                if self.main(name) != self.main(names[0]):
                    self._alias[self.main(name)] = self.main(names[0])
            if static:
                self.fixed[names[0]] = static[0]
            elif needed := (axis == 1 and channels) or (
                axis == len(first) - 1 and constraints.width(*sides[0])
            ):
                self._needed[names[0]] = needed
            merged.append(names[0])
        self._classify(*sides[0], merged)
        return tuple(merged)

    def _kind(self, model: Model, name: str, axis: int, shape: types.Shape) -> str:
        """The graph and the input's shape decide. If names did, renaming could change a verdict."""
        if axis == 0 and name in self.spreads:
            return "rows"
        is_float = elements.kind(ports.dtype_of(ports.input_type(model, name))) == "float"
        if is_float and axis == len(shape) - 1 < 3 and constraints.is_waveform(model, name):
            return "audio"
        if axis == 0:
            return "batch"
        return "image" if len(shape) == 4 and axis > 1 and not _holds_tokens(model, name, shape) else "other"

    def main(self, name: str) -> str:
        """The one name that stands for a dimension which the two models call differently."""
        while name in self._alias:
            name = self._alias[name]
        return name

    def _known(self, name: str, size: object) -> str:
        if name not in self.roles:
            found = "; ".join(
                f"{port.name} is {types.shape_text(shape)}" for port, shape in self.shapes.items()
            )
            raise OptionError(
                f"dims names {name!r}, which no input has. The dynamic dimensions are "
                f"{quoted(self.names)} ({found[:400]})."
            )
        if not hasattr(size, "__index__") or size < 0:  # type: ignore[operator]
            users = [port.name for port, shape in self.shapes.items() if self.main(name) in shape]
            raise OptionError(
                f"dims gives {name!r} of {quoted(users)} the size {size!r}. Give a whole number."
            )
        return self.main(name)


def _holds_tokens(model: Model, name: str, shape: types.Shape) -> bool:
    """Whether four axes are attention's and not an image's: they end in features, or go into a softmax."""
    if any(operators.family(node.op) == "Conv" for node in model.nodes):
        return constraints.is_extended(model, name, len(shape))
    has_features = isinstance(shape[-1], int) and shape[-1] > _MOST_CHANNELS
    return has_features or any(node.op == "Softmax" or "Attention" in node.op for node in model.nodes)
