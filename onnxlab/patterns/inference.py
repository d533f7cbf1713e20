"""Check a replacement's nodes one by one, and follow their types."""

import math
import re

from onnx import NodeProto, TensorProto, TypeProto, checker, defs, helper, shape_inference

from onnxlab.graph import Model, walk
from onnxlab.graph.editing.splice import Splice
from onnxlab.graph.ops import constants, schemas, types
from onnxlab.graph.storage import weights


class Unfit(Exception):
    """Why one match cannot be replaced."""


class Inference:
    def __init__(self, model: Model, change: Splice) -> None:
        self.model, self.change, self.scope = model, change, change.scope
        self.types: dict[str, TypeProto | None] = {}
        self.data: dict[str, TensorProto] = {}
        self.retyped = False  # whether a redefined tensor is known to get another type or shape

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
        if op in standard:
            first = next(v for v in range(version, newest + 1) if schemas.schema(domain, op, v))
            raise Unfit(
                f"{op} needs opset {first}, and the model has {version}; call Graph.upgrade_opset first"
            )
        if domain in self.scope.opsets and any(old.domain == domain for old in self.scope.by_op.get(op, ())):
            return None  # runtimes add operators of their own to the default domain
        raise Unfit(f"ONNX has no operator {op}; write a custom operator with its domain")

    def add_tensor(self, tensor: TensorProto) -> None:
        self.types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if math.prod(tensor.dims) <= constants.SMALL:
            self.data[tensor.name] = tensor

    def add_node(self, node: NodeProto) -> None:
        inputs = {name: self.type_of(name) for name in node.input if name}
        schema, inferred = self.schema(node), {}
        if schema and not any(walk.subgraphs(node)):  # bodies are left to the check of the whole model
            try:
                inferred = self._infer(schema, node, inputs)
            except (
                checker.ValidationError,
                shape_inference.InferenceError,
                ValueError,
                RuntimeError,
            ) as error:
                raise Unfit(f"{node.op_type} would be invalid: {_brief(error)}") from error
        for name in filter(None, node.output):
            self.types[name] = new = inferred.get(name)
            if name in self.scope.producers and _differ(self.model.type_of(name, self.scope), new):
                self.retyped = True

    def _infer(
        self, schema: defs.OpSchema, node: NodeProto, inputs: dict[str, TypeProto | None]
    ) -> dict[str, TypeProto]:
        known = {name: type_ for name, type_ in inputs.items() if type_ is not None}
        if len(known) < len(inputs) or any(attribute.ref_attr_name for attribute in node.attribute):
            context = checker.C.CheckerContext()
            context.ir_version, context.opset_imports = schemas.DEFAULT_IR_VERSION, self.change.opsets
            checker.check_node(node, context)
            return {}
        stored = {name: self.data.get(name) or self.model.constant(name, self.scope) for name in inputs}
        data = {n: t for n, t in stored.items() if isinstance(t, TensorProto) and not weights.is_external(t)}
        opsets = [helper.make_opsetid(*entry) for entry in self.change.opsets.items()]
        return shape_inference.infer_node_outputs(schema, node, known, data, opset_imports=opsets)


def _brief(error: Exception) -> str:
    """onnx's message without its tag, and without the name of a node that will not exist."""
    return re.sub(r"\[\w+Error\] | in node \w+ \(.*| ==> Context.*", "", " ".join(str(error).split()))


def _differ(old: TypeProto | None, new: TypeProto | None) -> bool:
    if old is None or new is None or old == new:
        return False
    before, after = types.shape(old), types.shape(new)
    if types.type_name(old) != types.type_name(new) or before is None or after is None:
        return types.type_name(old) != types.type_name(new)
    sizes = zip(before, after, strict=False)
    return len(before) != len(after) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes
    )
