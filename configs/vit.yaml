# ViT-base on your own ImageNet images. Paths are relative to this file.
#   python scripts/fetch_models.py vit
#   quantscope eval configs/vit.yaml --set data.eval.images=/path/to/imagenet/val
model: ../models/vit.onnx
data:
  eval:
    # You supply this folder, with all 1,000 class subfolders (n01440764, ...).
    # For any other set of images, add `labels: FILE.csv` with the columns file,label.
    images: ../models/imagenet
    preprocess: {resize: [224, 224], divide: 255, mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}
    limit: 200                # a seeded random subset: the model is about ten times the work of ResNet-18
schemes:
  int8: {precision: int8}
  int16: {precision: int16}
  amp: {precision: amp}
compare: {samples: 8}         # images for the per-layer figures
metrics: [top1, top5, agreement]
output: ../runs/vit
