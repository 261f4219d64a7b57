"""LiteRT's convolutions, matrix products, pools and resizing."""

import math
from functools import partial

import numpy as np

from quantscope.core import Encoding, Shape, Tensor
from quantscope.model.recorded import DynamicRounding
from quantscope.model.tflite.builder import TO_FIRST, UnreadForm
from quantscope.model.tflite.call import Call, Translation
from quantscope.model.tflite.flatbuffer import TRANSPOSED_WITH_BIAS


def _pair(call: Call, height: str, width: str) -> list[int]:
    values = [call.option(height, 1), call.option(width, 1)]
    if min(values) < 1:
        raise ValueError(f"{height} and {width} are {values}")
    return values


def _pads(call: Call, size: Shape, reach: Shape) -> list[int]:
    """SAME puts the odd one at the end."""
    if call.option("Padding", "SAME") == "VALID":
        return [0] * 4
    spans = zip(size, _pair(call, "StrideH", "StrideW"), reach, strict=True)
    totals = [max(0, (length - 1) // stride * stride + wide - length) for length, stride, wide in spans]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _bias(call: Call, position: int, source: int, channels: int) -> list[str]:
    """Kernels add its codes to their sums as they are, whatever scale the file gives them."""
    if not call.has(position):
        return []
    bias, graph = call.tensor(position), call.graph
    if call.shape(position) != (channels,):
        raise ValueError(f"its bias has the shape {list(call.shape(position))}")
    if bias.dtype.kind == "f":
        return [graph.read(bias)]
    left, right = call.tensor(source).encoding, call.tensor(1).encoding
    if left is None or right is None:
        raise ValueError("its bias is integer, but a factor has no scale")
    return [graph.constant(Tensor(graph.setting(bias), Encoding.of(bias.dtype, left.scale * right.scale, 0, 0)))]


def _product(call: Call, op: str, inputs: list[str], rounding: DynamicRounding, **attributes: object) -> str:
    """With float inputs and integer weights, LiteRT's hybrid kernels round the input as it comes, by `rounding`."""
    result = call.graph.add(op, *inputs, **attributes)
    is_hybrid = call.tensor(1).encoding is not None and call.operator.outputs[0].dtype.kind == "f"
    if is_hybrid and result not in call.graph.constants:
        call.graph.dynamic[len(call.graph.nodes) - 1] = rounding
    return result


def _convolution(call: Call, depthwise: bool) -> str:
    call.channels_first, graph = True, call.graph
    weights = graph.transpose(graph.read(call.tensor(1)), (3, 0, 1, 2) if depthwise else TO_FIRST)
    (channels, depth, *kernel), (_, *size, given) = graph.shapes[weights], call.shape()
    groups, dilations = given // depth, _pair(call, "DilationHFactor", "DilationWFactor")
    if groups * depth != given or channels % groups:
        raise ValueError(f"its weights do not fit {given} channels")
    reach = tuple((taps - 1) * step + 1 for taps, step in zip(kernel, dilations, strict=True))
    encoding = call.tensor(1).encoding
    symmetric = not depthwise and encoding is not None and encoding.axis is None
    return _product(
        call,
        "Conv",
        [call.read(), weights, *_bias(call, 2, 0, channels)],
        DynamicRounding(axes=(1, 2, 3), symmetric=symmetric),
        kernel_shape=kernel,
        strides=_pair(call, "StrideH", "StrideW"),
        dilations=dilations,
        pads=_pads(call, tuple(size), reach),
        group=groups,
    )


def _transposed_convolution(call: Call, source: int, bias: int) -> str:
    """LiteRT's own takes the output's shape before its `source`. MediaPipe's gives all that the windows reach."""
    call.channels_first, graph, (_, *size, given) = True, call.graph, call.shape(source)
    weights = graph.transpose(graph.read(call.tensor(1)), (3, 0, 1, 2))
    (depth, channels, *kernel), strides = graph.shapes[weights], _pair(call, "StrideH", "StrideW")
    if depth != given:
        raise ValueError(f"its weights do not fit {given} channels")
    full = np.multiply(np.subtract(size, 1), strides) + kernel
    wanted = call.integers(0)[1:3] if source else full.tolist()
    if not source and call.option("Padding") == "SAME" and kernel != strides:
        raise UnreadForm("pads windows that overlap")
    before = _pads(call, tuple(wanted), tuple(kernel))[:2]
    after = full - before - wanted
    return _product(
        call,
        "ConvTranspose",
        [call.read(source), weights, *_bias(call, bias, source, channels)],
        DynamicRounding(axes=(1, 2, 3)),
        kernel_shape=kernel,
        strides=strides,
        pads=before + np.maximum(after, 0).tolist(),
        output_padding=np.maximum(-after, 0).tolist(),
    )


def _by_row(call: Call) -> DynamicRounding:
    return DynamicRounding(axes=(-1,), symmetric=not call.option("AsymmetricQuantizeInputs"))


def _fully_connected(call: Call) -> str:
    if call.option("WeightsFormat"):
        raise UnreadForm("has shuffled weights")
    graph, (channels, depth) = call.graph, call.shape(1)
    bias = _bias(call, 2, 0, channels)
    if call.option("KeepNumDims") and len(call.shape()) != 2:
        result = _product(call, "MatMul", [call.read(), graph.transpose(call.read(1), (1, 0))], _by_row(call))
        return graph.add("Add", result, *bias) if bias else result
    rows, rest = divmod(math.prod(call.shape()), depth)
    if rest:
        raise ValueError(f"its weights do not fit the shape {list(call.shape())}")
    inputs = [graph.reshape(call.read(), (rows, depth)), call.read(1), *bias]
    return _product(call, "Gemm", inputs, _by_row(call), transB=1)


def _batch_matmul(call: Call) -> str:
    factors = []
    for name, option in zip(call.read_all(), ("AdjX", "AdjY"), strict=True):
        *batch, rows, columns = range(len(call.graph.shapes[name]))
        factors.append(call.graph.transpose(name, (*batch, columns, rows)) if call.option(option) else name)
    return _product(call, "MatMul", factors, _by_row(call))


def _pool(call: Call, op: str) -> str:
    call.channels_first, kernel = True, _pair(call, "FilterHeight", "FilterWidth")
    pads = _pads(call, call.shape()[1:3], tuple(kernel))
    return call.graph.add(op, call.read(), kernel_shape=kernel, strides=_pair(call, "StrideH", "StrideW"), pads=pads)


def _resize(call: Call, mode: str) -> str:
    call.channels_first, (batch, _, _, channels) = True, call.shape()
    corners, centres = call.option("AlignCorners"), call.option("HalfPixelCenters")
    if corners and centres:
        raise UnreadForm("has both align_corners and half_pixel_centers")
    places = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    nearest = {"nearest_mode": "round_prefer_ceil" if corners or centres else "floor"} if mode == "nearest" else {}
    sizes = call.graph.constant([batch, channels, *call.integers(1)])
    return call.graph.add(
        "Resize", call.read(), "", "", sizes, mode=mode, coordinate_transformation_mode=places, **nearest
    )


def _blocks(call: Call, op: str) -> str:
    call.channels_first = True
    return call.graph.add(op, call.read(), blocksize=_pair(call, "BlockSize", "BlockSize")[0])


def _local_response_norm(call: Call) -> str:
    call.channels_first, size = True, 2 * call.option("Radius") + 1
    settings = {"alpha": call.option("Alpha") * size, "beta": call.option("Beta"), "bias": call.option("Bias")}
    return call.graph.add("LRN", call.read(), size=size, **settings)


PRODUCTS: dict[str, Translation] = {
    "CONV_2D": partial(_convolution, depthwise=False),
    "DEPTHWISE_CONV_2D": partial(_convolution, depthwise=True),
    "TRANSPOSE_CONV": partial(_transposed_convolution, source=2, bias=3),
    TRANSPOSED_WITH_BIAS: partial(_transposed_convolution, source=0, bias=2),
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "AVERAGE_POOL_2D": partial(_pool, op="AveragePool"),
    "MAX_POOL_2D": partial(_pool, op="MaxPool"),
    "RESIZE_BILINEAR": partial(_resize, mode="linear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, mode="nearest"),
    "DEPTH_TO_SPACE": partial(_blocks, op="DepthToSpace"),
    "SPACE_TO_DEPTH": partial(_blocks, op="SpaceToDepth"),
    "LOCAL_RESPONSE_NORMALIZATION": _local_response_norm,
}
