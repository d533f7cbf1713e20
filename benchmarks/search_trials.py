"""What `bench_search` tries: one-node faults planted in real models, and pairs that are correct."""

import random
import warnings
from pathlib import Path

import harness  # noqa: F401 (it makes `support` importable)
import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper
from support import real_models, real_pairs

from onnxlab import Runtime, examples
from onnxlab.graph import as_model
from onnxlab.graph.storage import weights
from onnxlab.runners.model_runner import optimized

KINDS = ("attribute", "operator", "constant", "operand order")
LOOKALIKES = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Div",
    "Div": "Mul",
    "Sqrt": "Abs",
    "Neg": "Identity",
    "Relu": "LeakyRelu",
    "Erf": "Tanh",
    "Sigmoid": "HardSigmoid",
    "Tanh": "Softsign",
    "Sin": "Cos",
    "Cos": "Sin",
    "Softmax": "LogSoftmax",
    "ReduceMean": "ReduceMax",
    "GlobalAveragePool": "GlobalMaxPool",
    "And": "Or",
    "LessOrEqual": "Less",
    "GreaterOrEqual": "Greater",
    "Less": "LessOrEqual",
    "Greater": "GreaterOrEqual",
    "BiasGelu": "FastGelu",
    "Gelu": "Relu",
    "Ceil": "Floor",
    "Floor": "Ceil",
}
ORDERED = {"Sub", "Div", "Pow", "Where", "Concat", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}


def faulty_models():
    """Each model's path, and real data for it."""
    text = real_pairs.tokens(real_pairs.sentences(16))
    typed = text | {"token_type_ids": np.zeros_like(text["input_ids"])}
    return {
        "MiniLM": (real_models.minilm(), typed),
        "fused MiniLM": (real_pairs.fused_minilm(), typed),
        "DistilBERT": (real_pairs.distilbert("dynamo"), text),
        "ResNet-50": (real_pairs.resnet("export"), real_pairs.images(8)),
        "decoder": (real_pairs.decoder(), real_pairs.prompt()),
    }


def planted(model, seed):
    """A copy with one fault and its description; None if the model has no node for this kind of fault."""
    draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    proto = model.copy_proto()
    change = dict(zip(KINDS, (_attribute, _operator, _constant, _order), strict=True))[kind]
    for node in draw.sample(model.main.nodes, len(model.main.nodes)):
        if node.op != "Constant" and (what := change(model, proto, proto.graph.node[node.index], draw)):
            return model.derive(proto), f"{node.op} {node.id}: {what}"
    return None


def _attribute(model, proto, node, draw):
    usable = [each for each in node.attribute if each.name != "to" and (each.ints or each.type in (1, 2))]
    if not usable:
        return None
    attribute = draw.choice(usable)
    if attribute.type == AttributeProto.FLOAT:
        attribute.f *= 100 if abs(attribute.f) < 1e-3 else 0.5
    elif attribute.type == AttributeProto.INT:
        attribute.i = 1 - attribute.i if attribute.i in (0, 1) else attribute.i - 1
    elif attribute.name == "perm":
        attribute.ints[-2:] = attribute.ints[-2:][::-1]
    elif attribute.name == "pads":  # The size stays, and the image shifts.
        attribute.ints[0], attribute.ints[-2] = attribute.ints[0] + attribute.ints[-2], 0
        if not attribute.ints[0]:
            return None
    else:
        attribute.ints[-1] += 1
    return f"{attribute.name} = {onnx.helper.get_attribute_value(attribute)}"


def _operator(model, proto, node, draw):
    node.op_type = LOOKALIKES.get(before := node.op_type, before)
    return f"now {node.op_type}" if node.op_type != before else None


def _constant(model, proto, node, draw):
    stored = {place: model.constant(name) for place, name in enumerate(node.input) if name}
    small = [place for place, weight in stored.items() if weight and 0 < np.prod(weight.dims) <= 4096]
    if not small:
        return None
    place = draw.choice(small)
    array = weights.to_array(stored[place]).copy()
    if array.dtype.kind not in "fi" or (array.dtype.kind == "i" and np.abs(array).max() > 1 << 30):
        return None
    index = draw.randrange(array.size)
    before = array.flat[index]
    array.flat[index] = before + 1 if array.dtype.kind == "i" else 0.9 * before or 0.1
    node.input[place] = "planted"
    proto.graph.initializer.append(numpy_helper.from_array(array, "planted"))
    return f"element {index} of operand {place}, {before:g} to {array.flat[index]:g}"


