version: 1
name: qnn-htp
description: Qualcomm's Hexagon NPU (HTP) through QNN, with 4-bit or 8-bit weights and unsigned 8-bit or 16-bit activations.
verified_against:
  - The rules are those of onnxruntime's QNN documentation and open source. Shared encodings follow AIMET.
  - The output SQNR of exported models on the HTP emulator of onnxruntime-qnn 2.7.0. No Snapdragon was used.
approximates:
  - HTP's arithmetic is not public, and none is taken from the emulator. Sums are exact here, and round once.
  - Softmax, norms, GELU and other functions are computed in float and then rounded. HTP approximates them.
shortfalls:
  - {db: 1.3, precisions: [int8, w8a16], seen: "the worst of eight models on the HTP emulator. Others were as much too low"}
  - {db: 3.8, precisions: [w4a8], seen: "the worst of four models on the HTP emulator. Another was as much too low"}
  - {db: 1.4, precisions: [w4a16], seen: "the worst of four models on the HTP emulator"}
  - {db: 14, precisions: [fp16], seen: "the worst of five models on the HTP emulator"}
  - db: 28
    precisions: [fp16]
    operators: [Tanh, Sigmoid]
    seen: a Tanh or a Sigmoid after a MatMul, on the HTP emulator
precisions: [int8, w8a16, fp16, w4a8, w4a16]
tune_precisions: [int8, w8a16]
activations:
  int8: {symmetric: false, signed: false}
  int16: {symmetric: false, signed: false}
weights: {per_channel: true, per_tensor_int4: false}
quantizes_norms: true
wide_bias_bits: 32
narrow_operands: {MatMul: [1]}
shares_encoding: [AveragePool, Resize]
fixed_encodings:
  Sigmoid: {uint16: {scale: 0.0000152587890625, zero_point: 0}}
  Tanh: {uint16: {scale: 0.000030517578125, zero_point: 32768}}
export: {form: native, static_shapes: true, node_units: true, matmul_bias_as_gemm: true, tool: qnn}
support:
  source: >-
    The operator table in the documentation of onnxruntime's QNN provider, and the operators that its open source
    registers. Qualcomm's own limits on sizes and types are not listed, so HTP may refuse more.
  fallback: float
  operators:
    Conv ConvTranspose Gemm MatMul Einsum LSTM GRU STFT: {}
    AveragePool MaxPool GlobalAveragePool GlobalMaxPool: {}
    Add Sub Mul Div Pow Mod Sum Mean Min Max Where: {}
    Abs Neg Sign Ceil Floor Round Sqrt Reciprocal Exp Log Sin Cos Tan Asin Atan: {}
    Relu Clip LeakyRelu PRelu ThresholdedRelu Elu Selu Gelu Softplus Sigmoid HardSigmoid HardSwish Tanh: {}
    Softmax LogSoftmax LRN: {}
    BatchNormalization InstanceNormalization GroupNormalization LayerNormalization RMSNormalization: {}
    LpNormalization: {attributes: {p: 2}}
    ReduceMean ReduceSum ReduceProd ReduceMax ReduceMin ReduceL2 CumSum ArgMax ArgMin TopK: {}
    Equal Greater GreaterOrEqual Less LessOrEqual And Or Xor Not IsNaN Cast: {}
    Reshape Flatten Squeeze Unsqueeze Transpose Identity Concat Split Slice Pad Tile Expand: {}
    Gather GatherElements GatherND ScatterElements ScatterND DepthToSpace SpaceToDepth: {}
    Resize GridSample RoiAlign com.microsoft.Gelu: {}
