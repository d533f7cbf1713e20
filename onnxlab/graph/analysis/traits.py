"""What each operator does with the values of its operands. Whatever treats operators alike asks here."""

from enum import Flag, auto

from onnxlab.graph.ops import types
from onnxlab.graph.ops.operators import family
from onnxlab.graph.scope import Node


class Trait(Flag):
    """An operator that is not in the table has none, and so counts as computing something unknown."""

    MOVES = auto()  # its result holds elements of its operands, rearranged or picked
    MEASURES = auto()  # its result depends on its operand's shape only
    EXACT = auto()  # it never rounds: it moves, compares or limits values, or changes their sign
    DECIDES = auto()  # its result jumps, so it needs a rule for a tie: an order, a class, a threshold, a step
    WEIGHTED = auto()  # it is the kind that holds learnt weights, and mixes many elements into each result
    ADDS_ONE = (
        auto()
    )  # kernels compute it by way of a number near 1, so even a tiny result is off by an ulp of 1


_TABLE = {
    Trait.MOVES | Trait.EXACT: """
        Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split Concat Pad Compress Where
        Gather GatherElements GatherND ArrayFeatureExtractor DepthToSpace SpaceToDepth ReverseSequence Trilu
        Dropout OptionalGetElement Imputer ZipMap ReorderInput ReorderOutput CenterCropPad
        SequenceAt SequenceConstruct SequenceInsert SequenceErase ConcatFromSequence SplitToSequence
    """,
    Trait.MEASURES | Trait.EXACT: "Shape Size",
    Trait.EXACT: """
        Constant ConstantOfShape EyeLike OneHot Range Cast CastLike DequantizeLinear If Loop Scan
        Abs Neg Relu Clip Min Max ReduceMax ReduceMin MaxPool GlobalMaxPool IsNaN IsInf Not And Or Xor
    """,
    Trait.DECIDES | Trait.EXACT: """
        Less LessOrEqual Greater GreaterOrEqual Equal Sign Round Floor Ceil Mod Binarizer ThresholdedRelu
        ArgMax ArgMin Hardmax TopK Unique NonZero
    """,
    Trait.DECIDES: """
        NonMaxSuppression QuantizeLinear DynamicQuantizeLinear Shrink GridSample
        TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor LinearClassifier SVMClassifier
    """,
    Trait.WEIGHTED: "MatMul Einsum Conv ConvTranspose LSTM GRU RNN Attention QAttention",
    Trait.ADDS_ONE: """
        Sigmoid HardSigmoid HardSwish Swish Softplus Mish Elu Celu Selu LogSoftmax
        Gelu FastGelu BiasGelu QuickGelu
    """,
}
_TRAITS = {op: traits for traits, ops in _TABLE.items() for op in ops.split()}
_NONE = Trait(0)
COMPARISONS = frozenset({"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"})


def has(op: str, trait: Trait) -> bool:
    """A fused or quantized variant that is not listed itself has the traits of its plain operator."""
    return bool(trait & (_TRAITS.get(op) or _TRAITS.get(family(op), _NONE)))


def decides(node: Node) -> bool:
    """A Cast to a type without fractions does too."""
    if node.op == "Cast":
        return "float" not in types.dtype_name(node.attributes.get("to", 0))
    return has(node.op, Trait.DECIDES)


def rounds(node: Node) -> bool:
    """Whether two correct runtimes, or two spellings of it, may differ in the last bits of its result."""
    if node.op == "Cast":
        return types.dtype_name(node.attributes.get("to", 0)) not in ("float32", "float64") and not decides(
            node
        )
    return not has(node.op, Trait.EXACT)
