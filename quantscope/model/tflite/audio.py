"""LiteRT's fused LSTM, and the spectrum that audio models start with. Both are read in float only."""

import numpy as np
import onnx
from onnx import numpy_helper

from quantscope.core import Array
from quantscope.model.tflite.builder import UnreadForm
from quantscope.model.tflite.call import Call, Translation
from quantscope.model.tflite.flatbuffer import FileGraph, FileTensor

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
# The LSTM's inputs. Each range has the input, forget, cell and output gate.
_WEIGHTS, _RECURRENCE, _BIASES, _STATE = range(1, 5), range(5, 9), range(12, 16), range(18, 20)
_EXTRAS = {"peepholes": range(9, 12), "a projection": range(16, 18), "layer norms": range(20, 24)}
_KEEPS_MAGNITUDES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE")
# ONNX's own LSTM cannot clip its cell, which TensorFlow's converter always asks for.
_STEP = """step (float[{batch},{size}] h, float[{batch},{size}] c, float[{batch},{depth}] x)
    => (float[{batch},{size}] hidden, float[{batch},{size}] cell, float[{batch},{size}] y) {{
    projected = Gemm<transB=1>(x, weights, bias)
    recurrent = Gemm<transB=1>(h, recurrence)
    gates = Add(projected, recurrent)
    i, f, g, o = Split<axis=1, num_outputs=4>(gates)
    input_gate = Sigmoid(i)
    forget_gate = Sigmoid(f)
    candidate = Tanh(g)
    output_gate = Sigmoid(o)
    kept = Mul(forget_gate, c)
    written = Mul(input_gate, candidate)
    unclipped = Add(kept, written)
    cell = Clip(unclipped, low, high)
    squashed = Tanh(cell)
    hidden = Mul(output_gate, squashed)
    y = Identity(hidden)
}}"""


def stood_in_for(file: FileGraph) -> set[FileTensor]:
    """Tensors that need not be read: an LSTM's own state, and complex values of which only the magnitudes are used."""
    uses: dict[FileTensor | None, list[str]] = {tensor: ["output"] for tensor in file.outputs}
    for operator in file.operators:
        for tensor in operator.inputs:
            uses.setdefault(tensor, []).append(operator.kind)
    found = set[FileTensor]()
    for operator in file.operators:
        if operator.kind == LSTM:
            state = operator.inputs[_STATE.start : _STATE.stop]
            found.update(tensor for tensor in state if tensor and uses[tensor] == [LSTM])
        is_moved = operator.kind in _KEEPS_MAGNITUDES and not found.isdisjoint(operator.inputs)
        needs_no_phase = {*uses.get(operator.outputs[0], ())} <= {*_KEEPS_MAGNITUDES, "COMPLEX_ABS"}
        if (operator.kind == "RFFT2D" or is_moved) and needs_no_phase:
            found.add(operator.outputs[0])
    return found


def _lstm(call: Call) -> str:
    """Each sample starts from a state of zeros."""
    graph, axis = call.graph, int(not call.option("TimeMajor"))
    _refuse_other_lstms(call)
    shape = call.shape()
    if shape[axis] == 1:
        raise UnreadForm("takes one step, and so keeps its state from call to call")

    def stacked(positions: range) -> Array:
        return np.concatenate([graph.setting(call.tensor(position)) for position in positions])

    limit = call.option("CellClip") or np.finfo(np.float32).max
    constants = {"weights": stacked(_WEIGHTS), "recurrence": stacked(_RECURRENCE), "bias": stacked(_BIASES)}
    (rows, size), depth, batch = constants["recurrence"].shape, shape[2], shape[1 - axis]
    if (rows, *constants["weights"].shape, *constants["bias"].shape) != (4 * size, rows, depth, rows):
        raise ValueError(f"its weights do not fit {depth} inputs and {size} cells")
    body = onnx.parser.parse_graph(_STEP.format(batch=batch, size=size, depth=depth))
    for name, values in (constants | {"low": -limit, "high": limit}).items():
        body.initializer.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
    body = onnx.compose.add_prefix_graph(body, f"{graph.stem}/")
    zeros = [graph.constant(np.zeros((batch, size)), np.float32) for _ in _STATE]
    axes = {"scan_input_axes": [axis], "scan_output_axes": [axis]}
    return graph.add_several("Scan", [*zeros, call.read()], 3, body=body, num_scan_inputs=1, **axes)[2]


def _refuse_other_lstms(call: Call) -> None:
    if any(tensor and tensor.encoding for tensor in call.operator.inputs):
        raise UnreadForm("is quantized")
    forms = {f"has {name}": any(map(call.has, positions)) for name, positions in _EXTRAS.items()}
    forms["has no input gate"] = not call.has(_WEIGHTS.start)
    forms["has diagonal recurrent weights"] = call.option("DiagonalRecurrentTensors")
    forms["has another activation than tanh"] = call.option("FusedActivationFunction") != "TANH"
    if form := next((phrase for phrase, holds in forms.items() if holds), None):
        raise UnreadForm(form)


def _magnitudes(call: Call) -> str:
    """Taking them here, and not at the COMPLEX_ABS that follows, leaves no complex tensor."""
    graph, shape = call.graph, call.shape()
    if call.integers(1) != [1, shape[-1]] or shape[-2] != 1:
        raise UnreadForm("transforms two axes, or another length than its input's")
    parts = graph.add("DFT", graph.reshape(call.read(), (*shape, 1)), onesided=1)
    return graph.add("ReduceL2", parts, graph.constant([-1]), keepdims=0)


def _complex_abs(call: Call) -> str:
    if not call.tensor(0).obstacle:
        raise ValueError("its input is not complex")
    return call.read()


AUDIO: dict[str, Translation] = {LSTM: _lstm, "RFFT2D": _magnitudes, "COMPLEX_ABS": _complex_abs}
