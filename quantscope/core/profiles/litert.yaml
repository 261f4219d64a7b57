version: 1
name: litert
description: LiteRT (TensorFlow Lite) on its reference kernels, in int8 and 16x8.
bit_exact: true
precisions: [int8, w8a16, fp32]
tune_precisions: [int8, w8a16]
activations:
  int8: {symmetric: false, signed: true}
  int16: {symmetric: true, signed: true}
weights: {per_channel: true}
fusions: [weighted_activation, add_activation, matmul_bias, gelu]
shares_encoding: [AveragePool]
arithmetic:
  narrow:
    accumulator_bits: 32
    rounding: double
    add_shift: 20
    operators:
      Gemm: {rounding: half_away}
  wide:
    accumulator_bits: 64
    rounding: double
    add_shift: 15
    operators:
      Conv: {rounding: single, multiplier_bits: 15}
      ConvTranspose: {rounding: single, multiplier_bits: 15}
      MatMul: {rounding: single, multiplier_bits: 15}
      Gemm: {rounding: half_away}
  average: divide
  mean: divide_multiplier
