"""Loading an ONNX model, normalizing it, grouping it into layers, and running any float part of it."""
