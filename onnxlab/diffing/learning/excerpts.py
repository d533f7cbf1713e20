"""Cut a region out of both models, as two sides that read and give the same tensors."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from onnxlab.alignment import Alignment
from onnxlab.alignment.nameless_graph import Tensor, Vertex
from onnxlab.alignment.regions import Region
from onnxlab.graph import Model, Node, Scope
from onnxlab.graph.analysis import traits
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.ops import attributes, checks, constants, schemas, types
from onnxlab.graph.storage import weights
from onnxlab.patterns.matching import functions
from onnxlab.patterns.rewriting import opsets

MOST_NODES = 100  # on one side
_MOST_ADDED = 24  # nodes that may join A's side to connect it
# These say nothing that the node's inputs and outputs do not say, or matter only for 8-bit floats.
_NEEDLESS = {"num_outputs", "saturate", "round_mode"}


class NoRule(Exception):
    """Why a region cannot be written as a rule."""


class Step(NamedTuple):
    """A node without its values. Its tensors are keys: see `Excerpt`."""

    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: tuple[tuple[str, str], ...]  # each name with its key


class Form(NamedTuple):
    """What like regions share."""

    left: tuple[Step, ...]
    right: tuple[Step, ...]
    ends: tuple[tuple[str, str], ...]  # a result of the left side, and what stands for it on the right


@dataclass(eq=False)
class Excerpt:
    """One region as a form and its values.

    A key's first letter says what it is. In A, `x` is an input, `c` a constant, `a` an attribute and `t` a
    node's result. In B, `k` is a constant, `b` an attribute and `u` a node's result.
    """

    region: int
    a: Model
    b: Model
    form: Form = field(init=False)
    left: list[Node] = field(default_factory=list)
    right: list[Node] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # the attributes; None for an absent one
    boundary: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # in A and in B
    inner_ends: tuple[tuple[str, str], ...] = ()  # those of the region itself, if later nodes have joined it

    def is_retyped(self) -> bool:
        """Whether B holds what goes in or comes out in another type."""
        pairs = (
            (
                types.element_type(self.a.type_of(x.name, x.scope)),
                types.element_type(self.b.type_of(y.name, y.scope)),
            )
            for x, y in self.boundary
        )
        return any(old and new and old != new for old, new in pairs)

    def up_to_inner_ends(self) -> "Excerpt":
        """The later nodes still run on A's side, and refuse what they did."""
        inner = copy(self)
        inner.form = self.form._replace(ends=self.inner_ends)
        return inner

    def operand(self, key: str) -> str:
        """ONNX's name for the input or attribute that a key is read as."""
        node, place = self.reader(key)
        if isinstance(place, str):
            return place or "x"
        schema = schemas.schema(node.domain, node.op, node.version)
        schema = schema or schemas.schema("", node.op.removeprefix("Fused"), schemas.DEFAULT_OPSET)
        if not (schema and schema.inputs):
            return "x"
        return schema.inputs[min(place, len(schema.inputs) - 1)].name.lower().removeprefix("input_")

    def keys(self, kinds: str) -> list[str]:
        return [key for key in (*self.tensors, *self.settings) if key[0] in kinds]

    def value(self, key: str) -> Any:
        """That of an attribute or a constant. A large weight is read anew each time."""
        if key in self.settings:
            return self.settings[key]
        tensor = self.tensors[key]
        small = constants.small_value(self.b if key[0] == "k" else self.a, tensor.name, tensor.scope)
        return weights.to_array(tensor.weight) if small is None and tensor.weight else small

    def known(self, key: str) -> functions.Tensor:
        """One of A's tensors, as a rule's conditions see it."""
        return functions.Tensor(self.a, self.left[0].scope, self.tensors[key].name)

    def reader(self, key: str) -> tuple[Node, int | str]:
        """The first node that has a key, and the position or the attribute's name under which it has it."""
        steps = zip((*self.form.left, *self.form.right), (*self.left, *self.right), strict=True)
        for step, node in steps:
            places: list[tuple[int | str, str]] = [*enumerate(step.inputs), *step.attributes]
            for place, each in places:
                if each == key:
                    return node, place
        return self.left[-1], ""


def is_light(tensor: Tensor) -> bool:
    """Whether a constant is a number or a short list of integers, as opposed to a weight."""
    if tensor.weight is None:
        return True
    is_list = len(tensor.weight.dims) == 1 and weights.element_type(tensor.weight) in (6, 7)
    return tensor.size <= (16 if is_list else 1)


