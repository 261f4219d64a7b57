"""Restates an fp32 ONNX model in TensorFlow, operator by operator, and has TensorFlow's converter quantize it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

_UNARY = {"Relu": tf.nn.relu, "Sigmoid": tf.sigmoid, "Tanh": tf.tanh, "Identity": tf.identity}
_UNARY["HardSwish"] = lambda x: x * tf.nn.relu6(x + 3) * (1 / 6)
_BINARY = {
    "Add": tf.add,
    "Sub": tf.subtract,
    "Mul": tf.multiply,
    "Div": tf.divide,
    "Max": tf.maximum,
    "Min": tf.minimum,
}


@dataclass(frozen=True)
class _Image:
    """A 4-D tensor, held with its channels last so that the converter sees a convolution next to its activation."""

    tensor: Any


def convert(path: str, calibration: list[dict[str, np.ndarray]], is_16x8: bool = False) -> bytes:
    model, first = onnx.load(path), calibration[0]
    specs = [tf.TensorSpec(values.shape, values.dtype) for values in first.values()]
    function = tf.function(lambda *inputs: _restated(model, dict(zip(first, inputs, strict=True))), autograph=False)
    concrete = function.get_concrete_function(*specs)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: (list(feed.values()) for feed in calibration)
    wide = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
    converter.target_spec.supported_ops = [wide if is_16x8 else tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    return converter.convert()


def _restated(model: onnx.ModelProto, inputs: dict[str, Any]) -> list[Any]:
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | inputs | {"": None}
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    for node in model.graph.node:
        operands = [values[name] for name in node.input]
        if all(isinstance(operand, np.ndarray) for operand in operands):
            result = ReferenceEvaluator(node, opsets=opsets).run(None, dict(zip(node.input, operands, strict=True)))[0]
        elif (gelu := _gelu_input(node, model)) is not None:
            result = tf.nn.gelu(_plain(values[gelu]))
        else:
            attributes = {one.name: helper.get_attribute_value(one) for one in node.attribute}
            result = _operator(node.op_type, operands, attributes, opsets[""])
        values[node.output[0]] = result
    return [_plain(values[output.name]) for output in model.graph.output]


def _gelu_input(node: onnx.NodeProto, model: onnx.ModelProto) -> str | None:
    """x, if the node ends torch's spelling of GELU: x * (erf(x / sqrt(2)) + 1) * 0.5."""
    producers = {other.output[0]: other for other in model.graph.node}
    for op, operand in (("Mul", 0), ("Mul", 1), ("Add", 0), ("Erf", 0)):
        if node.op_type != op or node.input[operand] not in producers:
            return None
        node = producers[node.input[operand]]
    return node.input[0] if node.op_type == "Div" else None


def _plain(value: Any) -> Any:
    return tf.transpose(value.tensor, (0, 3, 1, 2)) if isinstance(value, _Image) else value


