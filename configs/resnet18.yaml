# ResNet-18 on your own ImageNet images. Paths are relative to this file.
#   python scripts/fetch_models.py resnet18
#   quantscope eval configs/resnet18.yaml --set data.eval.images=/path/to/imagenet/val
model: ../models/resnet18.onnx
data:
  eval:
    # You supply this folder, with all 1,000 class subfolders (n01440764, ...).
    # For any other set of images, add `labels: FILE.csv` with the columns file,label.
    images: ../models/imagenet
    preprocess:
      resize: 235             # the checkpoint crops to 95% of the shorter side
      crop: 224
      interpolation: bicubic
      divide: 255
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]
    limit: 1000               # a seeded random subset; remove this line to evaluate every image
schemes:
  int8: {precision: int8}
  int16: {precision: int16}
  amp: {precision: amp}
metrics: [top1, top5, agreement]
output: ../runs/resnet18
