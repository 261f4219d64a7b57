"""Makes a QDQ file with onnxruntime's quantizer, and shows the codes of any such file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
from conformance_targets import Job
from onnx import numpy_helper

from dump_tools import write_manifest

QDQ = "model_qdq.onnx"


def calibration_reader(job: Job) -> Any:
    from onnxruntime.quantization import CalibrationDataReader

    feeds = iter(job.calibration_samples())

    class Reader(CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feeds, None)

    return Reader()


def dump_codes(path: Path, job: Job, open_model: Callable[[Path], Callable[[dict], list]]) -> None:
    """Each QuantizeLinear's result becomes an output, named as the tensor that it rounds."""
    model = onnx.load(path)
    graph = model.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    producers = {name: node for node in graph.node for name in node.output}
    results = {producers[value.name].input[0]: value.name for value in graph.output}
    grids, places = {}, {}
    for node in (node for node in graph.node if node.op_type == "QuantizeLinear" and node.input[0] not in constants):
        name = results.get(node.output[0], node.input[0])
        # The HTP back end cannot give a Transpose's.
        if name in grids or (node.input[0] in producers and producers[node.input[0]].op_type == "Transpose"):
            continue
        scale, zero_point = (constants[operand] for operand in node.input[1:])
        grids[name], places[name] = (scale.item(), zero_point.item()), len(graph.output)
        element = onnx.helper.np_dtype_to_tensor_dtype(zero_point.dtype)
        graph.output.append(onnx.helper.make_tensor_value_info(node.output[0], element, None))
    onnx.save(model, tapped := Path("tapped.onnx"))
    run = open_model(tapped)
    write_manifest(({name: one[at] for name, at in places.items()} for one in map(run, job.samples())), grids)
