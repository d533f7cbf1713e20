"""Public models, and the converted forms of them that users make. Tests and benchmarks share these."""

import tempfile
from functools import cache
from pathlib import Path

import onnx

MINILM_FORMS = ("quantized", "float16", "slim", "optimized")
_converted = tempfile.TemporaryDirectory(prefix="onnxlab-models-")


@cache
def download(repository, filename):
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, filename)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, filename))


def piper(voice="ljspeech"):
    """The path of a Piper voice: `ljspeech` or `john`."""
    return download("rhasspy/piper-voices", f"en/en_US/{voice}/medium/en_US-{voice}-medium.onnx")


@cache
def minilm(form="float"):
    """The path of MiniLM: `float`, or one of MINILM_FORMS."""
    if form in ("float", "quantized"):
        name = "model" if form == "float" else "model_quantized"
        return download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
    target = Path(_converted.name, f"minilm_{form}.onnx")
    {"float16": _halve, "slim": _slim, "optimized": _optimize}[form](str(minilm().resolve()), str(target))
    return target


def _halve(source, target):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def _slim(source, target):
    import onnxslim

    onnx.save(onnxslim.slim(onnx.load(source)), target)


def _optimize(source, target):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = target
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
