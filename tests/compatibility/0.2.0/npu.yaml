version: 1
name: my-npu
precisions: [int8, w8a16, int16, w4a8, bf16, amp, fp32]
tune_precisions: [int8, w8a16, int16]
weights: {per_channel: true, blocks: true}
shortfalls:
  - {db: 3, precisions: [bf16], seen: in this example}
arithmetic:
  narrow: {accumulator_bits: 32, multiplier_bits: 16, rounding: half_up}
  overflow: saturate
