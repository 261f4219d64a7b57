# DistilBERT sentiment classification on your own sentences. Paths are relative to this file.
#   python scripts/fetch_models.py distilbert_sst2 --text dev.tsv
#   quantscope eval configs/distilbert_sst2.yaml
# You supply dev.tsv: tab-separated, with the columns sentence and label (0 negative, 1 positive), as in SST-2.
model: ../models/distilbert_sst2.onnx
data:
  eval: {arrays: ../models/distilbert_sst2.npz}   # input_ids, attention_mask and label
schemes:
  int8: {precision: int8}
  int16: {precision: int16}
  amp: {precision: amp}
metrics: [top1, agreement]    # without labels, keep agreement alone
output: ../runs/distilbert_sst2
