"""Blame on the pairs that people really have, and on exports against their modules, with seeded faults."""

import os
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import torch
import torch.onnx.verification
from harness import Row
from support import real_pairs
from support.faults import plant
from support.real_models import minilm

import onnxlab
from onnxlab.graph import as_model

TRIALS = int(os.environ.get("ONNXLAB_TRIALS", 8))  # for each pair
PRODUCTS = ("Conv", "MatMul", "Gemm")


def run():
    text = real_pairs.tokens(real_pairs.sentences(2))
    image = {"pixel_values": real_pairs.images(1)}
    typed = text | {"token_type_ids": np.zeros_like(text["input_ids"])}
    distilbert, resnet, decoder = real_pairs.distilbert, real_pairs.resnet, real_pairs.decoder
    yield trials("DistilBERT from both exporters", distilbert(), distilbert("dynamo"), text, is_float=True)
    yield trials("MiniLM, fused", minilm(), real_pairs.fused_minilm(), typed, is_float=True, is_fused=True)
    yield trials("ResNet-50, blocked layout", resnet(), resnet("blocked"), image, is_float=True)
    yield trials("ResNet-50, QOperator", resnet(), resnet("qoperator"), image)
    yield trials("DistilBERT, QDQ", distilbert(), distilbert("qdq"), text)
    yield trials("the decoder, int4", decoder(), decoder("int4"), real_pairs.prompt())
    yield from exports()


def trials(work, path_a, path_b, feed, is_float=False, is_fused=False):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnxlab.examples.scrambled(onnx.load(path_b)), scrambled := Path(folder, "b.onnx"))
        a, b = as_model(path_a), as_model(scrambled)
        sound = onnxlab.compare(a, b, inputs=feed, runtime_b=onnxlab.Runtime())
        alone, products = sound.layers.op.isin(PRODUCTS), sum(node.op in PRODUCTS for node in a.main.nodes)
        own = sound.layers.node_a[alone].nunique()
        first = only = 0
        for seed in range(TRIALS):
            faulty, name = plant(b, seed)
            culprits = onnxlab.compare(a, faulty, inputs=feed, runtime_b=onnxlab.Runtime()).culprits
            first += culprits.node_b.tolist()[:1] == [name]
            only += culprits.node_b.tolist() == [name]
        measured = (
            f"first in {first} of {TRIALS}; {own} of {products} Conv, MatMul and Gemm have their own layer"
        )
        met = first >= 0.95 * TRIALS and (is_fused or own >= 0.95 * products)
        if is_float:
            measured += f"; the only culprit in {only}; {len(sound.culprits)} culprits without a fault"
            met = met and only == first and sound.culprits.empty
    return Row(work, measured, "95%; 95%", met)


def exports():
    warnings.simplefilter("ignore")
    yield export_trials(
        "DistilBERT", real_pairs.distilbert_module(), real_pairs.tokens(real_pairs.sentences(2))
    )
    yield export_trials("ResNet-50", real_pairs.resnet_module(), {"pixel_values": real_pairs.images(1)})


def export_trials(work, module, feed):
    """Each fault scales one weight of the export by 1.1.

    The module is exported once, with its weights' names.
    """
    example = {name: torch.from_numpy(value) for name, value in feed.items()}
    program = torch.onnx.export(
        module, (), kwargs=example, output_names=["logits"], verbose=False, optimize=False
    )
    stored = program.model.graph.initializers
    paths = [
        path for path, each in module.named_modules() if isinstance(each, torch.nn.Linear | torch.nn.Conv2d)
    ]
    ours = noticed = 0
    for path in random.Random(0).sample(paths, TRIALS):
        weight = stored[f"{path}.weight"]
        right = weight.const_value
        weight.const_value = onnx_ir.tensor(right.numpy() * np.float32(1.1), name=right.name)
        culprits = onnxlab.compare(module, program, inputs=feed, runtime_b=onnxlab.Runtime()).culprits
        ours += culprits.name_a.tolist()[:1] == [path]
        program.release()
        reports = torch.onnx.verification.verify_onnx_program(program, kwargs=example)
        noticed += any(report.max_abs_diff > 1e-4 for report in reports)
        weight.const_value = right
    measured = f"traced in {ours} of {TRIALS}; `verify_onnx_program` sees {noticed}, at the output only"
    return Row(f"a wrong weight in the export of {work}", measured, "95%", ours >= 0.95 * TRIALS)
