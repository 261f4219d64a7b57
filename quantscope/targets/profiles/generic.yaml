version: 1
name: generic
description: A typical integer accelerator with an fp16 unit. It stands for no particular chip.
precisions: [int8, w8a16, w16a8, int16, fp16, amp, fp32, w4a8, w4a16, bf16]
tune_precisions: [int8, w8a16, int16]
activations:
  int8: {symmetric: false, signed: true}
  int16: {symmetric: true, signed: true}
weights: {per_channel: true, blocks: true}
power_of_two_scales: false
fusions: [weighted_activation, add_activation, matmul_bias, norm, gelu]
