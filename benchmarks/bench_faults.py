"""Blame on the pairs that people really have, each with seeded faults in a scrambled B."""

import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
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
