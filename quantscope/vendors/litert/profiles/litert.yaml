version: 1
name: litert
description: LiteRT (TensorFlow Lite) on its reference kernels, in int8 and 16x8.
verified_against:
  - >-
    The reference kernels of ai-edge-litert 2.4.1, code for code, in int8 and 16x8: CONV_2D, DEPTHWISE_CONV_2D,
    TRANSPOSE_CONV, FULLY_CONNECTED, BATCH_MATMUL, ADD, SUB, MUL, AVERAGE_POOL_2D, MEAN, RELU, QUANTIZE, SOFTMAX,
    LOGISTIC and TANH; in int8 also HARD_SWISH.
  - Every tensor of MLPerf Tiny's int8 ResNet-8, as LiteRT's reference kernels compute it on 8 images.
  - The int8 scales that TensorFlow 2.22's converter chooses, and the output SQNR, on the models of scripts/conformance.py.
  - >-
    The same kernels on converted files, code for code: LEAKY_RELU, SUM, RESIZE_BILINEAR, SQRT, RSQRT, EXP, LOG, GELU,
    ABS and QUANTIZE from float; in int8 also PRELU and SQUARED_DIFFERENCE.
approximates:
  - LayerNormalization is split into the steps that Keras writes. Another front end may write other steps.
  - Operators not listed as verified are computed in float and then rounded. The runtime uses fixed point or tables.
  - The converter's scales for 16x8 were compared on three CNNs only. It refuses a norm from Keras in 16x8.
  - LiteRT runs XNNPACK by default, which rounds differently. Its target is litert-xnnpack.
bit_exact: true
precisions: [int8, w8a16, fp32]
tune_precisions: [int8, w8a16]
activations:
  int8: {symmetric: false, signed: true}
  int16: {symmetric: true, signed: true}
weights: {per_channel: true}
fusions: [weighted_activation, add_activation, matmul_bias, gelu, hard_swish]
shares_encoding: [AveragePool, Resize, Pad]
imposes_encoding: [Concat, Max, Min, Pad]
calibrated_in_place: [Add, Sub, Mul, Div, Softmax]
splits_layer_norm: true
fixed_encodings:
  Softmax: &probability
    int8: {scale: 0.00390625, zero_point: -128}
    int16: {scale: 0.000030517578125}
  Sigmoid: *probability
  Tanh:
    int8: {scale: 0.0078125}
    int16: {scale: 0.000030517578125}
  LpNormalization:
    int8: {scale: 0.0078125}
  LogSoftmax:
    int8: {scale: 0.0625, zero_point: 127}
export: {form: native}
arithmetic:
  narrow:
    accumulator_bits: 32
    rounding: double
    add_shift: 20
    operators:
      Gemm: {rounding: half_away}
    functions:
      Softmax: fixed_point
      Sigmoid: table
      Tanh: table
      HardSwish: fixed_point
      Abs: fixed_point
      LeakyRelu: fixed_point
      PRelu: fixed_point
      ReduceSum: fixed_point
      Resize: fixed_point
      SquaredDifference: fixed_point
      Sqrt: fixed_point
    float_rounding: half_away
  wide:
    accumulator_bits: 64
    rounding: double
    add_shift: 15
    operators:
      Conv: {rounding: single, multiplier_bits: 15}
      ConvTranspose: {rounding: single, multiplier_bits: 15}
      MatMul: {rounding: single, multiplier_bits: 15}
      Gemm: {rounding: half_away}
    functions:
      Softmax: fixed_point
      Sigmoid: fixed_point
      Tanh: fixed_point
      Abs: fixed_point
      LeakyRelu: fixed_point
      ReduceSum: fixed_point
      Resize: fixed_point
      Sqrt: fixed_point
      Rsqrt: fixed_point
      Exp: fixed_point
      Log: fixed_point
      Gelu: fixed_point
    float_rounding: half_away
  average: divide
  mean: divide_multiplier
support:
  source: >-
    What TensorFlow 2.22's converter quantizes to int8. LiteRT has no accelerator: here that word stands for its
    integer kernels.
  cpu_parts:
    LayerNormalization: &square >-
      Keras and tf.nn.moments put a SQUARE in each norm, which the converter leaves in float. To avoid it, write the
      variance as the mean of tf.math.squared_difference.
    InstanceNormalization: *square
  fallback: custom
  fallback_for:
    Neg Elu Sign Sin Cos Floor Ceil Round Pow CumSum LRN: float
  dynamic_shapes: true
  operators:
    Add Sub Mul Div Sum Max Min Abs Exp Log Sqrt Reciprocal Where: {}
    Relu Clip LeakyRelu PRelu Selu Gelu Sigmoid HardSigmoid HardSwish Swish Softplus Tanh Softmax LogSoftmax: {}
    BatchNormalization LayerNormalization InstanceNormalization LpNormalization: {}
    Reshape Flatten Squeeze Unsqueeze Identity Dropout Transpose Concat Split Slice Pad Tile Expand: {}
    Gather GatherND DepthToSpace SpaceToDepth TopK ArgMax ArgMin: {}
    Gemm MatMul ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd GlobalMaxPool GlobalAveragePool: {}
    Equal Greater GreaterOrEqual Less LessOrEqual And Or Not Cast: {}
    Conv ConvTranspose MaxPool AveragePool: {rank: {max: 4}}
    Resize: {attributes: {mode: [nearest, linear]}}
    Pow: {exponent: [2, 0.5, -0.5]}
