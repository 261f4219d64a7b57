"""The peer: onnxruntime's own way to quantize a model and compare its layers. Run as MODEL CALIBRATION COMPARED."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, qdq_loss_debug, quantize_static


class Samples(CalibrationDataReader):
    def __init__(self, input_name: str, path: str) -> None:
        self._feeds = ({input_name: values[None]} for values in np.load(path))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def main(model: str, calibration: str, compared: str) -> None:
    input_name = onnx.load(model).graph.input[0].name
    with tempfile.TemporaryDirectory() as scratch:
        quantized, augmented = Path(scratch, "qdq.onnx"), Path(scratch, "augmented.onnx")
        quantize_static(model, quantized, Samples(input_name, calibration), per_channel=True)
        activations = []
        for path in (quantized, model):
            qdq_loss_debug.modify_model_output_intermediate_tensors(path, augmented)
            activations.append(qdq_loss_debug.collect_activations(str(augmented), Samples(input_name, compared)))
    errors = qdq_loss_debug.compute_activation_error(qdq_loss_debug.create_activation_matching(*activations))
    if not any("xmodel_err" in figures for figures in errors.values()):
        sys.exit("qdq_loss_debug compared no layer with the float model.")


if __name__ == "__main__":
    main(*sys.argv[1:])
