"""The pairs that people really have: other exporters, static quantization, fusions and a decoder.

Each model takes from seconds to a minute to make, so it is kept in the user's cache folder.
"""

import functools
import os
import random
import re
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

from support.real_models import download, minilm

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "microsoft/resnet-50"
DETR = "facebook/detr-resnet-50"
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODER_LAYERS = 3
DYNAMIC_FORMS = ("int8", "uint8", "per_channel", "reduced_range")

_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "onnxlab-test-models")


def _kept(make):
    """Turn `make(form, target)` into a function from the form to the path of the finished model."""

    @functools.wraps(make)
    def path(form="float"):
        folder = _CACHE / f"onnxruntime-{version('onnxruntime')}"
        target = folder / f"{make.__name__}_{form}.onnx"
        if not target.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                make(form, draft := str(Path(scratch, target.name)))
                os.replace(draft, target)
        return target

    return path


@_kept
def distilbert(form, target):
    """A sentiment classifier: `float` (the TorchScript exporter), `dynamo`, `qdq`, `qoperator` or one of
    DYNAMIC_FORMS."""
    if form in DYNAMIC_FORMS:
        quantize_dynamically(distilbert(), target, form)
        return
    if form in ("qdq", "qoperator"):
        data = tokens(sentences(32, seed=100))
        quantize(distilbert(), target, batches(data, 1), form)
        return
    import torch

    example = {name: torch.from_numpy(value) for name, value in tokens(sentences(2)).items()}
    axes = {name: {0: "batch", 1: "sequence"} for name in example}
    _export(distilbert_module(), example, axes, ["logits"], target, dynamo=form == "dynamo")


@_kept
def resnet(form, target):
    """ResNet-50: `export`, `float` (prepared for quantization), `qdq`, `qoperator` or `blocked`."""
    if form == "export":
        import torch

        example = {"pixel_values": torch.from_numpy(images(2))}
        _export(resnet_module(), example, {"pixel_values": {0: "batch"}}, ["logits"], target)
    elif form == "float":
        from onnxruntime.quantization import quant_pre_process

        quant_pre_process(str(resnet("export")), target)
    elif form == "blocked":
        blocked(resnet(), target)
    else:
        quantize(resnet(), target, batches({"pixel_values": images(16, seed=100)}, 1), form)


@_kept
def detr(form, target):
    """A detector with `logits` and `pred_boxes`: `float`, or one of DYNAMIC_FORMS."""
    if form in DYNAMIC_FORMS:
        quantize_dynamically(detr(), target, form, op_types_to_quantize=["MatMul"])
        return
    import torch

    class Heads(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.detr = detr_module()

        def forward(self, pixel_values):
            result = self.detr(pixel_values)
            return result.logits, result.pred_boxes

    example = {"pixel_values": torch.from_numpy(images(1))}
    _export(Heads().eval(), example, {}, ["logits", "pred_boxes"], target)


@_kept
def fused_minilm(form, target):
    """MiniLM after ONNX Runtime's transformer fusions."""
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(
        onnx.load(minilm().resolve()), model_type="bert", num_heads=12, hidden_size=384, opt_level=0
    )
    fused.save_model_to_file(target)


@_kept
def decoder(form, target):
    """Three layers of a language model with a key and value cache: `float`, `float16` or `int4`."""
    if form == "float16":
        from onnxruntime.transformers.float16 import convert_float_to_float16
        from onnxruntime.transformers.onnx_model import OnnxModel

        half = OnnxModel(convert_float_to_float16(onnx.load(decoder()), keep_io_types=True))
        half.topological_sort()
        onnx.save(half.model, target)
    elif form == "int4":
        _to_int4(decoder(), target)
    else:
        _export_decoder(target, DECODER_LAYERS)


@_kept
def smollm2(form, target):
    """All thirty layers of that model: `float`, `int8` or `int4`."""
    if form == "int8":
        from onnxruntime.quantization import QuantType, quantize_dynamic

        quantize_dynamic(smollm2(), target, ["MatMul"], weight_type=QuantType.QUInt8)
    elif form == "int4":
        _to_int4(smollm2(), target)
    else:
        _export_decoder(target, 30)


def _to_int4(source, target):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(target)


def distilbert_module():
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval()


def resnet_module():
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained(RESNET).eval()


def detr_module():
    """Its backbone is published for timm, which needs torchvision, so it goes into transformers' ResNet."""
    from safetensors.torch import load_file
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    renames = {
        r"conv_encoder.model.conv1": "model.embedder.embedder.convolution",
        r"conv_encoder.model.bn1": "model.embedder.embedder.normalization",
        r"conv_encoder.model.layer(\d)": lambda found: f"model.encoder.stages.{int(found[1]) - 1}.layers",
        r"\.conv(\d)": lambda found: f".layer.{int(found[1]) - 1}.convolution",
        r"\.bn(\d)": lambda found: f".layer.{int(found[1]) - 1}.normalization",
        r"downsample.0": "shortcut.convolution",
        r"downsample.1": "shortcut.normalization",
        r"out_proj": "o_proj",
        r"\.fc(\d)": r".mlp.fc\1",
    }
    weights = load_file(download(DETR, "model.safetensors"))
    for old, new in renames.items():
        weights = {re.sub(old, new, name): value for name, value in weights.items()}
    backbone = ResNetConfig(out_features=["stage4"])
    module = DetrForObjectDetection(DetrConfig(backbone_config=backbone, num_labels=91))
    module.load_state_dict({name: weights[name] for name in module.state_dict()})
    return module.eval()


def blocked(source, target):
    """Save a CNN as ONNX Runtime runs it, with its channels in blocks that suit this processor."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(str(source), options, providers=["CPUExecutionProvider"])


def optimized(source, level, folder):
    """The path of a model after ONNX Runtime's `basic` or `extended` optimizations."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = getattr(levels, f"ORT_ENABLE_{level.upper()}")
    options.optimized_model_filepath = str(target := folder / f"{Path(source).stem}_{level}.onnx")
    onnxruntime.InferenceSession(str(source), options, providers=["CPUExecutionProvider"])
    return target


def sentences(count, seed=0):
    """Film reviews of mixed feeling, put together from model-written parts."""
    subjects = "The film|This sequel|Her debut|The script|The acting|The ending|Its score|The whole story"
    verdicts = (
        "is a delight|drags on for ever|is clever and warm|never comes to life|has its moments|is a mess"
        "|surprised me|feels oddly familiar|is hard to forget|tries very hard|is fine|left me cold"
    )
    tails = (
        "| from start to finish|, though the cast is charming|, and I checked my watch twice"
        "|, but it is far too long|, which is more than I expected| despite a slow first hour"
        "|, if you like that sort of thing|, yet the children loved it| and nobody seems to mind"
    )
    draw = random.Random(seed)
    return [
        "{} {}{}.".format(*(draw.choice(part.split("|")) for part in (subjects, verdicts, tails)))
        for _ in range(count)
    ]


def tokens(texts, repository=DISTILBERT):
    """`input_ids` and `attention_mask`, padded to the longest text."""
    from transformers import AutoTokenizer

    encoded = AutoTokenizer.from_pretrained(repository)(texts, padding=True, return_tensors="np")
    return {name: encoded[name].astype(np.int64) for name in ("input_ids", "attention_mask")}


def images(count, seed=0):
    """Normalised 224×224 crops of the photographs that come with scikit-image."""
    from skimage import data

    photos = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    draw, crops = np.random.default_rng(seed), []
    for index in range(count):
        photo = photos[index % len(photos)]
        top, left = (draw.integers(size - 224) for size in photo.shape[:2])
        crops.append(photo[top : top + 224, left : left + 224] / 255)
    normalised = (np.array(crops) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), np.float32)


