"""Tells a text file of encodings by its content, and reads it."""

from pathlib import Path
from typing import NamedTuple

from quantscope.core import InputError, parse_json
from quantscope.model import Model, Network, Recorded
from quantscope.model.read import is_tflite
from quantscope.quant.imported.assemble import assemble
from quantscope.quant.imported.by_name import place_by_name
from quantscope.quant.imported.by_structure import place_by_structure
from quantscope.quant.imported.placed import RUN_THE_FILE, QdqFile
from quantscope.quant.imported.quantizers import Quantizers
from quantscope.targets.profile import Target
from quantscope.vendors.aimet import encodings as aimet
from quantscope.vendors.files import side_text
from quantscope.vendors.rknn import encodings as rknn
from quantscope.vendors.stored import read_bytes
from quantscope.vendors.tensorrt import encodings as tensorrt
from quantscope.vendors.tidl import encodings as tidl


def is_onnx(path: Path) -> bool:
    """An ONNX file starts with field 1, its IR version. No text starts with that byte."""
    return read_bytes(path, 0, 1) == b"\x08"


def read_encodings(path: Path) -> Quantizers:
    text = side_text(path)
    if tensorrt.is_cache(text):
        return tensorrt.read_quantizers(text, path)
    if rknn.is_cfg(text):
        return rknn.read_quantizers(text, path)
    if text.lstrip().startswith("{"):
        if aimet.is_encodings(values := parse_json(text, path)):
            return aimet.read_quantizers(values, path)
        if values.get("format") == "quantscope-encodings":
            raise InputError(
                f"{path} is a result's record of its scales, and lacks the weights that repairs changed. "
                "To keep a calibration, write the scheme with `quantscope export --to aimet`, and give that model "
                "and its encodings."
            )
    elif tidl.is_prototxt(text):
        return tidl.read_quantizers(text, path)
    raise InputError(
        f"{path} is not a known file of encodings. Give a QDQ .onnx model, an AIMET .encodings file, "
        "a TensorRT calibration cache, an RKNN quantization.cfg or a TIDL quantization prototxt."
    )


class ImportedEncodings(NamedTuple):
    """A file's encodings, with `notes` for the report. `file` is their QDQ model, unless that is the model itself."""

    recorded: Recorded
    notes: list[str]
    file: QdqFile | None = None


def import_encodings(path: Path, model: Model, network: Network, target: Target) -> ImportedEncodings:
    """The encodings of a QDQ, AIMET, TensorRT or TIDL file."""
    path = Path(path)
    if model.recorded and model.files and path.is_file() and path.samefile(model.path):
        return ImportedEncodings(model.recorded, [])
    if path.is_file() and is_tflite(path):
        raise InputError(f"{path} is a whole model, and its encodings are not carried over to another. {RUN_THE_FILE}")
    if is_onnx(path):
        placed = place_by_structure(path, model, network, target)
    else:
        placed = place_by_name(read_encodings(path), path, model, network)
    return ImportedEncodings(*assemble(placed, path, model, network, target), placed.file)
