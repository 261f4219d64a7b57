"""A pretend device for tests of traces: plain onnxruntime and numpy, with nothing from quantscope's own engines."""

import json

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from tiny import normal, save_model

import quantscope


def cnn(folder):
    """Four Conv layers with a residual sum, pooling and a classifier, for inputs of shape [N, 3, 12, 12]."""
    text = """cnn (float[N, 3, 12, 12] x) => (float[N, 10] y) {
        [conv1] a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
        [relu1] r1 = Relu(a)
        [conv2] b = Conv<pads = [1, 1, 1, 1]>(r1, w2, b2)
        [relu2] r2 = Relu(b)
        [conv3] c = Conv<pads = [1, 1, 1, 1]>(r2, w3, b3)
        [add] s = Add(c, r1)
        [relu3] r3 = Relu(s)
        [conv4] d = Conv<pads = [1, 1, 1, 1]>(r3, w4, b4)
        [relu4] r4 = Relu(d)
        [pool] p = MaxPool<kernel_shape = [4, 4], strides = [4, 4]>(r4)
        [flatten] f = Flatten(p)
        [fc] y = Gemm<transB = 1>(f, w5, b5)
    }"""
    shapes = {"w1": (10, 3, 3, 3), "w5": (10, 90)} | dict.fromkeys(("w2", "w3", "w4"), (10, 10, 3, 3))
    shapes |= dict.fromkeys(("b1", "b2", "b3", "b4", "b5"), (10,))
    weights = {name: normal(*shape, seed=seed, scale=0.15) for seed, (name, shape) in enumerate(shapes.items(), 1)}
    return save_model(folder, text, **weights)


CNN_TENSORS = ("r1", "r2", "c", "r3", "r4", "p", "f", "y")
IMAGES = normal(3, 3, 12, 12, seed=99)


def weights_of(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def run_board(path, samples, tensors=CNN_TENSORS, bits=8, weights=None, pads=None, faults=None):
    """Runs node by node on stacked samples, and rounds each of `tensors`. Returns name -> (codes, scale).

    `weights` replaces constants, `pads` a node's padding, and `faults` holds a function for a tensor's values.
    """
    model = onnx.load(path)
    values = weights_of(path) | (weights or {})
    if bits:
        values |= {name: np.multiply(*_rounded(array, 8)) for name, array in values.items() if name.startswith("w")}
    values |= samples if isinstance(samples, dict) else {"x": samples}
    dump = {}
    for node in model.graph.node:
        if node.name in (pads or {}):
            next(one for one in node.attribute if one.name == "pads").ints[:] = pads[node.name]
        name = node.output[0]
        values[name] = (faults or {}).get(name, np.asarray)(_run_node(model, node, values)).astype(np.float32)
        if name in tensors:
            dump[name] = _rounded(values[name], bits) if bits else (values[name], None)
            values[name] = np.multiply(*dump[name], dtype=np.float32) if bits else values[name]
    return dump


def _rounded(values, bits):
    scale = np.float32(np.abs(values).max() / (2 ** (bits - 1) - 1))
    return np.rint(values / scale).astype(f"int{bits}"), scale


def _run_node(model, node, values):
    feed = {name: np.asarray(values[name]) for name in node.input}
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in feed.items()
    ]
    graph = onnx.helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=node.output[0])])
    alone = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(alone.SerializeToString(), options).run(None, feed)[0]


def numbered(dump):
    return {f"t{number}": held for number, held in enumerate(dump.values())}


def save_dump(folder, dump, store=np.asarray):
    """As a native trace. `store` turns one sample's tensor into the device's layout."""
    entries, count = [], len(next(iter(dump.values()))[0])
    for number, (name, (codes, scale)) in enumerate(dump.items()):
        for sample in range(count):
            stored = np.ascontiguousarray(store(codes[sample : sample + 1]))
            (folder / str(sample)).mkdir(parents=True, exist_ok=True)
            stored.tofile(folder / str(sample) / f"{number}.bin")
        entry = {"name": name, "file": f"{{sample}}/{number}.bin", "dtype": stored.dtype.name, "shape": stored.shape}
        entries.append(entry if scale is None else entry | {"scale": float(scale), "zero_point": 0})
    manifest = {"format": "quantscope-trace", "version": 1, "samples": list(map(str, range(count))), "tensors": entries}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def save_inputs(model, samples=IMAGES, **more):
    np.savez(model.parent / "inputs.npz", x=samples, **more)
    return model.parent / "inputs.npz"


def judge(model, dump, samples=IMAGES, store=np.asarray, **options):
    """The run that `quantscope.compare` gives for a dump."""
    trace = save_dump(model.parent / "dump", dump, store)
    return quantscope.compare(model, trace, inputs=save_inputs(model, samples), **options).runs["device"]


def blamed(run):
    return [(finding.kind, finding.layer) for finding in run.findings]


def matches(run):
    return {row.trace_name: row.tensor for row in run.layers}