def prompt(text="The quick brown fox jumps over the lazy dog, and then"):
    """The decoder's inputs for the first step, when its cache is empty."""
    from transformers import AutoTokenizer

    ids = np.array([AutoTokenizer.from_pretrained(DECODER).encode(text)], np.int64)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    feed["position_ids"] = np.arange(ids.size, dtype=np.int64)[None]
    return feed | {name: np.zeros((1, 3, 0, 64), np.float32) for name in _cache_names("past_key_values")}


def batches(arrays, size):
    rows = len(next(iter(arrays.values())))
    return [{name: value[at : at + size] for name, value in arrays.items()} for at in range(0, rows, size)]


def quantize(source, target, feeds, form="qdq", **options):
    """Static quantization with uint8 activations and int8 weights, one scale for each tensor."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self):
            return next(self.remaining, None)

    quantization.quantize_static(
        str(source),
        str(target),
        Reader(),
        quant_format=quantization.QuantFormat.QDQ if form == "qdq" else quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        **options,
    )


def quantize_dynamically(source, target, form, **options):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(
        str(source),
        str(target),
        weight_type=QuantType.QUInt8 if form == "uint8" else QuantType.QInt8,
        per_channel=form in ("per_channel", "reduced_range"),
        reduce_range=form == "reduced_range",
        **options,
    )


def _export(module, example, axes, outputs, target, dynamo=False):
    import torch

    if dynamo:
        torch.onnx.export(
            module, (), target, kwargs=example, output_names=outputs, dynamic_shapes=axes, external_data=False
        )
    else:
        options = {"input_names": list(example), "output_names": outputs, "dynamic_axes": axes}
        torch.onnx.export(module, tuple(example.values()), target, **options, opset_version=17, dynamo=False)


def _cache_names(stem, layers=DECODER_LAYERS):
    return [f"{stem}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def _export_decoder(target, layers):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lm = AutoModelForCausalLM.from_pretrained(
                DECODER, num_hidden_layers=layers, dtype=torch.float32, attn_implementation="eager"
            )

        def forward(self, input_ids, attention_mask, position_ids, *past):
            cache = DynamicCache()
            for layer in range(layers):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            result = self.lm(input_ids, attention_mask, position_ids, past_key_values=cache)
            return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    example = {
        "input_ids": torch.tensor([[5, 6, 7]] * 2),
        "attention_mask": torch.ones(2, 7, dtype=torch.int64),
        "position_ids": torch.tensor([[4, 5, 6]] * 2),
    }
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in example}
    axes["attention_mask"] = {0: "batch_size", 1: "total_sequence_length"}
    for name in _cache_names("past_key_values", layers):
        example[name], axes[name] = torch.zeros(2, 3, 4, 64), {0: "batch_size", 2: "past_sequence_length"}
    _export(Step().eval(), example, axes, ["logits", *_cache_names("present", layers)], target)
