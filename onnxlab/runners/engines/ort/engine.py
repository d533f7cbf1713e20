"""ONNX Runtime behind the engine protocol."""

import json
import re
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnx import TypeProto, helper

from onnxlab.runners import foreign_types
from onnxlab.runners.engines.engine import Description, Engine, Session
from onnxlab.runners.engines.ort import loading, messages
from onnxlab.runners.engines.standalone import on_onnxruntime
from onnxlab.runners.serializing import SerializedModel
from onnxlab.runners.settings import Runtime

_KERNEL_TIME = "_kernel_time"
# The log shows these rules only as their group, but `disabled_optimizers` also takes each by its own name.
_RULES = """
    CastChainElimination CastElimination ClipQuantRewrite ConvAddFusion ConvBNFusion ConvMulFusion
    DivMulFusion EliminateDropout EliminateIdentity EliminateSlice ExpandElimination FuseReluClip
    GemmSumFusion GemmTransposeFusion LabelEncoderFusion MatMul_BatchNormalization_Fusion NoopElimination
    NotWhereFusion Pad_Fusion PreShapeNodeElimination ReluQuantRewrite UnsqueezeElimination
"""


class OrtSession(Session):
    """One `InferenceSession`, behind an interface that also takes and gives the types that NumPy lacks."""

    def __init__(self, model: bytes, options: Any, runtime: Runtime) -> None:
        self.session = loading.load(model, options, runtime)
        takes = [*self.session.get_inputs(), *self.session.get_overridable_initializers()]
        input_dtypes = [foreign_types.dtype(arg.type) for arg in takes]
        self._dtypes = [foreign_types.dtype(arg.type) for arg in self.session.get_outputs()]
        self._own_names = [arg.name for arg in self.session.get_outputs()]
        if any(map(foreign_types.is_foreign, [*input_dtypes, *self._dtypes])):
            del self.session
            self.session = loading.load(foreign_types.with_casts(model, self._dtypes), options, runtime)
        self._names = [arg.name for arg in self.session.get_outputs()]

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        feed = {name: foreign_types.to_runtime(value) for name, value in feed.items()}
        with messages.translated():
            made = self.session.run(self._names, feed)
        # For an output that is also an input, older runtimes return a view that dangles after the call.
        results = [feed.get(name, result) for name, result in zip(self._names, made, strict=True)]
        return [
            result.astype(dtype) if foreign_types.is_foreign(dtype) else result
            for result, dtype in zip(results, self._dtypes, strict=True)
        ]

    def output_types(self) -> dict[str, TypeProto]:
        return {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), arg.shape)
            for name, dtype, arg in zip(
                self._own_names, self._dtypes, self.session.get_outputs(), strict=True
            )
            if dtype is not None
        }


class OnnxRuntime(Engine):
    def load(self, model: SerializedModel, lean: bool) -> OrtSession:
        options = loading.options(model, self.runtime)
        if lean:
            # It runs once, so memory goes back at once and weights are not copied into a faster form.
            options.enable_cpu_mem_arena = options.enable_mem_pattern = False
            options.add_session_config_entry("session.disable_prepacking", "1")
            # In this order each Shape runs as soon as it can, which frees its input.
            options.execution_order = on_onnxruntime.onnxruntime().ExecutionOrder.PRIORITY_BASED
        return OrtSession(model.model, options, self.runtime)

    def describe(self) -> Description:
        return Description(*on_onnxruntime.describe(self.runtime.settings))

    def active_optimizers(self, model: SerializedModel) -> dict[str, list[str]]:
        """No call lists them, so they are read from the log."""
        log = loading.log_of_loading(model, self.runtime)
        names = re.findall(r"GraphTransformer (\S+) modified: 1", log)
        return {name: _RULES.split() if name.endswith("RuleBasedTransformer") else [] for name in names}

    def write_optimized(self, model: SerializedModel, target: str) -> None:
        loading.load(model.model, loading.options(model, self.runtime, save_to=target), self.runtime)

    def node_seconds(
        self, model: SerializedModel, feed: Mapping[str, Any], runs: int, target: str
    ) -> dict[str, float]:
        options = loading.options(model, self.runtime, save_to=target)
        options.enable_profiling, options.profile_file_prefix = True, f"{target}.profile"
        opened = OrtSession(model.model, options, self.runtime)
        for _ in range(runs + 1):
            opened.run(feed)
        events = json.loads(Path(opened.session.end_profiling()).read_text("utf-8", "replace"), strict=False)
        times: dict[str, list[float]] = {}
        for event in events:
            if event.get("cat") == "Node" and event["name"].endswith(_KERNEL_TIME):
                times.setdefault(event["name"].removesuffix(_KERNEL_TIME), []).append(event["dur"] / 1e6)
        # The first run warms up.
        return {name: statistics.median(each[1:] or each) for name, each in times.items()}
