version: 1
name: rknn
description: Rockchip's RK3588 NPU through rknn-toolkit2, in int8 and fp16.
verified_against:
  - Rockchip's API reference and operator lists, release 2.3.2, and the encodings that rknn-toolkit2 2.5.0 reports.
  - The output SQNR of exports, and of the toolkit's own quantization, in that toolkit's simulator. No board was used.
approximates:
  - The NPU's arithmetic is not public, and none is taken from the simulator. Sums are exact here, and round once.
  - Softmax, norms and activation functions are computed in float and then rounded.
  - >-
    Weights are symmetric, as they are in the export. When the toolkit quantizes a float model itself they are
    asymmetric, and it fuses more layers and narrows some ranges.
  - The toolkit's 16-bit integer modes, and its modes with integer weights and fp16 activations, are not modelled.
shortfalls:
  - {db: 2.5, precisions: [int8], seen: "the worst of six exports in rknn-toolkit2's simulator, where all were too high"}
precisions: [int8, fp16, amp]
tune_precisions: [int8, amp]
activations:
  int8: {symmetric: false, signed: true}
weights: {per_channel: true}
fusions: [weighted_activation, add_activation, matmul_bias, norm, gelu, silu, hard_swish]
shares_encoding: [AveragePool, Resize]
arithmetic:
  narrow: {accumulator_bits: 32}
export:
  form: native
  max_opset: 19
  static_shapes: true
  matmul_bias_as_gemm: true
  tool: rknn
  advice: >-
    Convert it with config(optimization_level=2) and build(do_quantization=False), and with no mean_values or std_values.
    Level 3 may change a quantized model's results, and can crash on a transformer.
support:
  source: >-
    The RK3588 section of Rockchip's compiler operator list, release 2.3.2, and the layer tables that rknn-toolkit2 2.5.0
    prints. The limits on Transpose, Expand and padding are left out, and the toolkit may refuse an operator on the CPU.
  fallback: integer
  fallback_for: {Reciprocal: float}
  operators:
    Add Sub Mul Max Min Where BatchNormalization LSTM GRU Hardmax Softmax: {}
    Relu Clip PRelu LeakyRelu Elu Sigmoid HardSigmoid HardSwish Swish Mish Gelu Softplus Tanh: {}
    LayerNormalization RMSNormalization MeanVarianceNormalization: {}
    Concat Split Expand Tile Gather Transpose Reshape Flatten Squeeze Unsqueeze Identity Dropout: {}
    Gemm MatMul:
      - {constant_weights: true}
      - {input_channels: {max: 8192}}
    # The toolkit splits or rewrites what passes the documented limits on strides, depthwise kernels and pooling windows.
    Conv: {kernel: {max: 31}, dilation: {max: 32}}
    MaxPool AveragePool GlobalMaxPool GlobalAveragePool: {dimension: {max: 8192}}
    ConvTranspose:
      - {kernel: {max: 31}, stride: [1, 2, 4, 8], dilation: 1, attributes: {group: 1}}
      - {kernel: {max: 31}, stride: [1, 2, 4, 8], dilation: 1, depthwise: true}
    Pad: {attributes: {mode: [constant, reflect]}}
    Pow: {exponent: [0, 1, 2, 3, 0.5, -0.5]}
    Resize: {scale: [2, 3, 4, 5, 6, 7, 8], attributes: {mode: [nearest, linear]}}
    Slice: {step: 1}
    # Not in the list: the toolkit writes these as operators that are.
    Abs Neg Sum CumSum ReduceMean ReduceSum DepthToSpace InstanceNormalization: {}
    Div: {constant_weights: true}
