"""What each operator does with the values of its operands. Whatever treats operators alike asks here.

A new operator goes into the row of `_TABLE` that describes it. If only some of its operands play a part, it
also gets an entry in one of the tables of operands below that.
"""

from enum import Flag, auto
from functools import cache

from onnxlab.graph.ops import types
from onnxlab.graph.ops.operators import family
from onnxlab.graph.scope import Node


class Trait(Flag):
    """An operator that is not in the table has none, and so counts as computing something unknown."""

    MOVES = auto()  # its result holds elements of its operands, rearranged or picked
    REARRANGES = auto()  # it keeps all of them, each once
    CONVERTS = auto()  # it hands on its first operand in another number format
    MEASURES = auto()  # its result is its operand's shape or size
    IGNORES_VALUES = auto()  # its result depends on its operand's shape only
    EXACT = auto()  # it never rounds: it moves, compares or limits values, or changes their sign
    DECIDES = auto()  # its result jumps, so it needs a rule for a tie: an order, a class, a threshold, a step
    COMPARES = auto()
    ELEMENTWISE = auto()
    BROADCASTS = auto()  # it is elementwise in several operands, whose shapes it broadcasts as NumPy does
    SCALES = auto()  # it multiplies or divides
    ACTIVATES = auto()  # it is the nonlinearity that follows a layer
    CLAMPS = auto()  # a quantizer drops it, because quantizing clamps as well
    ADDS_ONE = auto()  # kernels go by way of a number near 1, so even a tiny result is off by an ulp of 1
    WEIGHTED = auto()  # it is the kind that holds learnt weights, and mixes many elements into each result
    FOLDS = auto()  # with constant operands it is affine, so that it can be folded into weights
    LINEAR = auto()  # a positive factor passes through it
    KEEPS_SCALE = auto()  # it only selects among values, so a quantized tensor keeps its scale
    QUANTIZES = auto()  # it makes or reads integers that stand for real numbers, and is no QLinear variant
    ACCUMULATES = auto()  # its integer result means nothing until it is rescaled
    POOLS = auto()  # each result lies between the least and the greatest of several elements
    SUMS = auto()  # each result grows with the number of elements


_MOVING = Trait.MOVES | Trait.EXACT
_SELECTING = Trait.KEEPS_SCALE | Trait.LINEAR
_CONVERTING = Trait.CONVERTS | Trait.ELEMENTWISE | Trait.LINEAR
_ACTIVATING = Trait.ACTIVATES | Trait.ELEMENTWISE
_BROADCASTING = Trait.BROADCASTS | Trait.ELEMENTWISE
_DECIDING = Trait.DECIDES | Trait.EXACT

