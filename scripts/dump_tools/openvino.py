"""OpenVINO's CPU plugin in float32, with every node's result as an output."""

import onnx
from conformance_targets import Job

from dump_tools import Setup, write_manifest

# Without its telemetry package, which reports each import.
INSTALL = [["numpy", "onnx"], ["--no-deps", "openvino"]]
SETUPS = [Setup("openvino-fp32")]


def dump(job: Job) -> None:
    import openvino

    model = onnx.shape_inference.infer_shapes(onnx.load(job.model))
    graph = model.graph
    computed = {name for node in graph.node if node.op_type != "Constant" for name in node.output}
    floats = [one for one in graph.value_info if one.name in computed and one.type.tensor_type.elem_type == 1]
    values = [*floats, *onnx.load(job.model).graph.output]
    del graph.output[:]
    graph.output.extend(values)
    onnx.save(model, "tapped.onnx")
    compiled = openvino.Core().compile_model("tapped.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    write_manifest(({one.name: result[one.name] for one in values} for result in map(compiled, job.samples())), {})
