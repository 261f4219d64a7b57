"""TensorFlow's converter quantizes the fp32 model by itself, and each of LiteRT's runtimes runs the result."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from conformance_targets import Job, Setup

INSTALL = [["ai-edge-litert==2.4.1", "tflite-micro", "tensorflow==2.22.*", "onnx"]]
SETUPS = [
    Setup("litert", "litert", 0.5, options={"runtime": "reference"}),
    Setup("litert-xnnpack", "litert-xnnpack", 0.5, options={"runtime": "xnnpack"}),
    Setup("litert-micro", "litert-micro", 0.5, options={"runtime": "micro"}),
    Setup("litert-w8a16", "litert", 0.5, {"precision": "w8a16"}, options={"runtime": "reference", "is_16x8": True}),
]
_ARENA_BYTES = 2**26


def run(job: Job) -> Iterator[list[np.ndarray]]:
    is_16x8 = job.options.get("is_16x8", False)
    path = Path(job.folder) / ("model_16x8.tflite" if is_16x8 else "model.tflite")
    if not path.exists():
        from conformance_targets._to_tflite import convert

        path.write_bytes(convert(job.model, job.calibration_samples(), is_16x8))
    yield from (_on_micro if job.options["runtime"] == "micro" else _on_litert)(path, job)


def _on_litert(path: Path, job: Job) -> Iterator[list[np.ndarray]]:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_REF if job.options["runtime"] == "reference" else OpResolverType.AUTO
    interpreter = Interpreter(str(path), experimental_op_resolver_type=kernels, num_threads=1)
    interpreter.allocate_tensors()
    for feed in job.samples():
        for details, values in zip(interpreter.get_input_details(), feed.values(), strict=True):
            interpreter.set_tensor(details["index"], values)
        interpreter.invoke()
        yield [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def _on_micro(path: Path, job: Job) -> Iterator[list[np.ndarray]]:
    import onnx
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_file(str(path), arena_size=_ARENA_BYTES)
    outputs = len(onnx.load(job.model).graph.output)
    for feed in job.samples():
        for place, values in enumerate(feed.values()):
            interpreter.set_input(values, place)
        interpreter.invoke()
        yield [interpreter.get_output(place) for place in range(outputs)]
