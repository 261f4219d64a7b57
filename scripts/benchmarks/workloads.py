"""The configs that the benchmarks of whole commands run: on real models, and on generated ones of any size."""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from quantscope import load_config

THREE_SCHEMES = {precision: {"precision": precision} for precision in ("int8", "int16", "amp")}
CLASSES = 10
_CHANNELS, _SIDE = 16, 16


def real_config(options: argparse.Namespace, name: str, **changes: Any) -> dict[str, Any]:
    """A config of the test data, with absolute paths, on the onnxruntime engine."""
    if not options.testdata or not (path := options.testdata / f"configs/{name}.yaml").exists():
        sys.exit(f"This section needs configs/{name}.yaml with its model and data. Pass --testdata.")
    config = load_config(path).model_dump(mode="json", include={"model", "data", "metrics"}, exclude_defaults=True)
    return {**config, "engine": "onnxruntime", "schemes": THREE_SCHEMES, **changes}


def fetched_model(options: argparse.Namespace, name: str) -> str:
    if not (path := options.models / f"{name}.onnx").exists():
        sys.exit(f"{path} is missing. Run `python scripts/fetch_models.py {name}`, or pass --models.")
    return str(path.resolve())


def write_residual_network(path: Path, nodes: int) -> str:
    """A classifier of about this many nodes: blocks of Conv, Relu, Conv and Add, each with weights of its own."""
    random, made, weights = np.random.default_rng(0), [], []
    blocks = nodes // 4 - 1

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        made.append(helper.make_node(op, inputs, [f"t{len(made)}"], f"/{op}_{len(made)}", **attributes))
        return made[-1].output[0]

    def weight(gain: float, *shape: int) -> str:
        values = random.normal(0, gain / np.sqrt(np.prod(shape[1:])), shape).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"w{len(weights)}"))
        return weights[-1].name

    def convolve(source: str, gain: float, channels: int = _CHANNELS) -> str:
        return add("Conv", source, weight(gain, _CHANNELS, channels, 3, 3), weight(gain / 10, _CHANNELS), pads=[1] * 4)

    stream = convolve("x", 1, channels=3)
    for _ in range(blocks):
        stream = add("Add", stream, convolve(add("Relu", convolve(stream, 1)), blocks**-0.5))
    add("Gemm", add("Flatten", add("GlobalAveragePool", stream)), weight(1, CLASSES, _CHANNELS), transB=1)
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 3, _SIDE, _SIDE])]
    outputs = [helper.make_tensor_value_info(made[-1].output[0], onnx.TensorProto.FLOAT, [1, CLASSES])]
    graph = helper.make_graph(made, "residual", inputs, outputs, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return str(path)


def write_samples(path: Path, count: int, seed: int = 0) -> dict[str, str]:
    """Random labelled inputs for that network, as a config's data source."""
    random = np.random.default_rng(seed)
    np.savez(path, x=random.standard_normal((count, 3, _SIDE, _SIDE), np.float32), label=np.arange(count) % CLASSES)
    return {"arrays": str(path)}
