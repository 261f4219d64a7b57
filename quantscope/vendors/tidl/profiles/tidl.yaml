version: 1
name: tidl
description: TI's TIDL on devices that have asymmetric quantization (scale type 4), which is all but TDA4VM.
verified_against: []
approximates:
  - No TI device or emulator was compared. The rules follow TI's public source (Processor SDK 12.00), read and not run.
  - Ranges come from quantscope's calibration, unless the scheme has `tidl_options` or its `encodings` names a TIDL file.
  - Which tensors are symmetric follows the newest firmware. Older releases keep more of them so.
  - The onnxruntime engine leaves out the short multipliers of layers without weights. In int16 that was up to 3 dB too high.
  - The roundings inside Add, Mul, pooling, Softmax, norms and table activations are not TIDL's own.
bit_exact: false
precisions: [int8, w16a8, int16, fp32]
tune_precisions: [int8, int16]
activations:
  int8: {symmetric: false, signed: auto}
  int16: {symmetric: true, signed: auto}
weights: {per_channel: true}
power_of_two_scales: false
scaling:
  clip_sets_range: true
  multiplier: {bits: 8, tolerance: 0.001, rounds_up: [Gemm, MatMul]}
  symmetric:
    AveragePool: {}
    GlobalAveragePool: {}
    ReduceMean: {}
    Resize: {attributes: {mode: [linear, cubic]}}
    MatMul: {constant_weights: false}
    BatchNormalization: {}
    Relu: {}
    Clip: {}
    PRelu: {}
    Max: {}
    Min: {}
  symmetric_outputs: true
  shifts: [ConvTranspose]
  transposed_as_conv: [{stride: 1}, {stride: 2, kernel: 3}, {stride: 4, kernel: 5}]
  sum_bits: [30, 53]
  weight_ties: half_away
narrowing_operators: [Conv, Add, Sub, Mul, Div, Sum, Max, Min, AveragePool, BatchNormalization, Relu, Clip]
fusions: [weighted_activation, add_activation, matmul_bias, norm, gelu, silu]
arithmetic:
  narrow: {accumulator_bits: 32, multiplier_bits: 8, rounding: half_up, input_rounding: half_away}
  wide: {accumulator_bits: 64, multiplier_bits: 8, rounding: half_up, input_rounding: half_away}
export: {static_shapes: true}
support:
  source: >-
    The table of ONNX operators in TI's Processor SDK 12.00, and its importer's checks on convolutions, pooling and
    reductions. Read and not run. Limits of one device or firmware, and on a Clip's bounds, are left out.
  fallback: float
  limits: {rank: {max: 6}}
  operators:
    Conv:
      - {kernel: 3, stride: 1, constant_weights: true}
      - {kernel: 5, stride: 1, constant_weights: true}
      - {kernel: 7, stride: 1, constant_weights: true}
      - {kernel: [1, 3], kernel_height: 1, stride: 1, constant_weights: true}
      - {kernel: 3, stride: 2, dilation: 1, constant_weights: true}
      - {kernel: 5, stride: 2, dilation: 1, constant_weights: true}
      - {kernel: 7, stride: 2, dilation: 1, constant_weights: true}
      - {kernel: [1, 3], stride: 1, depthwise: false, constant_weights: true}
      - {kernel: [1, 5], stride: 1, depthwise: false, constant_weights: true}
      - {kernel: [1, 7], stride: 1, depthwise: false, constant_weights: true}
      - {kernel: 1, stride: 2, depthwise: false, constant_weights: true}
      - {kernel: 2, stride: 1, depthwise: false, constant_weights: true}
      - {kernel: 2, stride: 2, dilation: 1, depthwise: false, constant_weights: true}
      - {kernel: 3, stride: 3, dilation: 1, depthwise: false, constant_weights: true}
      - {kernel: 11, stride: 4, dilation: 1, depthwise: false, constant_weights: true}
      # Patch embeddings, whose stride is their kernel.
      - {kernel: 4, stride: 4, dilation: 1, padded: false, constant_weights: true, attributes: {group: 1}}
      - {kernel: 7, stride: 7, dilation: 1, padded: false, constant_weights: true, attributes: {group: 1}}
      - {kernel: 8, stride: 8, dilation: 1, padded: false, constant_weights: true, attributes: {group: 1}}
      - {kernel: 14, stride: 14, dilation: 1, padded: false, constant_weights: true, attributes: {group: 1}}
      - {kernel: 16, stride: 16, dilation: 1, padded: false, constant_weights: true, attributes: {group: 1}}
      - {kernel: 32, stride: 32, dilation: 1, padded: false, constant_weights: true, attributes: {group: 1}}
    ConvTranspose:
      - {kernel: [2, 3, 4], stride: 2, dilation: 1, constant_weights: true}
      - {kernel: 5, stride: 4, dilation: 1, constant_weights: true}
      - {stride: 1, dilation: 1, constant_weights: true}
    MaxPool:
      - {kernel: [1, 3], stride: [1, 2], dilation: 1}
      - {kernel: [1, 2], stride: [1, 2], dilation: 1}
      - {kernel: [1, 3], kernel_area: {max: 3}, stride: [1, 3], dilation: 1}
    AveragePool:
      - {kernel: 2, stride: 2, dilation: 1}
      - {kernel: 3, stride: [1, 2], dilation: 1}
    GlobalAveragePool: {reduced_elements: {max: 1024}}
    Gemm: {constant_weights: true, attributes: {transA: 0, alpha: 1, beta: 1}}
    MatMul Add Sub Mul Div Sum Max Min BatchNormalization InstanceNormalization: {}
    Relu Clip LeakyRelu Sigmoid Tanh HardSigmoid HardSwish Elu Gelu Mish: {}
    Sqrt Abs Neg Floor Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh: {}
    PRelu Pow Gather: {constant_weights: true}
    Reshape Flatten Squeeze Unsqueeze Transpose Split DepthToSpace SpaceToDepth ReduceMean ReduceSum: {}
    Slice: {step: 1}
    Concat: {axis: [-3, -2, -1]}
    Softmax TopK: {axis: [-2, -1]}
    LayerNormalization: {axis: -1}
    ArgMax: {axis: -3, attributes: {keepdims: 1, select_last_index: 0}}
    ReduceMin ReduceMax: {axis: -2, attributes: {keepdims: 1}}
    Pad: {attributes: {mode: constant}}
    Resize:
      - scale: [2, 4, 8, 16, 32]
        uniform_scale: true
        attributes: {mode: nearest, coordinate_transformation_mode: asymmetric, nearest_mode: floor}
      - scale: [2, 4, 8, 16, 32]
        uniform_scale: true
        attributes:
          mode: nearest
          coordinate_transformation_mode: [half_pixel, pytorch_half_pixel]
          nearest_mode: round_prefer_ceil
      - scale: [2, 4, 8, 16, 32]
        uniform_scale: true
        attributes: {mode: linear, coordinate_transformation_mode: [half_pixel, pytorch_half_pixel]}
    GridSample: {attributes: {mode: [nearest, linear, bilinear], padding_mode: zeros}}
    ScatterElements: {axis: -1, attributes: {reduction: none}}
    ScatterND: {attributes: {reduction: [none, add, max, min]}}
    DeformConv: {kernel: 3, stride: 1}
