"""What the search works on: an ordinary sample, and the limits within which it may be changed."""

import math
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import flow, uses
from onnxlab.graph.analysis.ranges import Range
from onnxlab.graph.ports import Port
from onnxlab.inputs.dimensions import Choice
from onnxlab.inputs.feeds import Feed, Feeds, TooLarge
from onnxlab.inputs.generate import integer_range
from onnxlab.inputs.specs import Role
from onnxlab.metrics import elements
from onnxlab.verdict.execution import seeding
from onnxlab.verdict.pair import Pair
from onnxlab.verdict.search.edge_cases import Attempt, Change
from onnxlab.wording import quote

SEARCHED = "the search"  # how `Feed.why` starts for an input that was varied

_MOST_ELEMENTS = 1 << 22  # in one sample, unless the ordinary ones are nearly that large themselves
_LONGEST_ATTENDED = 4200  # tokens; the memory that attention takes grows with their square
_MANY_INPUTS = 200
_IMAGE_AXES = {2: "the height", 3: "the width"}


class Varied(NamedTuple):
    """An attempt's feed, and the ordinary one of the same sizes that it was made from."""

    feed: Feed
    ordinary: Feed
    ports: list[Port]  # the inputs whose values were changed


class InputSpace:
    """Makes the feeds of the search. They keep to the declared types and shapes, `dims` and `ranges`."""

    def __init__(
        self,
        pair: Pair,
        feeds: Feeds,
        choice: Choice,
        first: Feed,
        limits: Mapping[Port, Range] | None = None,
    ) -> None:
        """`limits` holds what the analysis knows of inputs that are inner tensors of larger models."""
        self._limits = {
            port: (low, np.nextafter(high, math.inf)) for port, (low, high) in (limits or {}).items()
        }
        self.pair, self.feeds, self._choice, self._first = pair, feeds, choice, first
        self.models = list({side.model: None for side in pair.sides})
        kept = (port for port, why in first.why.items() if why == "given" or why.startswith(SEARCHED))
        self._given = {port: first.value(port) for port in kept}
        self._by_roles: dict[tuple[Role, ...], Collection[Port]] = {}
        dimensions = feeds.dimensions
        following = dimensions.following()
        self.sizes = {name: first.sizes[name] for name in dimensions.free if name not in following}
        self._elements = {port: elements.flatten(first.value(port))[1].size for port in feeds.inputs}
        # The ordinary samples have tried several batch sizes, and one row costs half as much as two.
        saves = not self.is_cheap and not self._given and 1 in choice.batch
        self._thrifty = dict.fromkeys(self.dims("batch"), 1) if saves else {}

    def keep_sizes(self, names: Collection[str]) -> None:
        """Leave these dimensions as they are in the ordinary sample."""
        self.sizes = {name: size for name, size in self.sizes.items() if name not in names}

    def ports(self, *roles: Role) -> Collection[Port]:
        """The inputs that have one of these roles, in order."""
        if roles not in self._by_roles:
            specs = self.feeds.specs
            self._by_roles[roles] = dict.fromkeys(p for p in self.feeds.inputs if specs[p].role in roles)
        return self._by_roles[roles]

    def free_ports(self, *roles: Role) -> list[Port]:
        """Those of them that may take extreme values, since they set no size."""
        return [port for port in self.ports(*roles) if port not in self.sizing]

    def dims(self, *kinds: str) -> list[str]:
        """The dimensions of these kinds that the search may resize."""
        return [name for name in self.sizes if self.feeds.dimensions.roles[name].kind in kinds]

    def elements(self, port: Port) -> int:
        """How many an input has in an ordinary sample."""
        return self._elements[port]

    def shape(self, port: Port) -> tuple[int, ...]:
        """Of a tensor in an ordinary sample; empty for any other value."""
        value = self._first.value(port)
        return value.shape if isinstance(value, np.ndarray) else ()

    def port(self, model: Model, name: str) -> Port | None:
        """The input that one of the models calls `name`."""
        return self._ports.get((model is self.pair.a.model, name))

    @cached_property
    def _ports(self) -> dict[tuple[bool, str | None], Port]:
        return {key: port for port in self.feeds.inputs for key in ((True, port.a), (False, port.b))}

    @cached_property
    def sizing(self) -> set[Port | None]:
        """The inputs whose values set a size or a loop's length. An extreme one could take all the memory."""
        return {self.port(model, name) for model in self.models for name in flow.sizing_inputs(model)}

    @cached_property
    def draws(self) -> bool:
        """Whether a model has random operators."""
        return any(map(seeding.random_nodes, self.models))

    @cached_property
    def is_cheap(self) -> bool:
        return self.pair.is_cheap(sum(self._elements.values())) and len(self.feeds.inputs) <= _MANY_INPUTS

    def small_batch(self) -> dict[str, int]:
        return dict.fromkeys(self.dims("batch", "rows"), 1)

    def make(self, attempt: Attempt, number: int) -> Varied | None:
        """The feed for an attempt; None if the limits leave nothing of it. Raises `TooLarge`."""
        ordinary = self.ordinary(number, {**attempt.beside, **attempt.sizes})
        if any(size > self.sizes.get(n, size) for n, size in attempt.sizes.items()):
            ordinary = self._unpadded(ordinary)
        values, changed = ordinary.values(), []
        random = np.random.default_rng([self.pair.options.seed, number, 2])
        for port, change in attempt.changes.items():
            if port in self.feeds.state:
                continue
            value = self._changed(port, values[port], change, random, ordinary.sizes, attempt.leaves_bounds)
            if not _same(value, values[port]):
                values[port] = value
                changed.append(port)
        # A condition may happen to be set as wanted already, and the attempt is still one of a full set.
        if not changed and any(self.feeds.specs[port].role != "condition" for port in attempt.changes):
            return None
        values |= attempt.replaced
        changed += attempt.replaced
        return Varied(self.feeds.assemble(values, ordinary.why, ordinary.sizes), ordinary, changed)

    def _unpadded(self, feed: Feed) -> Feed:
        """A length was chosen for what happens at its last positions, which padding would hide."""
        values = feed.values()
        for port in (port for port in self.ports("mask") if port not in self._given and port in values):
            if isinstance(mask := values[port], np.ndarray) and mask.ndim == 2:
                values[port] = np.concatenate([np.ones_like(mask[:1]), mask[1:]])
        return self.feeds.assemble(values, feed.why, feed.sizes)

    def clause(self, attempt: Attempt, varied: Varied) -> str:
        """Such as "the height ('H') is odd"."""
        subjects = [quote(port.name) for port in varied.ports] or list(map(self._dimension, attempt.sizes))
        named = " and ".join(subjects) if len(subjects) < 4 else f"{subjects[0]} and {len(subjects) - 1} more"
        return attempt.when.format(named, "are" if len(subjects) > 1 else "is")

    def _dimension(self, name: str) -> str:
        role = self.feeds.dimensions.roles[name]
        is_plain_image = role.kind == "image" and len(self.dims("image")) == 2 and self._channels_first
        return f"{_IMAGE_AXES[role.axis] if is_plain_image else 'the size'} {quote(name)}"

    @property
    def _channels_first(self) -> bool:
        return {self.feeds.dimensions.roles[name].axis for name in self.dims("image")} == _IMAGE_AXES.keys()

    def ordinary(self, number: int, resized: Mapping[str, int]) -> Feed:
        if not resized and len(self.feeds.inputs) > _MANY_INPUTS:
            return self._first  # Drawing them all anew would take far longer than running the models.
        wished, given = {**self.sizes, **self._thrifty, **resized}, self._given
        if resized:
            sizes = self.feeds.dimensions.sizes(self._choice, number, {}, wished)
            shapes = {port: self.feeds.shape(port, sizes) for port in self.feeds.inputs}
            self._check_size(resized, shapes)
            given = {port: _resized(value, shapes.get(port)) for port, value in given.items()}
        return self.feeds.make(
            number, self._choice, {port.name: value for port, value in given.items()}, wished
        )

    def _check_size(self, resized: Mapping[str, int], shapes: Mapping[Port, tuple[int, ...]]) -> None:
        if sum(map(math.prod, shapes.values())) > max(_MOST_ELEMENTS, 3 * sum(self._elements.values())):
            raise TooLarge("the inputs would be too large")
        lengths = (size for name, size in resized.items() if name in self.dims("batch", "other"))
        if max(lengths, default=0) > _LONGEST_ATTENDED and self._attends:
            raise TooLarge("attention over that many tokens would take too much memory")

    @cached_property
    def _attends(self) -> bool:
        def multiplies_activations(node: Node) -> bool:
            producers = [uses.producer(node, position) for position in (0, 1)]
            return node.op in ("MatMul", "FusedMatMul", "Einsum") and all(
                m and m.op != "Constant" for m in producers
            )

        nodes = (node for model in self.models for node in model.nodes)
        return any("Attention" in node.op or multiplies_activations(node) for node in nodes)

    def _changed(
        self,
        port: Port,
        value: Any,
        change: Change,
        random: np.random.Generator,
        sizes: Mapping[str, int],
        leaves_bounds: bool,
    ) -> Any:
        """A value after a change. An element that would leave its limits stays as it was."""
        if isinstance(value, list):
            return [self._changed(port, item, change, random, sizes, leaves_bounds) for item in value]
        spec = self.feeds.specs[port]
        if not isinstance(value, np.ndarray) or not value.size or value.dtype.kind == "c":
            return value
        if spec.kind == "string":
            return np.array(change(value, random), object)
        with np.errstate(all="ignore"):
            wide = value.astype(np.float64 if spec.kind == "float" else np.int64)
            wanted = np.asarray(change(wide, random))
            low, high = spec.extremes
            allowed = (low <= wanted) & (wanted <= high)
            if spec.kind == "float":
                result = spec.rounded(wanted)
                allowed |= np.isnan(wanted) | (np.isinf(wanted) & np.isinf(result))
            else:
                result = wanted.astype(value.dtype)
                allowed &= np.floor(wanted) == wanted
            limits: Any = self.feeds.ranges.get(port, self._limits.get(port))
            if limits is None and spec.bounds and not leaves_bounds:
                limits = integer_range(spec, self.feeds.named_sizes(sizes))
            if limits is not None:
                exact = result.astype(wide.dtype)
                allowed &= (limits[0] <= exact) & (exact < limits[1])
        return np.where(allowed, result, value).astype(value.dtype)


def _resized(value: Any, shape: tuple[int, ...] | None) -> Any:
    """The user's array, cut or repeated along each axis."""
    if not isinstance(value, np.ndarray) or shape is None or len(shape) != value.ndim:
        return value
    if not value.size:
        return np.zeros(shape, value.dtype)
    for axis, size in enumerate(shape):
        value = value.take(np.arange(size), axis, mode="wrap")
    return value


def _same(new: Any, old: Any) -> bool:
    return bool((elements.flatten(new)[1] == elements.flatten(old)[1]).all())
