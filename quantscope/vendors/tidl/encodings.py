"""TIDL's quantization prototxt, the file of `advanced_options:quant_params_proto_path`, and its encodings."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format

from quantscope.core import InputError
from quantscope.quant.imported.quantizers import Quantizer, Quantizers
from quantscope.vendors.tidl.records import CONVERTED, WITHOUT_TWIN, TensorRecord

# The fields that are read. Others are skipped.
_SCHEMA = """name: "tidl.proto"
message_type { name: "Network"
  field { number: 1 name: "num_layers" type: TYPE_INT32 }
  field { number: 2 name: "layers" type_name: "Layer" label: LABEL_REPEATED } }
message_type { name: "Layer"
  field { number: 1 name: "layer_name" type: TYPE_STRING }
  field { number: 2 name: "layer_type" type: TYPE_STRING }
  field { number: 3 name: "outputs" type_name: "Tensor" label: LABEL_REPEATED }
  field { number: 4 name: "weights" type_name: "Tensor" label: LABEL_REPEATED }
  field { number: 5 name: "bias" type_name: "Tensor" label: LABEL_REPEATED } }
message_type { name: "Tensor"
  field { number: 1 name: "element_type" type: TYPE_STRING }
  field { number: 2 name: "scale" type: TYPE_DOUBLE label: LABEL_REPEATED }
  field { number: 3 name: "zero_point" type: TYPE_INT64 label: LABEL_REPEATED }
  field { number: 4 name: "min" type: TYPE_DOUBLE }
  field { number: 5 name: "max" type: TYPE_DOUBLE }
  field { number: 6 name: "value" type: TYPE_DOUBLE label: LABEL_REPEATED } }
"""
_NETWORK = message_factory.GetMessages([text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())])["Network"]
_NUMBERED_TYPE = re.compile(r'"(?:[^"\\\n]|\\.)*"|(\belement_type\s*:\s*)([0-9]+)\b')


@dataclass(frozen=True)
class ProtoLayer:
    """One layer of the file. `weights` has one record for the tensor, or one a channel. `range` is its output's."""

    name: str
    type: str
    outputs: tuple[TensorRecord, ...]
    weights: tuple[TensorRecord, ...]
    range: tuple[float, float] | None
    bias: tuple[float, ...]


def is_prototxt(text: str) -> bool:
    return re.search(r"\blayers\s*:?\s*\{", text) is not None and "layer_name" in text


def parse_prototxt(text: str, path: Path) -> list[ProtoLayer]:
    """All layers in order, the trailing placeholders that repeat real names included."""
    # Older releases write the element type as a number. A string is matched first, so that no name is changed.
    text = _NUMBERED_TYPE.sub(lambda found: f'{found[1]}"{found[2]}"' if found[1] else found[0], text)
    try:
        root: Any = text_format.Parse(text, _NETWORK(), allow_unknown_field=True)
    except (text_format.ParseError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({str(error)[:200]}). Correct it, or copy it again.") from error
    if root.HasField("num_layers") and root.num_layers != len(root.layers):
        raise InputError(f"{path} has {len(root.layers)} of its {root.num_layers} layers. Copy it again.")
    layers = []
    for layer in root.layers:
        where = f"{path}, layer {layer.layer_name!r},"
        outputs = [_records(tensor, where)[0] for tensor in layer.outputs]
        weights = [record for tensor in layer.weights for record in _records(tensor, where)]
        ends = next(((one.min, one.max) for one in layer.outputs if one.HasField("min") and one.HasField("max")), None)
        bias = tuple(value for tensor in layer.bias for value in tensor.value)
        layers.append(ProtoLayer(layer.layer_name, layer.layer_type, tuple(outputs), tuple(weights), ends, bias))
    return layers


def _records(tensor: Any, where: str) -> list[TensorRecord]:
    scales, zero_points = list(tensor.scale) or [math.nan], list(tensor.zero_point) or [0]
    if len(zero_points) == 1:
        zero_points *= len(scales)
    if len(zero_points) != len(scales):
        raise InputError(f"{where} has {len(scales)} scales for {len(zero_points)} zero points. Copy the file again.")
    return [TensorRecord(where, tensor.element_type, *pair) for pair in zip(scales, zero_points, strict=True)]


def read_quantizers(text: str, path: Path) -> Quantizers:
    layers = parse_prototxt(text, path)
    while layers and layers[-1].type == "TIDL_DataLayer":  # placeholders for the outputs
        layers.pop()
    tensors: dict[str, Quantizer] = {}
    weights: dict[str, Quantizer] = {}
    for layer in layers:
        if layer.name in tensors or layer.type in (*WITHOUT_TWIN, "TIDL_ConstDataLayer"):
            continue
        if not layer.outputs:
            raise InputError(f"{path}, layer {layer.name!r}, has no `outputs`. Copy the file again.")
        tensors[layer.name] = _quantizer(layer.outputs[:1])
        # Before calibration has filled them in, weights are listed with no scale.
        if layer.weights and all(record.has_scale for record in layer.weights):
            weights[layer.name.removesuffix(CONVERTED)] = _quantizer(layer.weights)
    # Of a tensor's two forms around a data-convert layer, the accelerator computes with this one.
    converted = {name.removesuffix(CONVERTED): tensors.pop(name) for name in list(tensors) if name.endswith(CONVERTED)}
    for name, quantizer in converted.items():
        if quantizer.format.is_integer or name not in tensors:
            tensors[name] = quantizer
    return Quantizers("TIDL quantization prototxt", tensors, weights)


def _quantizer(records: Sequence[TensorRecord]) -> Quantizer:
    encodings = [record.encoding for record in records]
    scales, zero_points = [float(one.scale) for one in encodings], [int(one.zero_point) for one in encodings]
    return Quantizer.of(records[0].origin, encodings[0].dtype.kind, min(encodings[0].bits, 32), scales, zero_points)
