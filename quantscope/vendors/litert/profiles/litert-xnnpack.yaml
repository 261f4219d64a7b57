version: 1
name: litert-xnnpack
description: LiteRT as it runs by default, on XNNPACK and on the optimized kernels for what XNNPACK declines.
verified_against:
  - >-
    ai-edge-litert 2.4.1 on x86, code for code, in int8 and 16x8: CONV_2D, DEPTHWISE_CONV_2D, TRANSPOSE_CONV,
    FULLY_CONNECTED, ADD, SUB, MUL, AVERAGE_POOL_2D, RELU, QUANTIZE, LOGISTIC and TANH; in 16x8 also
    BATCH_MATMUL, MEAN and SOFTMAX.
  - The int8 scales that TensorFlow 2.22's converter chooses, and the output SQNR, on the models of scripts/conformance.py.
  - >-
    The same runtime on converted files, code for code: SUM, SQRT, RSQRT, EXP, LOG and GELU; in int8 also PRELU and
    SQUARED_DIFFERENCE; in 16x8 also LEAKY_RELU and RESIZE_BILINEAR.
approximates:
  - In int8, BATCH_MATMUL, MEAN and HARD_SWISH are off by one code at or near ties.
  - A 16-bit TANH whose input's scale is 2^-11 or 2^-12 is off by up to 11 codes.
  - XNNPACK rescales in float32. A 24-bit multiplier stands for that, and can differ very near a tie.
  - LayerNormalization is split into the steps that Keras writes. Another front end may write other steps.
  - Operators not listed as verified are computed in float and then rounded. The runtime uses fixed point or tables.
  - The converter's scales for 16x8 were compared on three CNNs only. It refuses a norm from Keras in 16x8.
  - XNNPACK's kernels for Arm processors were not compared.
bit_exact: false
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
    rounding: half_even
    multiplier_bits: 24
    operators:
      Add: {rounding: half_up, multiplier_bits: 21}
      MatMul: {rounding: double, multiplier_bits: 31}
      Requantize: {rounding: double, multiplier_bits: 31}
    conversion_bits: 8
    functions:
      Sigmoid: table
      Tanh: table
      HardSwish: table
      PRelu: fixed_point
      SquaredDifference: fixed_point
      Sqrt: fixed_point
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
      LeakyRelu: fixed_point
      ReduceSum: fixed_point
      Resize: fixed_point
      Sqrt: fixed_point
      Rsqrt: fixed_point
      Exp: fixed_point
      Log: fixed_point
      Gelu: fixed_point
  average: divide
  mean: divide_multiplier
support:
  source: >-
    The int8 operators that the XNNPACK delegate of ai-edge-litert 2.4.1 takes on x86. It stands for the accelerator
    here, and LiteRT's own kernels for the CPU.
  cpu_parts:
    LayerNormalization: &square >-
      Keras and tf.nn.moments put a SQUARE in each norm, which the converter leaves in float. To avoid it, write the
      variance as the mean of tf.math.squared_difference.
    InstanceNormalization: *square
  fallback: custom
  fallback_for:
    Neg Elu Sign Sin Cos Floor Ceil Round CumSum LRN: float
    Div Max Min Abs Exp Log Sqrt Reciprocal Pow Where Relu Clip PRelu Selu Gelu HardSwish Softplus: integer
    Softmax LogSoftmax LayerNormalization InstanceNormalization LpNormalization MatMul AveragePool Resize: integer
    Slice Pad Tile Expand Gather GatherND TopK ArgMax ArgMin ReduceProd: integer
    Equal Greater GreaterOrEqual Less LessOrEqual And Or Not Cast: integer
  limits: {input_type: [float32, int8, uint8]}
  dynamic_shapes: true
  operators:
    Add Sub Mul Sum LeakyRelu Sigmoid HardSigmoid Swish Tanh BatchNormalization: {}
    Reshape Flatten Squeeze Unsqueeze Identity Dropout Transpose Concat Split DepthToSpace SpaceToDepth: {}
    ReduceMean ReduceSum ReduceMax ReduceMin GlobalMaxPool GlobalAveragePool: {}
    Conv ConvTranspose MaxPool: {rank: {max: 4}}
    Gemm MatMul Div: {constant_weights: true}
    Pow: {exponent: 2}
    Slice: {step: 1}
    Pad: {attributes: {mode: constant}}
    Resize: {attributes: {mode: linear}}