def _last(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.reshape((1,) * (4 - value.ndim) + value.shape).transpose(0, 2, 3, 1) if value.ndim else value
    return value.tensor if isinstance(value, _Image) else tf.transpose(value, (0, 2, 3, 1))


def _operator(op: str, operands: list[Any], attributes: dict[str, Any], opset: int) -> Any:
    if op in ("Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize"):
        return _Image(_spatial(op, _last(operands[0]), operands[1:], attributes))
    is_image = isinstance(operands[0], _Image)
    held, wrap = (_last, _Image) if is_image else (_plain, lambda tensor: tensor)
    if op in _UNARY:
        return wrap(_UNARY[op](held(operands[0])))
    if op in _BINARY:
        return wrap(_BINARY[op](*map(held, operands)))
    if op == "Clip" and [float(bound) for bound in operands[1:]] == [0, 6]:
        return wrap(tf.nn.relu6(held(operands[0])))
    if op == "Concat":
        axis = (0, 3, 1, 2)[attributes["axis"]] if is_image else attributes["axis"]
        return wrap(tf.concat([held(operand) for operand in operands], axis))
    return _in_onnx_layout(op, _plain(operands[0]), [_plain(operand) for operand in operands[1:]], attributes, opset)


def _spatial(op: str, x: Any, rest: list[Any], attributes: dict[str, Any]) -> Any:
    if op == "GlobalAveragePool":
        return tf.reduce_mean(x, (1, 2), keepdims=True)
    if op == "Resize":
        size = rest[2][2:] if rest[2:] else np.array(x.shape[1:3]) * rest[1][2:]
        if attributes.get("mode", b"nearest") == b"nearest":
            return tf.raw_ops.ResizeNearestNeighbor(images=x, size=size.astype(np.int32))
        return tf.image.resize(x, size.astype(np.int32))
    strides, (top, left, bottom, right) = attributes.get("strides", [1, 1]), attributes.get("pads", [0] * 4)
    padding = "SAME" if attributes.get("auto_pad") == b"SAME_UPPER" else "VALID"
    if top or left or bottom or right:
        if op == "AveragePool" and not attributes.get("count_include_pad"):
            raise NotImplementedError("AveragePool that leaves its padding out of the count")
        # Mirrored values are in the window anyway, so they change no maximum.
        x = tf.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)], "SYMMETRIC" if op == "MaxPool" else "CONSTANT")
    if op != "Conv":
        return (tf.nn.max_pool2d if op == "MaxPool" else tf.nn.avg_pool2d)(
            x, attributes["kernel_shape"], strides, padding
        )
    weights, dilations = rest[0], attributes.get("dilations", [1, 1])
    if attributes.get("group", 1) == len(weights) == x.shape[3] > 1:
        y = tf.nn.depthwise_conv2d(x, weights.transpose(2, 3, 0, 1), [1, *strides, 1], padding, dilations=dilations)
    else:
        y = tf.nn.conv2d(x, weights.transpose(2, 3, 1, 0), strides, padding, dilations=dilations)
    return tf.nn.bias_add(y, rest[1]) if rest[1:] else y


def _in_onnx_layout(op: str, x: Any, rest: list[Any], attributes: dict[str, Any], opset: int) -> Any:
    shape = list(x.shape)
    match op:
        case "Shape":
            return np.array(shape, np.int64)
        case "Reshape":
            return tf.reshape(x, [int(size) or shape[axis] for axis, size in enumerate(rest[0])])
        case "Flatten":
            return tf.reshape(x, [int(np.prod(shape[: attributes.get("axis", 1)])), -1])
        case "Transpose":
            return tf.transpose(x, attributes["perm"])
        case "Gather" if rest[0].ndim == 0:
            # In three axes, since tflite-micro slices no more than four.
            axis = attributes.get("axis", 0) % len(shape)
            rows = tf.reshape(x, [int(np.prod(shape[:axis])), shape[axis], -1])
            return tf.reshape(rows[:, int(rest[0])], shape[:axis] + shape[axis + 1 :])
        case "Pad" if attributes.get("mode", b"constant") == b"constant" and not rest[2:]:
            return tf.pad(
                x, rest[0].reshape(2, -1).T.astype(np.int32), constant_values=rest[1].item() if rest[1:] else 0
            )
        case "MatMul":
            return tf.matmul(x, rest[0])
        case "Gemm":
            return tf.matmul(x, rest[0].T if attributes.get("transB") else rest[0]) + rest[1]
        case "Softmax" if opset >= 13 or attributes.get("axis", 1) % len(shape) == len(shape) - 1:
            return tf.nn.softmax(x, attributes.get("axis", -1))
        case "LogSoftmax" if opset >= 13:
            return tf.nn.log_softmax(x, attributes.get("axis", -1))
        case "LpNormalization" if attributes.get("p", 2) == 2:
            return tf.math.l2_normalize(x, attributes.get("axis", -1))
        case "ReduceMean":
            return tf.reduce_mean(x, attributes["axes"], keepdims=bool(attributes.get("keepdims", 1)))
        case "Erf":
            return tf.math.erf(x)
        case "LayerNormalization":  # as Keras spells it; LiteRT has no such operator
            mean, variance = tf.nn.moments(x, [-1], keepdims=True)
            return tf.nn.batch_normalization(x, mean, variance, rest[1], rest[0], attributes.get("epsilon", 1e-5))
    raise NotImplementedError(f"{op} with {attributes}")
