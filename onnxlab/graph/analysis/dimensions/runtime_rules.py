"""The first output of ONNX Runtime's fused and quantized operators, which onnx cannot infer."""

from collections.abc import Sequence

from onnxlab.graph.analysis.dimensions import rules, sizes
from onnxlab.graph.analysis.dimensions.rules import Known
from onnxlab.graph.scope import Node

_LIKE_THEIR_INPUT = frozenset(
    {"Gelu", "FastGelu", "BiasGelu", "QuickGelu", "RotaryEmbedding"}
    | {"LayerNormalization", "SimplifiedLayerNormalization"}
    | {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}
    | {"QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"}
)


def first_output(node: Node, inputs: Sequence[Known]) -> Known:
    """On a malformed node it may raise one of `rules.FAILURES`."""
    if node.domain not in ("", "com.microsoft") or not inputs or (first := inputs[0].dims) is None:
        return Known()
    kept, given = inputs[0].element_type, node.attributes
    match node.op, [known.dims for known in inputs]:
        case op, _ if op in _LIKE_THEIR_INPUT:
            return Known(kept, first)
        case "QLinearAdd" | "QLinearMul", [_, _, _, tuple(second), *_]:
            return Known(kept, rules.broadcast([first, second]))
        case "MatMulNBits", _:
            return Known(kept, (*first[:-1], int(given["N"])))
        case "DynamicQuantizeMatMul" | "MatMulIntegerToFloat", [_, (_, columns), _, *_]:
            return Known(inputs[2].element_type, (*first[:-1], columns))
        case "EmbedLayerNormalization", [_, _, (_, width), *_]:
            return Known(inputs[2].element_type, (*first, width))
        case "Attention", [(batch, length, _), (_, columns), *_] if node.domain:
            widths = given.get("qkv_hidden_sizes")
            return Known(kept, (batch, length, int(widths[2]) if widths else sizes.divide(columns, 3)))
        case "FusedMatMul", [[*left, _, _], [*right, _, _], *_] if not (
            given.get("transBatchA") or given.get("transBatchB")
        ):
            rows = first[-1 if given.get("transA") else -2]
            columns = (inputs[1].dims or ())[-2 if given.get("transB") else -1]
            return Known(kept, (*rules.broadcast([tuple(left), tuple(right)]), rows, columns))
    return Known()