class Cutter:
    """Makes the excerpts of one alignment."""

    def __init__(self, alignment: Alignment) -> None:
        self.alignment = alignment

    def cut(self, number: int, before: int = 0, after: int = 0) -> Excerpt:
        """It takes in that many rows of the nodes before and after the region. Raises `NoRule`."""
        region = self.alignment.regions[number]
        if not self._broken.isdisjoint(each.scope for each in region.vertices):
            raise NoRule("the graph is broken: see `validity`")
        if region.status == "reweighted" and not all(map(is_light, _constants(region.b))):
            raise NoRule("only weights differ, which no rule can say")
        if _quantizers(region.b) - _quantizers(region.a):
            raise NoRule("B is quantized here, and its integers and scales are no simple function of A's")
        left, right = self._seed(region)
        ends = own_ends = self._ends(left, right)
        for _ in range(after):
            readers = {each for x in ends for each in x.consumers if each.partner and _is_context(each)}
            readers = {each for each in readers if each.node and not traits.decides(each.node)}
            left |= readers
            right |= {each.partner for each in readers if each.partner}
            ends = self._ends(left, right)
        replaced = set(left)
        for _ in range(before):
            left |= {x.producer for x in self._inputs(left) if x.producer and _is_context(x.producer)}
        right, needed = self._right_side(left, replaced, right, ends)
        self._connect(left, needed.values())
        if (before or after) and any(each.adapter and not each.pair for each in right):
            raise NoRule("the rounding of another number format could hide a fault")
        if any(each.node is None or each.node.bodies for each in left | right):
            raise NoRule("a node with a subgraph changes, and a rule cannot hold one")
        if len({each.scope for each in left}) > 1 or len({each.scope for each in right}) > 1:
            raise NoRule("the change spans several graphs, and a rule lies within one")
        return _Naming(self, number, left, right, needed).excerpt(ends, own_ends if after else {})

    @cached_property
    def counterparts(self) -> dict[Tensor, list[Tensor]]:
        """B's tensors for each of A's. Besides the links, those that are computed alike from equal ones."""
        found: dict[Tensor, list[Tensor]] = {}
        for x, y in self.alignment.links:
            found.setdefault(x, []).append(y)

        def recipe(vertex: Vertex, operands: Iterable[Tensor]) -> tuple[Any, ...]:
            return vertex.setting, *(each if each.producer else each.identity for each in operands)

        flow_a, flow_b = self.alignment.flows
        made = {recipe(each, each.operands): each for each in reversed(flow_b.vertices) if each.node}
        for vertex in flow_a.vertices:
            operands = (found.get(each, [each])[0] for each in vertex.operands)
            if (
                vertex.node
                and vertex.op not in schemas.RANDOM
                and (twin := made.get(recipe(vertex, operands)))
            ):
                for x, y in zip(vertex.results, twin.results, strict=False):
                    found.setdefault(x, [y])
        return found

    @cached_property
    def _broken(self) -> set[Scope]:
        return set(filter(checks.wiring_faults, (*self.alignment.a.scopes, *self.alignment.b.scopes)))

    @cached_property
    def _origins(self) -> dict[Tensor, Tensor]:
        """A's tensor for each of B's, by choice the one whose node has lived on."""
        pairs = [(x, y) for x, ys in self.counterparts.items() for y in ys]
        pairs.sort(key=lambda pair: bool(pair[0].producer and pair[0].producer.partner is pair[1].producer))
        return {y: x for x, y in pairs}

    def is_constant(self, tensor: Tensor) -> bool:
        if tensor.weight is not None:
            return not tensor.handle and not weights.unread(tensor.weight)
        return tensor.fixed and constants.small_value(self.alignment.a, tensor.name, tensor.scope) is not None

    def _seed(self, region: Region) -> tuple[set[Vertex], set[Vertex]]:
        """Where B only adds nodes, a neighbour gives the rule something to match."""
        left, right = set(region.a), set(region.b)
        if not left:
            before = [x.producer for each in region.b for x in each.operands]
            after = [other for each in region.b for y in each.results for other in y.consumers]
            near = next((each for each in (*after, *before) if each and each.node and each.partner), None)
            if near is None or near.partner is None:
                raise NoRule("B adds nodes where A has none for a rule to match")
            left, right = {near.partner}, right | {near}
        return left, right

    def _ends(self, left: set[Vertex], right: set[Vertex]) -> dict[Tensor, Tensor]:
        """The results that are read outside, with B's. The sides grow until each result has one."""
        while True:
            _check_size(left, right)
            ends, readers = {}, set()
            for x in (x for each in _in_order(left) for x in each.results):
                outside = [each for each in x.consumers if each not in left]
                if outside and (y := self._read_as(x, outside, right)):
                    ends[x] = y
                else:
                    readers.update(outside)
            if not readers:
                break
            for reader in readers:
                if reader.node is None:
                    raise NoRule("B has no counterpart for an output of A")
                if (number := self.alignment.region.get(reader.node)) is not None:
                    left.update(self.alignment.regions[number].a)
                    right.update(self.alignment.regions[number].b)
                left.add(reader)
                right.update(filter(None, [reader.partner]))
        if not ends:
            raise NoRule("nothing reads these nodes, so a rule has nothing to redefine")
        return ends

    def _read_as(self, x: Tensor, readers: list[Vertex], right: set[Vertex]) -> Tensor | None:
        """What B's nodes read in place of `x`, if that is known to be the end of the change."""
        for reader in readers:
            pair = self.alignment.pairs.get(reader)
            goes_on = reader.results and not any(each in self.counterparts for each in reader.results)
            if pair and reader.partner and reader.partner not in right and not goes_on:
                read = [each.b for each in pair.operands if each.a is x]
                if read and (not pair.differs or reader.role or read[0] in self.counterparts.get(x, ())):
                    return read[0]
        return self.counterparts.get(x, [None])[0]

    def _inputs(self, left: set[Vertex]) -> list[Tensor]:
        read = (x for each in _in_order(left) for x in each.operands)
        return [x for x in dict.fromkeys(read) if x.producer not in left and not self.is_constant(x)]

    def _right_side(
        self, left: set[Vertex], replaced: set[Vertex], changed: set[Vertex], ends: dict[Tensor, Tensor]
    ) -> tuple[set[Vertex], dict[Tensor, Tensor]]:
        """B's nodes that make the ends, and A's tensor for each one that they start from."""
        read = (x for each in _in_order(left) for x in each.operands if x.producer not in replaced)
        at_hand = {y: x for x in read for y in self.counterparts.get(x, ())}
        right, needed, pending = set[Vertex](), {}, list(ends.values())
        while pending:
            y = pending.pop()
            if y.producer is None or y.producer in right:
                continue
            x = at_hand.get(y) or self._origins.get(y)
            is_converted = y.producer.adapter and not y.producer.pair  # It stands for `x`, in another type.
            if x and x.producer not in replaced and y.producer not in changed and not is_converted:
                needed[y] = x
            elif y.producer.node is None:
                raise NoRule("B reads an input that A does not have")
            else:
                right.add(y.producer)
                pending += y.producer.operands
                _check_size(right)
        return right, needed

    def _connect(self, left: set[Vertex], needed: Iterable[Tensor]) -> None:
        """Add earlier nodes until the side is connected, and no two of its inputs are one tensor in B."""
        needed = list(needed)
        for _ in range(_MOST_ADDED):
            read = {x for each in left for x in each.operands}
            lone = [x for x in needed if x.producer not in left and x not in read]
            inputs = [*self._inputs(left), *lone]
            made = [x for each in left for x in each.results]
            open_ = [x for x in inputs if any(self._are_one(x, other, left) for other in (*inputs, *made))]
            if not open_ and not lone and self._is_connected(left):
                return
            producers = [x.producer for x in open_ or inputs if x.producer and x.producer.node]
            if not producers:
                break
            left.add(max(producers, key=lambda each: each.index))
        raise NoRule("B's nodes draw on a part of the model that is too far away for one rule")

    def _are_one(self, x: Tensor, other: Tensor, left: set[Vertex]) -> bool:
        """Whether B has one tensor for both, other than by dropping the node between them."""
        if x is other or self.counterparts.get(x, [x])[0] is not self.counterparts.get(other, [other])[0]:
            return False
        maker = other.producer
        return maker not in left or bool(
            maker and x.producer and maker.setting == x.producer.setting and x not in maker.operands
        )

    def _is_connected(self, left: set[Vertex]) -> bool:
        """A number is written out, so sharing one connects nothing."""
        touched = {
            each: {x for x in (*each.operands, *each.results) if x.producer in left or not self._is_number(x)}
            for each in left
        }
        reached = touched.popitem()[1]
        while joining := [each for each, tensors in touched.items() if not reached.isdisjoint(tensors)]:
            reached.update(*map(touched.pop, joining))
        return not touched

    def _is_number(self, tensor: Tensor) -> bool:
        return self.is_constant(tensor) and is_light(tensor)


