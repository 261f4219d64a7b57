"""Writes a faulty layer as a model of its own, with what the device read and wrote, to send to the vendor."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from quantscope.compare.rows import encoding_fields
from quantscope.core import Array, InputSpec
from quantscope.device.diagnosis.diagnosis import Diagnosis
from quantscope.model import Segment
from quantscope.model.proto import to_proto
from quantscope.vendors.native.writer import save_arrays

_INLINE_BYTES = 2**30
_FILES = {
    "model.onnx": "the layer in fp32",
    "inputs.npz": "what the device fed it, dequantized and in the model's layout",
    "expected.npz": "what model.onnx gives for those inputs",
    "device.npz": "what the device gave, dequantized and in the model's layout",
    "codes.npz": "the device's inputs and output as it held them, in its own layout and under its own names",
}


def write_reproducer(folder: Path, diagnosis: Diagnosis, tensor: str, message: str) -> None:
    """On the sample where the layer is worst."""
    view, matched, segment = diagnosis.view, diagnosis.matched, diagnosis.matched.segment(tensor)
    position = diagnosis.results[tensor].worst
    read = view.inputs(segment, position)
    inputs = {spec.name: read[spec.name] for spec in segment.graph.inputs}
    expected = segment.run(inputs)
    entries = {name: matched.matches[name].entry for name in (*segment.sources, tensor)}
    stored = {name: entry.read(position) for name, entry in entries.items()}

    folder.mkdir(parents=True)
    _save_model(folder / "model.onnx", segment, inputs, expected[tensor])
    save_arrays(folder / "inputs.npz", inputs)
    save_arrays(folder / "expected.npz", expected)
    save_arrays(folder / "device.npz", {tensor: view.tensor(tensor, position).as_operand()})
    save_arrays(folder / "codes.npz", {entries[name].name: held.codes for name, held in stored.items()})
    tensors: dict[str, Any] = {
        name: {
            "trace_name": entries[name].name,
            "dtype": held.codes.dtype.name,
            "layout": str(matched.matches[name].layout),
            **encoding_fields(held.encoding),
        }
        for name, held in stored.items()
    }
    facts = {"fault": message, "sample": matched.trace.samples[position], "tensors": tensors, "files": _FILES}
    (folder / "fault.json").write_text(json.dumps(facts, indent=1) + "\n", encoding="utf-8")


def _save_model(path: Path, segment: Segment, inputs: Mapping[str, Array], output: Array) -> None:
    specs = tuple(InputSpec(name, values.dtype, values.shape) for name, values in inputs.items())
    graph = replace(segment.graph, inputs=specs)
    model = to_proto(graph)
    taken = set()
    for made, node in zip(model.graph.node, graph.nodes, strict=True):
        made.name = made.name if node.name in taken else node.name
        taken.add(made.name)
    element = onnx.helper.np_dtype_to_tensor_dtype(output.dtype)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(graph.outputs[0], element, output.shape))
    is_large = graph.constant_bytes > _INLINE_BYTES
    onnx.save(model, path, save_as_external_data=is_large, location="model.data")
