"""Rules that you need not write. Each is plain rule text: print it, or change a copy.

They know how PyTorch's two exporters, tf2onnx and paddle2onnx spell each operation, in any opset.

Example:
    >>> from onnxlab import rewrite, rules
    >>> rewrite("model.onnx", rules.gelu, upgrade=True).graph.save("fused.onnx")
"""

from onnxlab.rules.activations import gelu, hard_swish, silu
from onnxlab.rules.layers import fold_batch_norm, gemm
from onnxlab.rules.norms import layer_norm, rms_norm
from onnxlab.rules.redundant import redundant_casts, redundant_transposes

__all__ = [
    "fold_batch_norm",
    "gelu",
    "gemm",
    "hard_swish",
    "layer_norm",
    "redundant_casts",
    "redundant_transposes",
    "rms_norm",
    "silu",
]
