"""Check a replacement's nodes one by one, and follow their types."""

import math
import re

from onnx import NodeProto, TensorProto, TypeProto, defs, helper

from onnxlab.graph import Model, walk
from onnxlab.graph.editing.splice import Splice
from onnxlab.graph.ops import checks, constants, schemas, types
from onnxlab.graph.storage import weights


class Unfit(Exception):
    """Why one match cannot be replaced."""

    def __init__(self, reason: str, needs_opset: int = 0) -> None:
        super().__init__(reason)
        self.needs_opset = needs_opset


class Inference:
    """The types of a replacement's tensors, as far as its nodes have been added."""

    def __init__(self, model: Model, change: Splice) -> None:
        self.model, self.change, self.scope = model, change, change.scope
        self.types: dict[str, TypeProto | None] = {}
        self.data: dict[str, TensorProto] = {}
        self.retyped = False  # whether a redefined tensor is known to get another type or shape
        self.early: set[str] = set()  # the operators that the rule asks for in any opset

    def type_of(self, name: str) -> TypeProto | None:
        if name not in self.types:
            if not self.scope.home(name):
                raise Unfit(f"the replacement reads {name!r}, which nothing produces")
            self.types[name] = self.model.type_of(name, self.scope)
        return self.types[name]

    def element_type(self, name: str) -> int:
        """As far as it is known by now; 0 if it is not."""
        return types.element_type(self.types.get(name) or self.model.type_of(name, self.scope))

    def schema(self, node: NodeProto) -> defs.OpSchema | None:
        """The node's schema, if ONNX has one. Its domain's opset joins the splice."""
        domain, op = schemas.domain(node.domain), node.op_type
        standard = schemas.operators().get(domain)
        newest = defs.get_schema(op, domain=domain).since_version if op in (standard or ()) else 1
        imported = self.change.opsets | self.model.opsets | self.scope.opsets
        version = self.change.opsets[domain] = imported.get(
            domain, newest if domain else schemas.DEFAULT_OPSET
        )
        schema = schemas.schema(domain, op, version)
        if schema or not standard or (domain, op, node.overload) in self.model.functions:
            return schema
        if op in self.early:
            return defs.get_schema(op)
        if op in standard:
            first = next(v for v in range(version, newest + 1) if schemas.schema(domain, op, v))
            raise Unfit(
                f"{op} needs opset {first}, and the model has {version}; pass upgrade=True, "
                "or call Graph.upgrade_opset first",
                needs_opset=0 if domain else first,
            )
        # Runtimes add operators of their own to the default domain.
        is_in_use = any(old.domain == domain for old in self.scope.by_op.get(op, ()))
        if (is_in_use and domain in self.scope.opsets) or (op in schemas.RUNTIME_OPERATORS and not domain):
            return None
        raise Unfit(f"ONNX has no operator {op}; write a custom operator with its domain")

    def add_tensor(self, tensor: TensorProto) -> None:
        self.types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if math.prod(tensor.dims) <= constants.SMALL:
            self.data[tensor.name] = tensor

    def add_node(self, node: NodeProto) -> None:
        """Raises `Unfit` if the node is invalid."""
        inputs = {name: self.type_of(name) for name in node.input if name}
        schema, inferred = self.schema(node), {}
        # Bodies are left to the check of the whole model, and so is what the opset may not know.
        if schema and not any(walk.subgraphs(node)) and node.op_type not in self.early:
            try:
                inferred = self._infer(schema, node, inputs)
            except checks.REFUSALS as error:
                raise Unfit(f"{node.op_type} would be invalid: {_brief(error)}") from error
        for name in filter(None, node.output):
            self.types[name] = new = inferred.get(name)
            if name in self.scope.producers and _differ(self.model.type_of(name, self.scope), new):
                self.retyped = True

    def _infer(
        self, schema: defs.OpSchema, node: NodeProto, inputs: dict[str, TypeProto | None]
    ) -> dict[str, TypeProto]:
        stored = {name: self.data.get(name) or self.model.constant(name, self.scope) for name in inputs}
        data = {n: t for n, t in stored.items() if isinstance(t, TensorProto) and not weights.is_external(t)}
        return checks.infer_node(schema, node, inputs, data, self.change.opsets)


def _brief(error: Exception) -> str:
    """onnx's message without its tag, and without the name of a node that will not exist."""
    return re.sub(r"\[\w+Error\] | in node \w+ \(.*| ==> Context.*", "", " ".join(str(error).split()))


def _differ(old: TypeProto | None, new: TypeProto | None) -> bool:
    if old is None or new is None or old == new:
        return False
    return types.type_name(old) != types.type_name(new) or types.shapes_clash(
        types.shape(old), types.shape(new)
    )
