version: 1
model: model.onnx
target: npu.yaml
engine: onnxruntime
data:
  eval: {arrays: data.npz}
schemes:
  int8: {precision: int8}
  low:
    precision: w4a8
    block_size: 32
    weight_rounding: gptq
    layers:
      - {match: conv1, precision: int8}
      - {op: Add, precision: bf16}
devices:
  cpu: {runner: onnxruntime, scheme: int8}
compare: {samples: 2}
metrics: [top1, agreement]
signoff:
  rules:
    - {metric: top1, each: class, max_drop: 0.5}
    - {outputs: "*", min_sample_sqnr_db: 10}
    - {layers: "*", min_sqnr_db: 15}
tune: {metric: agreement, max_drop: 0.5, min_sqnr_db: 45}
save_traces: true
cache: false