class _Naming:
    """Gives keys in an order that the wiring alone decides, so that like regions get equal forms."""

    def __init__(
        self, cutter: Cutter, number: int, left: set[Vertex], right: set[Vertex], needed: dict[Tensor, Tensor]
    ) -> None:
        self._cutter, self._inside, self._needed = cutter, left | right, needed
        self._left = left
        self._made = Excerpt(number, cutter.alignment.a, cutter.alignment.b)
        self._keys: dict[Tensor, str] = {}
        self._steps: tuple[list[Step], list[Step]] = [], []

    def excerpt(self, ends: dict[Tensor, Tensor], inner_ends: dict[Tensor, Tensor]) -> Excerpt:
        for x in (*self._needed.values(), *ends):
            if x.producer in self._left:
                self._key(x, 0)
        for vertex in _in_order(self._left):
            self._key(vertex.results[0], 0)
        self._keys |= {y: self._keys[x] for y, x in self._needed.items()}
        pairs = tuple((self._keys[x], self._key(y, 1)) for x, y in ends.items())
        self._made.boundary = [*((x, y) for y, x in self._needed.items()), *ends.items()]
        self._made.form = Form(tuple(self._steps[0]), tuple(self._steps[1]), pairs)
        keyed = ((self._keys.get(x), self._keys.get(y)) for x, y in inner_ends.items())
        self._made.inner_ends = tuple((old, new) for old, new in keyed if old and new)
        return self._made

    def _key(self, tensor: Tensor, side: int) -> str:
        if tensor.producer and tensor.producer in self._inside:
            if tensor not in self._keys:
                self._add(tensor.producer, side)
            return self._keys[tensor]
        if side and tensor not in self._keys and (tensor.weight is None or weights.unread(tensor.weight)):
            raise NoRule("B reads a weight that cannot be read")
        is_constant = tensor.producer is None if side else self._cutter.is_constant(tensor)
        # Tools merge equal numbers into one tensor, so each use of one counts by itself.
        if tensor in self._keys and not (is_constant and is_light(tensor)):
            return self._keys[tensor]
        return self._new(tensor, "k" if side else "c" if is_constant else "x")

    def _new(self, tensor: Tensor, kind: str) -> str:
        key = self._keys[tensor] = f"{kind}{len(self._made.tensors)}"
        self._made.tensors[key] = tensor
        return key

    def _add(self, vertex: Vertex, side: int) -> None:
        node = vertex.node
        assert node
        by_name = {each.name: each for each in (*vertex.operands, *vertex.results)}
        names = list(node.inputs)
        if node.is_commutative:
            names.sort(key=lambda name: self._order(by_name[name]))
        inputs = tuple(self._key(by_name[name], side) if name else "" for name in names)
        outputs = tuple(self._new(by_name[name], "tu"[side]) if name else "" for name in node.outputs)
        keyed = []
        for name, value in _settings(node):
            keyed.append((name, key := f"{'ab'[side]}{len(self._steps[side])}_{name}"))
            self._made.settings[key] = value
        self._steps[side].append(Step(node.label, inputs, outputs, tuple(keyed)))
        (self._made.right if side else self._made.left).append(node)

    def _order(self, tensor: Tensor) -> tuple[bool, str]:
        return tensor.fixed, tensor.producer.op if tensor.producer and tensor.producer in self._inside else ""


