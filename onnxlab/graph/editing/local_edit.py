"""One replacement of nodes by nodes and weights, judged from its neighbourhood."""

from collections.abc import Collection, Sequence
from copy import deepcopy

from onnx import GraphProto, NodeProto, TensorProto

from onnxlab.graph.model import Model
from onnxlab.graph.ops import constants, schemas
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import weights


class LocalEdit:
    """A replacement, with the tensors that are defined `before` and `after` it, and those that are `kept`."""

    def __init__(self, old: Sequence[Node], new: Sequence[NodeProto | TensorProto]) -> None:
        self.old, self.scope = old, old[0].scope
        self.place = min(node.index for node in old)
        self.nodes = [deepcopy(item) for item in new if isinstance(item, NodeProto)]
        self.tensors = [item for item in new if isinstance(item, TensorProto)]
        self.stored: dict[str, weights.Weight] = {tensor.name: tensor for tensor in self.tensors}
        self.after = [name for node in self.nodes for name in node.output if name]
        self.after += [tensor.name for tensor in self.tensors]
        if holders := [node for node in self.nodes if node.op_type == "Constant"]:
            self.stored |= Scope(GraphProto(node=holders), "", self.scope.opsets).weights
        self.before = {name for node in old for name in node.outputs if name}
        self.kept = self.before.intersection(self.after)

    def keeps_order(self, gone: Collection[str]) -> bool:
        """Whether each old tensor still depends only on those that came before it, which rules out cycles."""
        scope = self.scope
        ranks = dict.fromkeys((tensor.name for tensor in self.tensors), -1)  # of what the edit defines
        for node in self.nodes:
            needs = -1  # the rank of the last old node that this one depends on
            for name in filter(None, node.input):
                if name in ranks:
                    needs = max(needs, ranks[name])
                elif name in self.before or name in gone or name not in scope.defined:
                    return False
                elif name in scope.producers:
                    needs = max(needs, scope.rank[scope.producers[name]])
            for name in filter(None, node.output):
                ranks[name] = scope.rank[scope.producers[name]] if name in self.before else needs
                if name in self.before and ranks[name] <= needs:
                    return False
        return True

    def keeps_constants(self, model: Model) -> bool:
        """Whether it is sure that each kept tensor is constant just if it was."""
        if self.scope is not model.main or any(node.op_type == "CastLike" for node in self.nodes):
            return False
        found = {"": True} | dict.fromkeys(self.stored, True)
        for node in self.nodes:
            inputs = (
                found[n] if n in found else constants.is_constant(model, n, self.scope) for n in node.input
            )
            schema = schemas.schema(node.domain, node.op_type, self.scope.opsets.get(node.domain))
            is_constant = bool(schema) and node.op_type not in schemas.RANDOM and all(inputs)
            found |= dict.fromkeys(filter(None, node.output), is_constant)
        return all(found[name] == constants.is_constant(model, name, self.scope) for name in self.kept)
