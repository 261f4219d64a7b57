"""TensorFlow's converter quantizes the model, and LiteRT keeps every tensor."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from conformance_targets import Job, litert

from dump_tools import Setup, write_manifest

INSTALL = litert.INSTALL
SETUPS = [
    Setup("litert-reference", "litert", {"kernels": "BUILTIN_REF"}),
    Setup("litert-xnnpack", "litert-xnnpack", {"kernels": "BUILTIN"}),
]


def dump(job: Job) -> None:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    path = Path(job.folder) / "model.tflite"
    if not path.exists():
        from conformance_targets._to_tflite import convert

        path.write_bytes(convert(job.model, job.calibration_samples()))
    kernels = OpResolverType[job.options["kernels"]]
    interpreter = Interpreter(str(path), experimental_op_resolver_type=kernels, experimental_preserve_all_tensors=True)
    written = dict.fromkeys(int(index) for op in interpreter._get_ops_details() for index in op["outputs"])
    interpreter.allocate_tensors()
    details = {one["index"]: one for one in interpreter.get_tensor_details()}
    names = {index: details[index]["name"] for index in written}

    def samples() -> Iterator[dict[str, np.ndarray]]:
        for feed in job.samples():
            for given, values in zip(interpreter.get_input_details(), feed.values(), strict=True):
                interpreter.set_tensor(given["index"], values)
            interpreter.invoke()
            yield {name: interpreter.get_tensor(index) for index, name in names.items()}

    grids = {name: details[index]["quantization"] for index, name in names.items()}
    write_manifest(samples(), {name: grid for name, grid in grids.items() if grid[0]})
