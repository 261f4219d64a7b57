# Goal MISSED (min_sqnr_db is 45, and the best found has 26.33). In onnxruntime, on 7 samples: 26.3 dB, agreement 1
# against the baseline's predictions (change +0, 95% interval -0.354 to +0), cost 3.926, 0.0% of MACs at 8 x 8 bits.
# The search scored on 7 calibration samples, with ranges from the other 7. The result is from 7 of those others, with
# ranges from the first 7. `eval` and `export` calibrate on all 14.
# The gains below are on the samples that chose the changes, so `eval` tends to show less.
model: /tmp/example/model.onnx
target: /tmp/example/npu.yaml
engine: onnxruntime
data:
  eval: {arrays: /tmp/example/data.npz}
compare: {samples: 2}
metrics: [top1, agreement]
signoff:
  rules:
  - {metric: top1, max_drop: 0.5, each: class}
  - {outputs: '*', min_sample_sqnr_db: 10.0}
  - {layers: '*', min_sqnr_db: 15.0}
tune: {min_sqnr_db: 45.0, metric: agreement, max_drop: 0.5}
save_traces: true
cache: false
devices:
  cpu: {runner: onnxruntime, scheme: tuned}
schemes:
  tuned:
    precision: int8
    smooth: 0.5  # moves activation outliers into the weights: +0.7 dB
    layers:
      # 7 rules written as 4: +0.0 dB, at cost 3.926
      - {match: "x", precision: w8a16}  # its output alone: 36.5 dB
      - {match: "add", precision: w8a16}  # reads conv2, alone: 39.3 dB
      - {op: Conv, precision: int16}  # 2 layers; conv2: its weights alone: 50.0 dB
      - {match: "fc", precision: int16}  # its weights alone: 43.7 dB
