version: 1
name: ethos-u
description: Arm Ethos-U55 and U65, for a LiteRT model that Vela compiles, with LiteRT Micro on the CPU.
verified_against:
  - >-
    The operator list alone: where Vela 5.2.0 places int8 models from TensorFlow 2.22's converter, for an
    Ethos-U55-128. docs/operators.md has the agreement.
approximates:
  - >-
    No Ethos-U hardware or simulator was run. Scales are those of LiteRT's converter, which Vela keeps. The arithmetic
    is that of LiteRT Micro's kernels, with tables for Logistic and Tanh as in Vela. The NPU's own codes may differ.
  - LayerNormalization is split into the steps that Keras writes. Another front end may write other steps.
  - The operator list is for int8. Vela takes fewer operators with 16-bit activations, and more on an Ethos-U85.
  - Vela's limit on the sum of a filter's weights is not checked.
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
export: {form: native, static_shapes: true}
arithmetic:
  narrow:
    accumulator_bits: 32
    rounding: double
    add_shift: 20
    functions: {Softmax: fixed_point, Sigmoid: table, Tanh: table, HardSwish: fixed_point}
  wide:
    accumulator_bits: 64
    rounding: double
    add_shift: 15
    operators:
      Conv: {rounding: single, multiplier_bits: 15}
      ConvTranspose: {rounding: single, multiplier_bits: 15}
      MatMul: {rounding: single, multiplier_bits: 15}
      Gemm: {rounding: single, multiplier_bits: 15}
    functions: {Softmax: fixed_point_float32}
  average: divide
  mean: divide_multiplier
support:
  source: Vela 5.2.0's constraints for Ethos-U55 and U65 in int8, held against where it places converted models.
  cpu_parts:
    LayerNormalization: &square >-
      Keras and tf.nn.moments put a SQUARE in each norm, which the converter leaves in float. To avoid it, write the
      variance as the mean of tf.math.squared_difference.
    InstanceNormalization: *square
  fallback: custom
  fallback_for:
    # Vela has some of these, but TensorFlow's converter leaves them in float.
    Neg Elu Sin Cos Floor Ceil Round CumSum: float
    Conv ConvTranspose MaxPool AveragePool Resize ReduceMean Div Reciprocal LogSoftmax LpNormalization: integer
    ArgMax ArgMin Slice Gather GatherND Expand DepthToSpace SpaceToDepth Where Greater: integer
  limits: {input_type: [float32, int8, uint8]}
  operators:
    Add Sub Mul Sum Max Min Abs Exp Log: {}
    Relu Clip LeakyRelu PRelu Gelu Sigmoid HardSigmoid HardSwish Swish Softplus Tanh Softmax: {}
    BatchNormalization LayerNormalization InstanceNormalization: {}
    Reshape Flatten Squeeze Unsqueeze Identity Dropout Transpose Concat Split Tile: {}
    Gemm MatMul ReduceSum ReduceMax ReduceMin GlobalMaxPool GlobalAveragePool: {}
    Div: [{constant_weights: true}, {inverse_root: true}]
    Sqrt Reciprocal: {inverse_root: true}
    Pow: {exponent: [2, -0.5]}
    Pad: {attributes: {mode: [constant, reflect]}}
    Slice: [{step: 1}, {step: {min: 1}, axis: {max: -2}}]
    Gather: {single_index: true}
    Conv:
      - {rank: {max: 4}, stride: {max: 3}}
      - {rank: {max: 4}, depthwise: false, dilation: 1, padded: false}
    ConvTranspose: {rank: {max: 4}, stride: [1, 2]}
    MaxPool:
      - {rank: {max: 4}, kernel_height: {max: 256}, kernel_area: {max: 65536}, stride: {max: 3}}
      - {rank: {max: 4}, kernel_height: {max: 256}, kernel_area: {max: 65536}, padded: false}
    AveragePool:
      - {rank: {max: 4}, kernel: {max: 8}, stride: {max: 3}}
      - {rank: {max: 4}, kernel_height: {max: 256}, kernel_area: {max: 65536}, padded: false}
    ReduceMean:
      - {batch: 1, axis_size: {max: 4095}, rank: {max: 3}}
      - {batch: 1, axis_size: {max: 4095}, rank: 4, axis: [-2, -1]}
    ArgMax: {axis_size: {max: 127}}
    Resize:
      - {uniform_scale: true, scale: [2, 4, 8], attributes: {mode: nearest}}
      - {uniform_scale: true, scale: 2, attributes: {mode: linear}}
