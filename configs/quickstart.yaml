# A depthwise-separable CNN on the Fashion-MNIST test images, in int8, int16 and mixed fp16.
# Paths are relative to this file.
model: ../datasets/fashion_mnist/cnn.onnx
data:
  # Of the 10,000 images, 256 calibrate and the rest are evaluated. The model scales the pixels itself.
  eval:
    arrays: ../datasets/fashion_mnist/test.npz
    classes: ../datasets/fashion_mnist/classes.txt
schemes:
  int8:
    precision: int8           # 8-bit weights and activations
  int16:
    precision: int16          # 16-bit weights and activations
  amp:
    precision: amp            # fp16, with norms, softmax and reductions in fp32
metrics: [top1, agreement]    # agreement: the share of images whose top class is the same as in fp32
signoff:                      # exit code 0 for pass, 1 for fail, 3 for inconclusive
  confidence: 0.95
  rules:
    - {metric: top1, min_relative: 0.99}   # the whole confidence interval must keep 99% of fp32's accuracy
    - {layers: "*", min_sqnr_db: 15}
output: ../runs/quickstart
