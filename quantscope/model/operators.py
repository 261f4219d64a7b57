"""What quantscope knows about ONNX operators, as sets of `Node.kind`."""


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


WEIGHTED = _ops("Conv ConvTranspose Gemm MatMul")

# Each element of the output is an element of the first input, so the two can share an encoding.
MOVES_DATA = _ops("""
    Reshape Transpose Flatten Squeeze Unsqueeze Identity Dropout Slice Split Expand Tile Gather GatherElements GatherND
    Compress DepthToSpace SpaceToDepth ReverseSequence MaxPool GlobalMaxPool
""")
RESHAPES = _ops("Reshape Flatten Squeeze Unsqueeze")
REARRANGES = RESHAPES | _ops("Transpose Identity")
QDQ = _ops("QuantizeLinear DequantizeLinear")
ARITHMETIC = _ops("Add Sub Mul Div Pow Sum Mean Min Max Neg Abs Sqrt Reciprocal Exp Log Clip Where Cast CastLike")
ELEMENTWISE = ARITHMETIC | _ops("""
    Relu LeakyRelu PRelu Elu Selu Celu Gelu Erf Sigmoid HardSigmoid HardSwish Swish Mish Softplus Softsign Tanh
    ThresholdedRelu Shrink Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Floor Ceil Round Sign Mod
""")
REDUCTIONS = _ops("""
    ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp
    CumSum
""")
NORMS = _ops("""
    LayerNormalization RMSNormalization InstanceNormalization GroupNormalization BatchNormalization LpNormalization
    MeanVarianceNormalization LRN
""")
SOFTMAXES = _ops("Softmax LogSoftmax")
POOLS = _ops("AveragePool GlobalAveragePool LpPool GlobalLpPool MaxPool GlobalMaxPool")

# The size or the order of the output depends on the input's values, so a small error can move whole rows.
DATA_DEPENDENT = _ops("NonMaxSuppression TopK NonZero Unique Compress")
YIELDS_INDICES = DATA_DEPENDENT | _ops("ArgMax ArgMin")
READS_SHAPE_ONLY = _ops("Shape Size EyeLike")
RANDOM = _ops("RandomNormal RandomUniform RandomNormalLike RandomUniformLike Multinomial Bernoulli")
PREDICATES = _ops("Equal Greater GreaterOrEqual Less LessOrEqual IsNaN IsInf Not And Or Xor")

# A plan quantizes everything that these compute with, but for settings such as a norm's gain or a Clip's bounds.
UNDERSTOOD = (
    WEIGHTED
    | MOVES_DATA
    | ELEMENTWISE
    | REDUCTIONS
    | NORMS
    | SOFTMAXES
    | POOLS
    | YIELDS_INDICES
    | PREDICATES
    | READS_SHAPE_ONLY
    | _ops("Concat Pad Resize Trilu OneHot Hardmax ScatterND ScatterElements MaxUnpool RoiAlign GridSample")
)

ALREADY_INTEGER = _ops("""
    QLinearConv QLinearMatMul ConvInteger MatMulInteger DynamicQuantizeLinear com.microsoft.QGemm
    com.microsoft.QAttention com.microsoft.MatMulNBits com.microsoft.DynamicQuantizeMatMul
    com.microsoft.DynamicQuantizeLSTM com.microsoft.MatMulIntegerToFloat
""")

# Input positions that say where or how much, not what: float values there are never quantized.
SETTING_INPUTS: dict[str, tuple[int, ...]] = {
    "Resize": (1, 2, 3),
    "Range": (0, 1, 2),
    "OneHot": (0, 1),
    "NonMaxSuppression": (2, 3, 4),
    "Dropout": (1, 2),
    "CastLike": (1,),
    **dict.fromkeys(READS_SHAPE_ONLY, (0,)),
}

# Integer inputs that say which elements, or how many.
INDEX_INPUTS: dict[str, tuple[int, ...]] = {
    "ConstantOfShape": (0,),
    "Slice": (1, 2, 3, 4),
    **dict.fromkeys(_ops("Gather GatherElements GatherND ScatterND ScatterElements Reshape Expand Tile"), (1,)),
    **dict.fromkeys(_ops("Pad Split TopK Trilu"), (1,)),
}

# Their constant operands are stored like activations, since the hardware combines the two as equals.
QUANTIZES_OPERANDS = _ops("Add Sub Mul Sum Mean Min Max Where Concat PRelu ScatterND ScatterElements")
