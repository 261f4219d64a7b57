"""Tells a text file of encodings by its content, and reads it."""

from pathlib import Path

from quantscope.core.errors import InputError
from quantscope.core.text import parse_json
from quantscope.formats import aimet, tensorrt
from quantscope.formats.files import side_text
from quantscope.formats.quantizers import Quantizers
from quantscope.formats.stored import read_bytes
from quantscope.formats.tidl import quantizers as tidl
from quantscope.formats.tidl.prototxt import is_prototxt


def is_onnx(path: Path) -> bool:
    """An ONNX file starts with field 1, its IR version. No text starts with that byte."""
    return read_bytes(path, 0, 1) == b"\x08"


def read_encodings(path: Path) -> Quantizers:
    text = side_text(path)
    if tensorrt.is_cache(text):
        return tensorrt.read_quantizers(text, path)
    if text.lstrip().startswith("{"):
        if aimet.is_encodings(values := parse_json(text, path)):
            return aimet.read_quantizers(values, path)
        if values.get("format") == "quantscope-encodings":
            raise InputError(
                f"{path} is a result's record of its scales, and lacks the weights that repairs changed. "
                "To keep a calibration, write the scheme with `quantscope export --to aimet`, and give that model "
                "and its encodings."
            )
    elif is_prototxt(text):
        return tidl.read_quantizers(text, path)
    raise InputError(
        f"{path} is not a known file of encodings. Give a QDQ .onnx model, an AIMET .encodings file, "
        "a TensorRT calibration cache or a TIDL quantization prototxt."
    )
