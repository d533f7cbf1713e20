"""A model under construction, which remembers the line of the test that added each part."""

import re
import traceback
from collections import Counter
from pathlib import Path

from onnx import GraphProto, ModelProto, checker, helper, shape_inference

from onnxlab.errors import ModelError, RunError
from onnxlab.graph import Model, as_model
from onnxlab.graph.ops import checks, schemas, types
from onnxlab.runners import ModelRunner, Runtime
from onnxlab.runners.pool import borrow

_OTHER_OPSETS = {"ai.onnx.ml": 3}
MICROSOFT = "com.microsoft"


class Draft:
    """The graph that a `ModelBuilder` fills, and the checks that make a model of it."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.graph = GraphProto(name="test")
        self._counts: Counter[str] = Counter()
        self._lines: dict[str, traceback.FrameSummary] = {}

    def name(self, stem: str, wanted: str | None = None) -> str:
        """A new name for a tensor or node, noted against the caller's line."""
        if wanted in self._lines:
            raise ModelError(f"The name {wanted!r} is taken, at {self._place(wanted or '')}. Choose another.")
        while wanted is None or wanted in self._lines:
            wanted = f"{stem}_{self._counts[stem]}"
            self._counts[stem] += 1
        outside = (frame for frame in reversed(traceback.extract_stack()) if not _is_ours(frame.filename))
        self._lines[wanted] = next(outside)
        return wanted

    def model(self) -> Model:
        """The model so far, unchecked."""
        domains = {schemas.domain(node.domain) for node in self.graph.node} - {""}
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(domain, _OTHER_OPSETS.get(domain, 1)) for domain in sorted(domains)]
        needed = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
        ir_version = max(needed, schemas.DEFAULT_IR_VERSION)
        return as_model(ModelProto(ir_version=ir_version, opset_import=opsets, graph=self.graph))

    def finish(self) -> ModelProto:
        """The checked model, with its outputs' types filled in."""
        if not self.graph.output:
            raise ModelError("The model has no output. Mark one with output(...).")
        draft = self.model()
        self._check_wiring(draft)
        model = draft.derive(draft.sorted_proto())
        proto = model.to_proto()
        try:
            checker.check_model(_with_stand_in_types(proto))
            shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
        except (checker.ValidationError, shape_inference.InferenceError) as error:
            raise self._error(str(error)) from None
        for value in proto.graph.output:
            if found := model.type_of(value.name):
                value.type.CopyFrom(found)
        if any(node.domain == MICROSOFT for node in proto.graph.node):
            self._ask_the_runtime(proto)
        for value in proto.graph.output:
            if not value.type.WhichOneof("value"):
                raise self._error(f"The type of '{value.name}' cannot be inferred; give output(...) a dtype")
        return proto

    def _check_wiring(self, model: Model) -> None:
        for fault, names in checks.wiring_faults(model.main).items():
            consumers = model.main.consumers.get(names[0], [])
            node = model.main.producers.get(names[0]) or next(iter(consumers), None)
            raise self._error(f"{fault}: '{names[0]}'", node.name if node else None)

    def _ask_the_runtime(self, proto: ModelProto) -> None:
        """onnx knows nothing of ONNX Runtime's own operators, so the runtime checks them and types them."""
        try:
            with borrow(None) as worker, ModelRunner(worker, proto, Runtime()) as runner:
                found = runner.output_types()
        except RunError as error:
            raise self._error(str(error)) from None
        for value in proto.graph.output:
            if value.name in found and types.shape(value.type) is None:
                value.type.CopyFrom(found[value.name])

    def _error(self, message: str, culprit: str | None = None) -> ModelError:
        message = " ".join(message.split()).rstrip(".")
        words = re.findall(r"[\w/]+", message)
        nodes = list(self.graph.node)
        # A message names the node, or else one of its tensors, or at least its operator.
        suspects = [word for word in words if any(word == node.name for node in nodes)]
        suspects += [word for word in words if word in self._lines]
        suspects += [node.name for node in nodes if node.op_type in words]
        culprit = culprit or next(iter(suspects), None)
        return ModelError(f"{message}." + (f"\nIt was added at {self._place(culprit)}" if culprit else ""))

    def _place(self, name: str) -> str:
        frame = self._lines[name]
        return f"{frame.filename}:{frame.lineno}: {frame.line}"


def _is_ours(filename: str) -> bool:
    return Path(filename).parent == Path(__file__).parent


def _with_stand_in_types(proto: ModelProto) -> ModelProto:
    """A copy for the checker, which insists on a type and rank for every input and output."""
    copy = ModelProto.FromString(proto.SerializeToString())
    for value in (*copy.graph.input, *copy.graph.output):
        value.type.CopyFrom(helper.make_tensor_type_proto(1, []))
    return copy