_TABLE = {
    # Moving values
    _MOVING | _SELECTING | _CONVERTING: "Identity",
    _MOVING | _SELECTING | Trait.REARRANGES: """
        Reshape Flatten Squeeze Unsqueeze Transpose ReorderInput ReorderOutput
    """,
    _MOVING | _SELECTING: "Expand Tile Slice Split Concat Pad Gather DepthToSpace SpaceToDepth",
    _MOVING | _BROADCASTING: "Where",
    _MOVING: """
        Compress GatherElements GatherND ArrayFeatureExtractor ReverseSequence Trilu CenterCropPad Dropout
        OptionalGetElement Imputer ZipMap
        SequenceAt SequenceConstruct SequenceInsert SequenceErase ConcatFromSequence SplitToSequence
    """,
    _SELECTING: "Resize",
    # Shapes, constants and control flow
    Trait.IGNORES_VALUES | Trait.MEASURES | Trait.EXACT: "Shape Size",
    Trait.IGNORES_VALUES | Trait.EXACT: "EyeLike",
    Trait.IGNORES_VALUES: "RandomNormalLike RandomUniformLike",
    Trait.EXACT: "Constant ConstantOfShape OneHot Range CastLike If Loop Scan IsNaN IsInf",
    # Number formats
    _CONVERTING | Trait.EXACT: "Cast",
    _CONVERTING | Trait.QUANTIZES | Trait.EXACT: "DequantizeLinear",
    _CONVERTING | Trait.QUANTIZES | Trait.DECIDES: "QuantizeLinear DynamicQuantizeLinear",
    # Arithmetic and logic
    _BROADCASTING | Trait.FOLDS | Trait.SCALES | Trait.LINEAR: "Mul",
    _BROADCASTING | Trait.FOLDS | Trait.SCALES: "Div",
    _BROADCASTING | Trait.FOLDS: "Add Sub",
    _BROADCASTING | Trait.EXACT: "Min Max And Or Xor BitwiseAnd BitwiseOr BitwiseXor BitShift StringConcat",
    _BROADCASTING: "Sum Mean Pow PRelu",
    Trait.ELEMENTWISE | Trait.EXACT | Trait.LINEAR: "Neg",
    Trait.ELEMENTWISE | Trait.EXACT: "Abs Not",
    Trait.ELEMENTWISE: "Exp Log Sqrt Erf Reciprocal Sin Cos",
    # Activations
    _ACTIVATING | _SELECTING | Trait.CLAMPS | Trait.EXACT: "Relu Clip",
    _ACTIVATING | Trait.LINEAR: "LeakyRelu",
    _ACTIVATING | Trait.ADDS_ONE: "Sigmoid HardSigmoid HardSwish Softplus Mish Elu Selu Gelu QuickGelu",
    _ACTIVATING: "Tanh",
    Trait.ADDS_ONE: "Swish Celu LogSoftmax FastGelu BiasGelu",
    # Decisions
    _DECIDING | _BROADCASTING | Trait.COMPARES: "Equal Less LessOrEqual Greater GreaterOrEqual",
    _DECIDING | _BROADCASTING: "Mod",
    _DECIDING | Trait.ELEMENTWISE: "Round Floor Ceil",
    _DECIDING: "Sign Binarizer ThresholdedRelu ArgMax ArgMin Hardmax TopK Unique NonZero",
    Trait.DECIDES: """
        NonMaxSuppression Shrink GridSample
        TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor LinearClassifier SVMClassifier
    """,
    # Reductions
    Trait.POOLS | Trait.EXACT | _SELECTING: "MaxPool",
    Trait.POOLS | Trait.EXACT: "ReduceMax ReduceMin GlobalMaxPool",
    Trait.POOLS | Trait.LINEAR: "ReduceMean AveragePool GlobalAveragePool",
    Trait.SUMS | Trait.LINEAR: "ReduceSum",
    Trait.SUMS: "ReduceL1 ReduceL2 CumSum",
    # Layers
    Trait.WEIGHTED | Trait.FOLDS | Trait.LINEAR: "MatMul Conv",
    Trait.WEIGHTED | Trait.FOLDS: "Gemm",
    Trait.WEIGHTED: "Einsum ConvTranspose LSTM GRU RNN Attention",
    Trait.WEIGHTED | Trait.QUANTIZES: "QAttention MatMulNBits",
    Trait.QUANTIZES: "MatMulBnb4 GatherBlockQuantized DynamicQuantizeLSTM QEmbedLayerNormalization",
    Trait.WEIGHTED | Trait.ACCUMULATES: "MatMulInteger ConvInteger",
    Trait.FOLDS: "BatchNormalization",
}
_TRAITS = {op: traits for traits, ops in _TABLE.items() for op in ops.split()}
_NONE = Trait(0)

# The operands whose values decide the size of a result, or how long a loop runs.
SIZE_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Expand", "Tile", "Upsample", "Pad", "OneHot", "DFT", "CenterCropPad"), (1,)),
    **dict.fromkeys(("Loop", "HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix"), (0, 1)),
    "AffineGrid": (1,),
    "Col2Im": (1, 2),
    "ConstantOfShape": (0,),
    "MaxUnpool": (2,),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "STFT": (1, 3),
}
# The next four go by label, because ONNX and ONNX Runtime order the operands of their namesakes differently.
# The operands that say which tokens are padding: as a mask, or as each row's length.
PADDING_OPERANDS = {
    "com.microsoft.Attention": (3,),
    "com.microsoft.QAttention": (5,),
    "com.microsoft.MultiHeadAttention": (4,),
    "com.microsoft.GroupQueryAttention": (5,),
    "com.microsoft.EmbedLayerNormalization": (7,),
    "com.microsoft.QEmbedLayerNormalization": (7,),
}
# Those that hold a decoder's past keys and values.
CACHE_OPERANDS = {
    "Attention": (4, 5),
    "com.microsoft.Attention": (4,),
    "com.microsoft.QAttention": (8,),
    "com.microsoft.MultiHeadAttention": (6, 7),
    "com.microsoft.GroupQueryAttention": (3, 4),
}
# Those that hold a recurrent layer's first state.
RECURRENT_OPERANDS = {"LSTM": (5, 6), "GRU": (5,), "RNN": (5,)}
# Those that number the tokens.
POSITION_OPERANDS = {
    "RotaryEmbedding": (3,),
    "com.microsoft.RotaryEmbedding": (1,),
    "com.microsoft.GroupQueryAttention": (9,),
    "com.microsoft.EmbedLayerNormalization": (8,),
}


