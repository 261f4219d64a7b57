"""The built-in forms of `postprocess`: from a model's outputs to detections or text."""
