"""Move a model to a later opset, with onnx's version converter."""

from copy import deepcopy

from onnx import ModelProto, TensorProto, defs, helper, inliner, version_converter

from onnxlab.errors import ModelError, OptionError
from onnxlab.graph import walk
from onnxlab.graph.editing import proto_steps, upgrade_fixes
from onnxlab.graph.model import Model
from onnxlab.graph.ops import checks, schemas
from onnxlab.graph.scope import Scope
from onnxlab.graph.storage import weights

_ASIDE = "onnxlab.aside"  # a domain that the converter leaves alone


def upgrade(model: Model, version: int) -> Model:
    """The model in that opset of the default domain. Raises `ModelError` if it would not compute the same."""
    current, newest = model.opsets.get("", version), defs.onnx_opset_version()
    if not isinstance(version, int) or not current <= version <= newest:
        raise OptionError(
            f"Cannot upgrade from opset {current} to {version!r}. Choose {current} to {newest}."
        )
    proto = model.sorted_proto()
    if any(_affected(scope, version) for scope in model.scopes):
        proto = _convert(model, proto, version)
    for entry in [*proto.opset_import, *(entry for f in proto.functions for entry in f.opset_import)]:
        if not schemas.domain(entry.domain):
            entry.version = version
    proto_steps.import_opsets(proto, {"": version})
    proto_steps.raise_ir_version(proto, helper.find_min_ir_version_for([helper.make_opsetid("", version)]))
    return proto_steps.settle(model, proto, [])


def _affected(scope: Scope, version: int) -> bool:
    """Whether the scope uses an operator that changed on the way to `version`."""
    used = {(node.op, node.version) for node in scope.nodes if not node.domain}
    pairs = ((schemas.schema("", op, current), schemas.schema("", op, version)) for op, current in used)
    return any(old and new and old.since_version != new.since_version for old, new in pairs)


def _convert(model: Model, proto: ModelProto, version: int) -> ModelProto:
    """The converter drops what it does not know, so only its nodes and its new weights are taken."""
    _set_aside(model.derive(proto))
    if message := checks.checker_message(_typed_enough(proto), for_runtime=True):
        raise ModelError(f"Only a valid model can be upgraded: {message}")
    try:
        if any(_affected(scope, version) for scope in model.scopes if scope.top is not model.main):
            proto = inliner.inline_local_functions(proto)  # The converter does not enter functions.
        upgrade_fixes.mark_last_axes(model, model.derive(proto), version)
        before = model.derive(deepcopy(proto))
        upgrade_fixes.refuse_unsound(before, version)
        converted = version_converter.convert_version(_dense(proto), version)
    except (RuntimeError, ValueError, IndexError, version_converter.ConvertError) as error:
        detail = str(error).rpartition("failed: ")[2].strip()
        raise ModelError(f"onnx cannot convert this model to opset {version}: {detail}") from error
    known = {tensor.name for tensor in proto.graph.initializer}
    proto.graph.initializer.extend(t for t in converted.graph.initializer if t.name not in known)
    proto_steps.assign(proto.graph.node, converted.graph.node)
    proto_steps.assign(proto.opset_import, (entry for entry in proto.opset_import if entry.domain != _ASIDE))
    for node in (node for body in walk.bodies(proto) for node in body.node if node.domain == _ASIDE):
        node.ClearField("domain")
    for tensor, _ in walk.tensors(proto):
        if weights.is_external(tensor):
            tensor.ClearField("raw_data")
    upgrade_fixes.mend(before, model.derive(proto), version)
    return proto


def _set_aside(draft: Model) -> None:
    """Hide the operators that a runtime added to the default domain, such as an early LayerNormalization."""
    for node in (node for scope in draft.scopes if scope.top is draft.main for node in scope.nodes):
        if not node.domain and not schemas.schema("", node.op, node.version):
            node.proto.domain = _ASIDE
            proto_steps.import_opsets(draft.proto, {_ASIDE: 1})


def _typed_enough(proto: ModelProto) -> ModelProto:
    """The model without its outputs, whose missing types the checker minds and the converter does not."""
    proto = deepcopy(proto)
    del proto.graph.output[:]
    for info in proto.graph.input:
        info.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    return proto


def _dense(proto: ModelProto) -> ModelProto:
    """A copy with inputs in place of the sparse initializers, which the converter cannot see."""
    copy = deepcopy(proto)
    listed = {info.name for info in proto.graph.input}
    for tensor in proto.graph.sparse_initializer:
        if (name := tensor.values.name) not in listed:
            copy.graph.input.append(helper.make_tensor_value_info(name, tensor.values.data_type, tensor.dims))
    del copy.graph.sparse_initializer[:]
    return copy
