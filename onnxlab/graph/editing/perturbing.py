"""Monte Carlo arithmetic: a model whose operators round a little differently in every run."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxlab.graph.analysis import flow, traits
from onnxlab.graph.analysis.flow import Value
from onnxlab.graph.analysis.traits import Trait
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.model import Model
from onnxlab.graph.names import FreshNames
from onnxlab.graph.ops import constants, schemas
from onnxlab.graph.scope import Node

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_WHOLE = {"Round", "Floor", "Ceil", "Sign", "Hardmax"}
_KEEPS_WHOLE = {"Add", "Sub", "Mul", "Sum", "ReduceSum", "CumSum"}
_RESIZING = ("Resize", "Upsample")
_WITHOUT_RANDOM = 22  # From this opset on, Dropout is the only random operator that ONNX Runtime has.


class Noise(NamedTuple):
    """How far a node's operands and results are moved, at most."""

    relative: float
    absolute: float = 0.0  # for results only
    per_term: float = 0.0  # for what a norm sums, times the number of its elements in one channel


def perturbed(
    model: Model, noise: Mapping[Node, Noise], element_type: Callable[[Value], int], seed: int
) -> ModelProto:
    """The model with each element that these nodes read or make moved at random.

    Operands are moved too, because a sum whose terms cancel is off by the rounding of the terms.
    """

    def may_move(value: Value) -> bool:
        return bool(value[1]) and value not in _exact(model) and element_type(value) in _FLOATS

    proto, noiser = model.copy_proto(), _Noiser(model, seed)
    noisy = set(flow.results(node for node in noise if traits.rounds(node)))
    for scope, body in proto_steps.bodies(model, proto).items():
        nodes: list[NodeProto] = []
        for node in scope.order:
            copy, after = body.node[node.index], []
            for position, name in enumerate(node.inputs if node in noise else ()):
                value = (scope.home(name) or scope, name)
                if value not in noisy and may_move(value) and not constants.is_constant(model, name, scope):
                    copy.input[position] = moved = noiser.name(name)
                    nodes += noiser.moved(name, moved, element_type(value), Noise(noise[node].relative))
            if node in noise and noise[node].per_term:
                source, copy.input[0] = copy.input[0], noiser.name(copy.input[0])
                moves = Noise(noise[node].per_term)
                nodes += noiser.moved(
                    source, copy.input[0], element_type(flow.operands(node)[0]), moves, copy.input[1]
                )
            for position, name in enumerate(node.outputs):
                if (scope, name) in noisy and may_move((scope, name)):
                    copy.output[position] = made = noiser.name(name)
                    after += noiser.moved(made, name, element_type((scope, name)), noise[node])
            nodes += [copy, *after]
        proto_steps.assign(body.node, nodes)
    if "" not in model.opsets:
        proto_steps.import_opsets(proto, {"": schemas.DEFAULT_OPSET})
    return proto


class _Noiser:
    """Makes the nodes that move one tensor. Each has random numbers of its own."""

    def __init__(self, model: Model, seed: int) -> None:
        self._model, self._fresh = model, FreshNames()
        self._random = np.random.default_rng(seed)

    def name(self, near: str) -> str:
        return self._fresh(self._model, f"{near}_moved")

    def moved(
        self, source: str, target: str, element_type: int, noise: Noise, channels: str = ""
    ) -> list[NodeProto]:
        """`channels` names a tensor with one element for each. The noise then grows with a channel's size."""
        wide = TensorProto.DOUBLE if element_type == TensorProto.DOUBLE else TensorProto.FLOAT
        nodes: list[NodeProto] = []

        def then(op: str, *operands: str, **attributes: Any) -> str:
            nodes.append(helper.make_node(op, operands, [self.name(source)], **attributes))
            return nodes[-1].output[0]

        def draw(like: str, size: float) -> str:
            """Random numbers from −size to size."""
            seed = int(self._random.integers(1 << 24))
            if self._model.opsets.get("", 0) < _WITHOUT_RANDOM:
                return then("RandomUniformLike", like, dtype=wide, low=-size, high=size, seed=float(seed))
            half = then("Constant", value=helper.make_tensor("", wide, [], [size]))
            training = then("Constant", value=helper.make_tensor("", TensorProto.BOOL, [], [True]))
            kept = then("Dropout", then("Expand", half, then("Shape", like)), "", training, seed=seed)
            return then("Sub", kept, half)

        value = source if element_type == wide else then("Cast", source, to=wide)
        # A factor leaves a mask's infinities as they are. No attribute could hold one as close to 1 as this.
        exponent = draw(value, noise.relative)
        if channels:
            terms = then("Div", then("Size", source), then("Size", channels))
            exponent = then("Mul", exponent, then("Cast", terms, to=wide))
        value = then("Mul", value, then("Exp", exponent))
        if noise.absolute:
            value = then("Add", value, draw(value, noise.absolute))
        if element_type != wide:
            then("Cast", value, to=element_type)
        nodes[-1].output[0] = target
        return nodes


@once_per_model
def _exact(model: Model) -> set[Value]:
    """The floats that no runtime rounds, being whole numbers, and those that sizes are computed from."""
    nodes = [node for scope in model.scopes for node in scope.order]
    whole: set[Value] = set()
    for node in nodes:
        if _makes_whole(model, node, whole):
            whole.update(flow.results([node]))
    return whole | flow.upstream(model, (value for node in nodes for value in _sizes(model, node)))


def _makes_whole(model: Model, node: Node, whole: set[Value]) -> bool:
    if node.op in _WHOLE or traits.has(node.op, Trait.MEASURES) or node.op in traits.COMPARISONS:
        return True
    if node.op == "Cast" and node.attributes["to"] not in _FLOATS:
        return True
    if (node.op not in _KEEPS_WHOLE and not traits.has(node.op, Trait.EXACT)) or node.bodies:
        return False
    return bool(node.inputs) and all(
        value in whole or _is_whole(model, value) for value in flow.operands(node)
    )


def _is_whole(model: Model, value: Value) -> bool:
    """Whether it is an input of an integer type, or a small constant of whole numbers."""
    scope, name = value
    if name in scope.inputs and name in scope.declared:
        return scope.declared[name].tensor_type.elem_type not in (0, *_FLOATS)
    array = constants.small_value(model, name, scope) if name in scope.weights else None
    return (
        array is not None
        and array.dtype.kind in "fiub"
        and bool((np.round(array.astype(float)) == array).all())
    )


def _sizes(model: Model, node: Node) -> Iterator[Value]:
    """The operands from which a node takes a size. The slightest move would change that by one."""
    is_stepped = node.op in ("Floor", "Ceil", "Range") or (node.op == "Cast" and traits.decides(node))
    for value in flow.operands(node, slice(1 if node.op in _RESIZING else 0, None)):
        if (is_stepped or node.op in _RESIZING) and value not in flow.from_inputs(model):
            yield value
