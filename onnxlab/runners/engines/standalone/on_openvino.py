"""Run a model on OpenVINO."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import numpy as np

PRECISION = "INFERENCE_PRECISION_HINT"


@cache
def openvino() -> Any:
    # Importing OpenVINO sends a usage event, unless this package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


@cache
def core() -> Any:
    return openvino().Core()


def device_and_properties(settings: dict[str, Any]) -> tuple[str, dict[str, str]]:
    """Many devices lower the precision by default, which would fail every float32 tolerance."""
    properties = dict(settings["config"])
    device = properties.pop("device", "CPU")
    if PRECISION in core().get_property(device, "SUPPORTED_PROPERTIES") and not device.startswith("NPU"):
        properties.setdefault(PRECISION, "f32")
    if settings["threads"]:
        properties["INFERENCE_NUM_THREADS"] = str(settings["threads"])
    return device, properties


def describe(settings: dict[str, Any]) -> tuple[str, str]:
    device, properties = device_and_properties(settings)
    usual, used = precision(device), precision(device, **properties)
    aside = f", where its default is {usual}" if used != usual else ""
    return f"OpenVINO {openvino().__version__.partition('-')[0]}", f"{device}, {used}{aside}"


@cache
def precision(device: str, **properties: str) -> str:
    """A device ignores a precision that it lacks, so a compiled model is asked."""
    ops = openvino().opset13
    x = ops.parameter([1], np.float32)
    compiled = core().compile_model(openvino().Model([ops.relu(x)], [x]), device, properties)
    if PRECISION not in compiled.get_property("SUPPORTED_PROPERTIES"):
        return "its default precision"
    return compiled.get_property(PRECISION).get_type_name()


def load(path: str, settings: dict[str, Any]) -> Any:
    compiled = core().compile_model(core().read_model(path), *device_and_properties(settings))
    request = compiled.create_infer_request()

    def run(feed: dict[str, Any]) -> list[Any]:
        # It drops an input that nothing reads, and renames one that a needless node reads.
        names = list(feed)
        if len(names) != len(compiled.inputs):
            names = [next(name for name in feed if name in port.get_names()) for port in compiled.inputs]
        values = [
            np.array(feed[name], str if feed[name].dtype == object else None, order="C") for name in names
        ]
        request.infer(dict(enumerate(values)), share_outputs=True)
        tensors = request.output_tensors
        return [
            each.str_data.astype(object) if each.data.dtype.kind == "S" else each.data.copy()
            for each in tensors
        ]

    return run
