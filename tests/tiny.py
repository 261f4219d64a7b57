"""Builds small models and configs for tests."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

import quantscope
from quantscope.model.load import load_model
from quantscope.model.network import build_network
from quantscope.targets.profile import load_target


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def save_model(folder, text, opset=17, file="model.onnx", domains="", **constants):
    """`text` is a graph in ONNX's text syntax. Python floats among the constants become float32."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]> {text}')
    for name, value in constants.items():
        array = np.asarray(value)
        as_float32 = array.dtype == np.float64 and not isinstance(value, np.ndarray)
        model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32) if as_float32 else array, name))
    onnx.save(model, folder / file)
    return folder / file


def network_of(path, target="generic", **feed):
    model = load_model(path).verified({"0": feed})
    return build_network(model, load_target(target), model.prepare(feed))


def config_for(model, arrays, schemes=None, **keys):
    """A config that calibrates on, compares and evaluates all of `arrays`."""
    np.savez(data := model.parent / "data.npz", **arrays)
    return {
        "model": str(model),
        "engine": "onnxruntime",
        "cache": False,
        "data": {"eval": {"arrays": str(data)}, "calibration": {"arrays": str(data)}},
        "schemes": schemes or {"int8": {"precision": "int8"}},
        "compare": {"samples": "all"},
        **keys,
    }


def run_scheme(model, arrays, **scheme):
    """The run of one scheme, int8 unless it says otherwise."""
    scheme = scheme if "encodings" in scheme else {"precision": "int8", **scheme}
    return quantscope.evaluate(config_for(model, arrays, {"run": scheme})).runs["run"]


def rows_of(run):
    return {row.name: row for row in run.layers}


def reference_outputs(path, feed, names=None):
    """Tensors from plain onnxruntime on the user's file, without optimizations."""
    model = onnx.load(path)
    known = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names or () if name not in known)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(names, feed)


def sqnr(reference, values):
    reference = np.asarray(reference, np.float64)
    return 10 * np.log10(np.sum(reference**2) / np.sum((reference - values) ** 2))


def small_cnn(folder):
    """Conv + Relu, Conv, Add + Relu, pooling and a classifier, for inputs of shape [N, 3, 8, 8]."""
    text = """cnn (float[N, 3, 8, 8] x) => (float[N, 10] y) {
        [conv1] a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
        [relu1] r = Relu(a)
        [conv2] b = Conv<pads = [1, 1, 1, 1]>(r, w2, b2)
        [add] s = Add(b, r)
        [relu2] t = Relu(s)
        [pool] p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(t)
        [flatten] f = Flatten(p)
        [fc] y = Gemm<transB = 1>(f, w3, b3)
    }"""
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 8, 3, 3), "b2": (8,), "w3": (10, 128), "b3": (10,)}
    weights = {name: normal(*shape, seed=seed, scale=0.15) for seed, (name, shape) in enumerate(shapes.items(), 1)}
    return save_model(folder, text, **weights)


def command(*arguments, cwd=None):
    """quantscope as a process of its own."""
    line = [sys.executable, "-m", "quantscope", *map(str, arguments)]
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True, check=False)
