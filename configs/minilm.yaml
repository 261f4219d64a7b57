# MiniLM token embeddings of your own sentences. Paths are relative to this file.
#   python scripts/fetch_models.py minilm --text dev.tsv
#   quantscope eval configs/minilm.yaml
# You supply dev.tsv: tab-separated, with a column named sentence.
# There is no task metric. Read the output's SQNR and cosine, which cover padding tokens too.
model: ../models/minilm.onnx
data:
  eval:
    arrays: ../models/minilm.npz    # input_ids, attention_mask and token_type_ids
    limit: 256
schemes:
  int8: {precision: int8}
  int16: {precision: int16}
  amp: {precision: amp}
output: ../runs/minilm
