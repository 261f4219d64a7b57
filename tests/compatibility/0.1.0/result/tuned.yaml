# Goal MISSED (min_sqnr_db is 45, and the best found has 26.33). In onnxruntime, on 7 samples: 26.3 dB, cost 3.926, 0.0%
# of MACs at 8 x 8 bits.
# The search scored on 7 calibration samples, with ranges from the other 7. The result is from 7 of those others, with
# ranges from the first 7. `eval` and `export` calibrate on all 14.
model: /tmp/example/model.onnx
engine: onnxruntime
data:
  eval: {arrays: /tmp/example/data.npz}
compare: {samples: 2}
metrics: [top1, agreement]
signoff:
  rules:
  - {metric: top1, max_drop: 0.2}
  - {layers: '*', min_sqnr_db: 15.0}
tune: {min_sqnr_db: 45.0}
save_traces: true
cache: false
schemes:
  tuned:
    precision: int8
    smooth: 0.5  # moves activation outliers into the weights: +0.7 dB
    layers:
      # 5 layer(s) raised: +3.2 dB, at cost 2.047
      - {match: "conv2", precision: w8a16}  # its output alone: 39.3 dB
      - {match: "add", precision: w8a16}  # reads conv2, alone: 39.3 dB
      - {match: "fc", precision: int16}  # its weights alone: 43.7 dB
      - {match: "x", precision: w8a16}  # its output alone: 36.5 dB
      - {match: "conv1", precision: w8a16}  # reads x, alone: 36.5 dB
      # 1 layer(s) raised: +0.3 dB, at cost 2.560
      - {match: "conv1", precision: int16}  # its weights alone: 47.1 dB
      # 1 layer(s) raised: +0.6 dB, at cost 3.926
      - {match: "conv2", precision: int16}  # its weights alone: 50.0 dB
