"""Replace computed constants by stored ones, unless that would blow up the file.

Each weight gives its bytes as credit to the nodes that read it, and they pass it on. A result is stored only
if its credit covers it. So a transposed weight is folded, and a scalar that is expanded to a matrix is not.
"""

import time
import warnings
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from onnxlab.errors import ModelError
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.model import Model
from onnxlab.graph.ops import computing, constants
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import weights
from onnxlab.wording import count

_FREE_BYTES = 1024  # A stored result may exceed its credit by this much.
_FREE_BYTES_OF_RULES = 1 << 16  # A rule may make up a whole vector, such as a norm's scale of ones.
_WORKING_BYTES = 1 << 24  # A tensor on the way to one may exceed it by this much.
_WIDENING = 4  # Such a tensor may also be a float16 weight in float64.
_WASTED_SECONDS = 2 * computing.MOST_SECONDS  # in all, on constants that turn out not to be computable


class _Tensor(NamedTuple):
    """A name, with the scope that defines it."""

    scope: Scope | None
    name: str


def fold(model: Model, only: Collection[str] | None = None) -> Model:
    """Store the computed constants, and remove the nodes that computed them.

    `only` names the tensors that a rule has made to be folded. No others are, and these get the full credit
    of weights that they share. A warning names what could not be computed.
    """
    folder = _Folder(model, only)
    for node in folder.nodes:
        folder.visit(node)
    if folder.failures:
        message = f"{count(len(folder.failures), 'constant')} stayed unfolded. {folder.failures[0]}"
        warnings.warn(message, stacklevel=4)
    return _stored(model, folder.folded, folder.values) if folder.folded else model


class _Folder:
    """Computes the constant nodes in order. In the end, `values` holds the results that must be stored."""

    def __init__(self, model: Model, only: Collection[str] | None) -> None:
        self._model, self._only = model, only
        self.nodes = _constant_nodes(model, only)
        self.folded: set[Node] = set()
        self.values: dict[_Tensor, Any] = {}
        self.failures: list[ModelError] = []
        self._free = _FREE_BYTES if only is None else _FREE_BYTES_OF_RULES
        self._wasted = 0.0
        self._credit: dict[_Tensor, float] = {}
        self._consumers = Counter(
            t for each in model.scopes for n in each.nodes for t in _tensors(n, n.reads)
        )
        self._consumers.update(_Tensor(scope.home(n), n) for scope in model.scopes for n in scope.outputs)
        self._waiting = Counter(tensor for node in self.nodes for tensor in self._needs(node))
        self._staying = self._consumers.copy()  # the consumers that are not folded

    def visit(self, node: Node) -> None:
        reads = self._needs(node)
        credit = sum(map(self._share, reads))
        if results := self._compute(node, credit):
            sizes = {name: computing.size_of(value) for name, value in results.items()}
            for name, value in results.items():
                self.values[_Tensor(node.scope, name)] = value
                self._credit[_Tensor(node.scope, name)] = credit * sizes[name] / max(sum(sizes.values()), 1)
            are_tensors = all(isinstance(value, np.ndarray) for value in results.values())
            wanted = self._only is None or node.id in self._only
            if wanted and are_tensors and sum(sizes.values()) <= credit + self._free:
                self.folded.add(node)
                self._staying.subtract(reads)
        self._waiting.subtract(reads)
        for tensor in (*reads, *(_Tensor(node.scope, name) for name in node.outputs)):
            if tensor in self.values and not (self._waiting[tensor] or self._must_be_stored(tensor)):
                del self.values[tensor]

    def _needs(self, node: Node) -> list[_Tensor]:
        return _tensors(node, constants.needs(self._model, node))

    def _must_be_stored(self, tensor: _Tensor) -> bool:
        assert tensor.scope
        return self._staying[tensor] > 0 and tensor.scope.producers[tensor.name] in self.folded

    def _share(self, tensor: _Tensor) -> float:
        """The credit that one consumer gets from a tensor."""
        weight = self._model.constant(tensor.name, tensor.scope)
        credit = self._credit.get(tensor, 0) if weight is None else weights.stored_size(weight)
        return credit / self._consumers[tensor] if self._only is None else credit

    def _compute(self, node: Node, credit: float) -> dict[str, Any]:
        """The node's results; none if they are too large, or if it or a node before it has failed."""
        model, reads = self._model, self._needs(node)
        stored = [tensor for tensor in reads if model.constant(tensor.name, tensor.scope) is not None]
        inputs = {tensor.name: self.values[tensor] for tensor in reads if tensor in self.values}
        if len(inputs) + len(stored) < len(reads):
            return {}
        budget = computing.Budget(bytes=min(_WIDENING * int(credit) + _WORKING_BYTES, computing.MOST_BYTES))
        started = time.monotonic()
        try:
            if self._wasted > _WASTED_SECONDS:
                raise ModelError(f"There was no time left for {node.id!r}.")
            for tensor in stored:
                inputs[tensor.name] = constants.stored_value(model, tensor.name, node.scope, budget)
            return computing.compute(model, node, inputs, budget)
        except computing.TooLarge as error:
            # It is too large to be stored itself, but a constant that is computed from it may not be.
            if any(self._waiting[tensor] for tensor in _tensors(node, node.outputs)):
                self.failures.append(error)
            return {}
        except ModelError as error:
            self.failures.append(error)
            self._wasted += time.monotonic() - started
            return {}


def _tensors(node: Node, names: Collection[str]) -> list[_Tensor]:
    return [_Tensor(node.scope.home(name), name) for name in names]


def _constant_nodes(model: Model, only: Collection[str] | None) -> list[Node]:
    """The nodes to compute, producers first. A DequantizeLinear stays, because runtimes look for it."""
    nodes = [
        node
        for scope in model.scopes
        for node in scope.order
        if node.op != "DequantizeLinear"
        and model.constant(node.id, scope) is None
        and constants.is_constant(model, node.id, scope)
    ]
    if only is None:
        return nodes
    needed = {
        each for node in nodes if node.id in only for each in constants.recipe(model, node.id, node.scope)
    }
    return [node for node in nodes if node in needed]


def _stored(model: Model, folded: set[Node], values: dict[_Tensor, Any]) -> Model:
    """The model with these values in place of these nodes."""
    proto = model.copy_proto()
    for scope, body in proto_steps.bodies(model, proto).items():
        gone = [name for node in scope.nodes if node in folded for name in node.outputs]
        if not gone:
            continue
        kept = [name for name in gone if _Tensor(scope, name) in values]
        tensors = [numpy_helper.from_array(values.pop(_Tensor(scope, name)), name) for name in kept]
        proto_steps.forget(body, set(gone))
        # Not every runtime lets a body return an initializer.
        returned = [
            helper.make_node("Constant", [], [t.name], value=t) for t in tensors if t.name in scope.returned
        ]
        first = proto_steps.storable(proto, body, returned)
        first += proto_steps.store(proto, body, (t for t in tensors if t.name not in scope.returned))
        staying = [each for each, node in zip(body.node, scope.nodes, strict=True) if node not in folded]
        proto_steps.assign(body.node, [*first, *staying])
    proto_steps.prune(model.derive(proto), {name for node in folded for name in node.reads})
    return proto_steps.settle(model, proto, [])
