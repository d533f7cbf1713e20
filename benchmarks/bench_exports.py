"""Trace a fault in an export to its submodule, beside torch's own check of an export."""

import os
import random
import warnings

import numpy as np
import onnx_ir
import torch
import torch.onnx.verification
from harness import Row
from support import real_pairs

import onnxlab

TRIALS = int(os.environ.get("ONNXLAB_TRIALS", 8))  # for each model


def run():
    warnings.simplefilter("ignore")
    yield trials("DistilBERT", real_pairs.distilbert_module(), real_pairs.tokens(real_pairs.sentences(2)))
    yield trials("ResNet-50", real_pairs.resnet_module(), {"pixel_values": real_pairs.images(1)})


def trials(work, module, feed):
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