def _order(model, proto, node, draw):
    if node.op_type not in ORDERED or len(set(node.input[-2:])) < 2:
        return None
    node.input[-2:] = node.input[-2:][::-1]
    return "the last two operands swapped"


def correct_pairs(folder):
    """Each pair's name, and its two models."""
    import onnxslim

    for name, model, other_export in _small_models(Path(folder)):
        yield f"{name}, onnxslim", model, onnxslim.slim(onnx.ModelProto.FromString(model.SerializeToString()))
        for level in ("basic", "extended", "all"):
            yield f"{name}, level {level}", model, optimized(as_model(model), Runtime(level))
        yield f"{name}, float16", model, _float16(model)
        if other_export:
            yield f"{name}, the other exporter", model, other_export
    for form in ("slim", "optimized", "float16"):
        yield f"MiniLM, {form}", real_models.minilm(), real_models.minilm(form)
    yield "MiniLM, transformer fusions", real_models.minilm(), real_pairs.fused_minilm()
    yield "DistilBERT, the other exporter", real_pairs.distilbert(), real_pairs.distilbert("dynamo")
    yield "ResNet-50, blocked layout", real_pairs.resnet("export"), real_pairs.resnet("blocked")
    yield (
        "decoder, level extended",
        real_pairs.decoder(),
        optimized(as_model(real_pairs.decoder()), Runtime("extended")),
    )


def _float16(model):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    half = OnnxModel(
        convert_float_to_float16(onnx.ModelProto.FromString(model.SerializeToString()), keep_io_types=True)
    )
    half.topological_sort()
    return half.model


def _small_models(folder):
    import torch
    from torch import nn

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.norm = nn.Linear(16, 48), nn.LayerNorm(16)

        def forward(self, x, mask):
            q, k, v = self.qkv(x)[:, None].chunk(3, -1)
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None] > 0)
            return nn.functional.gelu(self.norm(x + mixed[:, 0]))

    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 8))

        def forward(self, x, mask):
            weights = mask[..., None].float()
            mean = (self.layers(x) * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
            return nn.functional.normalize(mean, dim=-1)

    def conv(inputs, outputs, **options):
        return nn.Conv2d(inputs, outputs, 3, padding=1, **options)

    torch.manual_seed(0)
    image, tokens = (
        {"x": torch.randn(2, 3, 32, 32)},
        {"x": torch.randn(2, 6, 16), "mask": torch.ones(2, 6).long()},
    )
    mobile = [conv(3, 8, stride=2), nn.BatchNorm2d(8), nn.ReLU6(), conv(8, 8, groups=8), nn.Hardswish()]
    mobile += [nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5), nn.Softmax(1)]
    styled = [conv(3, 8), nn.InstanceNorm2d(8, affine=True), nn.LeakyReLU(), conv(8, 8, stride=2)]
    styled += [nn.GroupNorm(2, 8), nn.SiLU(), nn.Upsample(scale_factor=2), conv(8, 3), nn.Tanh()]
    modules = {
        "mobile CNN": (nn.Sequential(*mobile), image),
        "style CNN": (nn.Sequential(*styled), image),
        "attention": (Attention(), tokens),
        "pooling": (Pooled(), tokens),
    }
    yield "detector", examples.yolo(), None
    yield "encoder", examples.transformer(), None
    for name, (module, example) in modules.items():
        axes = {
            key: {0: "batch", 2: "h", 3: "w"} if example is image else {0: "batch", 1: "seq"}
            for key in example
        }
        common = {"input_names": list(example), "output_names": ["y"], "verbose": False}
        with warnings.catch_warnings(action="ignore"):
            arguments = module.eval(), tuple(example.values())
            torch.onnx.export(*arguments, folder / "old.onnx", dynamic_axes=axes, dynamo=False, **common)
            program = torch.onnx.export(*arguments, dynamic_shapes=tuple(axes.values()), **common)
        yield name, onnx.load(folder / "old.onnx"), program.model_proto