def _settings(node: Node) -> Iterator[tuple[str, Any]]:
    """Every attribute that a node could have, also in a later opset, since a pattern matches there too."""
    own = schemas.schema(node.domain, node.op, node.version)
    later = schemas.schema(node.domain, node.op, schemas.DEFAULT_OPSET) if own else None
    if node.domain == "com.microsoft" and node.op.startswith("Fused"):
        later = schemas.schema("", node.op.removeprefix("Fused"), schemas.DEFAULT_OPSET)
    given = schemas.defaults(node.domain, node.op, node.version) | attributes.non_default(node)
    names = {*given, *(own.attributes if own else ()), *(later.attributes if later else ())} - _NEEDLESS
    if node.label in opsets.MOVED and (node.input(1) or given.get("axes")):
        names.discard("noop_with_empty_axes")
    if attributes.kernel(node):
        names.discard("kernel_shape")
    for name in sorted(names):
        value = given.get(name)
        if any(each.name == name and each.ref_attr_name for each in node.proto.attribute):
            raise NoRule("an attribute here is given by the function's caller")
        yield name, value


def _in_order(vertices: set[Vertex]) -> list[Vertex]:
    return sorted(vertices, key=lambda each: each.index)


def _constants(vertices: list[Vertex]) -> Iterator[Tensor]:
    return (x for each in vertices for x in each.operands if x.weight is not None)


def _quantizers(vertices: list[Vertex]) -> set[str]:
    ops = {each.op for each in vertices}
    return {op for op in ops if traits.has(op, Trait.QUANTIZES | Trait.ACCUMULATES) or "QLinear" in op}


def _is_context(vertex: Vertex) -> bool:
    """What a learnt layer gives may be anything, so it tells a rule nothing."""
    return bool(vertex.node and not vertex.node.bodies and vertex.main_weight is None)


def _check_size(*sides: set[Vertex]) -> None:
    if max(map(len, sides)) > MOST_NODES:
        raise NoRule(f"the change has more than {MOST_NODES} nodes")
