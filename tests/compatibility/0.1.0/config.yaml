version: 1
model: model.onnx
engine: onnxruntime
data:
  eval: {arrays: data.npz}
schemes:
  int8: {precision: int8}
  mixed:
    precision: int8
    per_channel: false
    equalize: true
    layers:
      - {match: fc, precision: int16, range: [-40, 40]}
      - {op: Add, precision: amp}
compare: {samples: 2}
metrics: [top1, agreement]
signoff:
  rules:
    - {metric: top1, max_drop: 0.2}
    - {layers: "*", min_sqnr_db: 15}
tune: {min_sqnr_db: 45}
save_traces: true
cache: false
