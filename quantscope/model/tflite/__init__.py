"""Reading a LiteRT (TensorFlow Lite) file into a `Graph`, with the encodings that it holds."""