def _having(trait: Trait) -> frozenset[str]:
    return frozenset(op for op, traits in _TRAITS.items() if trait in traits)


# These hold the listed operators only, without their fused and quantized variants.
ACCUMULATORS = _having(Trait.ACCUMULATES)
ACTIVATIONS = _having(Trait.ACTIVATES)
ADAPTERS = _having(Trait.CONVERTS)
AFFINE = _having(Trait.FOLDS)
BROADCASTING = _having(Trait.BROADCASTS)
CLAMPS = _having(Trait.CLAMPS)
COMPARISONS = _having(Trait.COMPARES)
DYNAMIC_QUANTIZERS = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"})
ELEMENTWISE = _having(Trait.ELEMENTWISE)
LAYOUT = _having(Trait.REARRANGES)
LINEAR = _having(Trait.LINEAR)
# The length of what these give depends on the values that they read.
LISTING = frozenset({"NonZero", "Compress", "Unique", "NonMaxSuppression"})
SCALING = _having(Trait.SCALES)
SELECTING = _having(Trait.KEEPS_SCALE)
SHAPE_ONLY = _having(Trait.IGNORES_VALUES)
# All operands of these but the first only say which sizes, places or scales to take.
STEERED = LAYOUT | ADAPTERS | {"Expand", "Slice", "Split", "Tile", "Resize", "Pad"}
# These make sequences, maps or optionals.
CONTAINERS = {"SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceMap"}
CONTAINERS |= {"SplitToSequence", "Optional", "ZipMap"}
# ONNX Runtime's quantizer surrounds these with Q/DQ, besides the operators with weights.
QUANTIZABLE = SELECTING | {"Add", "Mul", "Where", "Sigmoid", "LeakyRelu", "Softmax", "ArgMax", "AveragePool"}
QUANTIZABLE |= {"GlobalAveragePool", "BatchNormalization", "InstanceNormalization", "LayerNormalization"}


@cache
def has(op: str, trait: Trait) -> bool:
    """A fused or quantized variant that is not listed itself has the traits of its plain operator."""
    return bool(trait & (_TRAITS.get(op) or _TRAITS.get(family(op), _NONE)))


def passes(node: Node, position: int) -> bool:
    """Whether the values of an operand reappear in the node's result, but for their type or sign."""
    if node.op in ("Concat", "SequenceConstruct") or (node.op, position) == ("SequenceInsert", 1):
        return True
    if node.op == "Where":
        return position > 0
    is_near = node.op in ("Cast", "CastLike", "Abs", "ReduceMax", "ReduceMin")
    splits_text = node.op in ("StringNormalizer", "StringSplit", "Tokenizer")
    return position == 0 and (is_near or splits_text or Trait.MOVES in _TRAITS.get(node.op, _NONE))


def orders(node: Node) -> bool:
    """Whether it asks which of its operands is the greater."""
    return node.op in COMPARISONS and node.op != "Equal"


def decides(node: Node) -> bool:
    """A Cast to a type without fractions does too."""
    if node.op == "Cast":
        return "float" not in _target(node)
    return has(node.op, Trait.DECIDES)


def rounds(node: Node) -> bool:
    """Whether two correct runtimes, or two spellings of it, may differ in the last bits of its result."""
    if node.op == "Cast":
        return _target(node) not in ("float32", "float64") and not decides(node)
    return not has(node.op, Trait.EXACT)


def _target(cast: Node) -> str:
    return types.dtype_name(cast.attributes.get("to", 0))
