"""Reads weights of 4 bits or with a scale for each block: from DequantizeLinear, and from MatMulNBits."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import helper

from quantscope.core import Array, Encoding, InputError, Tensor
from quantscope.core.encoding import Blocks
from quantscope.core.formats import INT4, format_of
from quantscope.model.graph import Graph, Namer, Node
from quantscope.model.session import OrtSession

FOUR_BITS = {format.exact_dtype: format for format in (INT4, replace(INT4, signed=False))}


def is_low_bit(dequantize: Node, codes: Array) -> bool:
    return codes.dtype in FOUR_BITS or (codes.dtype.kind in "iu" and bool(dequantize.attribute("block_size", 0)))


def low_bit_weights(dequantize: Node, constants: Mapping[str, Array]) -> Tensor:
    """Of a DequantizeLinear that onnxruntime has run, so that its shapes are sound."""
    codes, scale = (constants[name] for name in dequantize.inputs[:2])
    format = FOUR_BITS.get(codes.dtype) or format_of(codes.dtype)
    codes = codes.astype(format.dtype)
    given = constants.get(dequantize.input(2), np.zeros(scale.shape))
    zero_point: Array = given.astype(np.int64).reshape(scale.shape)
    axis, size = dequantize.attribute("axis", 1) % (codes.ndim or 1), dequantize.attribute("block_size", 0)
    blocks = Blocks(size, codes.shape[axis]) if size else None
    if blocks and scale.ndim == 2 and scale.shape[axis] == 1:  # one block is a scale for each channel
        scale, zero_point, axis, blocks = scale.ravel(), zero_point.ravel(), 1 - axis, None
    if not np.isfinite(scale).all():
        raise InputError(f"node {dequantize.name!r} has a scale that is not finite. Quantize the model again.")
    if (scale <= 0).any():
        # onnxruntime gives a block's largest weight the lowest code, by a negative scale if need be.
        signs, zeros = Encoding.of(np.int64, np.sign(scale) + 2, zero_point, axis, blocks=blocks).broadcast(codes.ndim)
        mirror = int(sum(format.code_range))
        codes = np.select([signs == 1, signs == 2], [mirror - codes, zeros], codes).astype(format.dtype)
        scale, zero_point = np.where(scale, np.abs(scale), 1), np.where(scale < 0, mirror - zero_point, zero_point)
    return Tensor(codes, Encoding.in_format(format, scale, zero_point, axis, blocks))


def four_bit_codes(quantize: Node, graph: Graph) -> Array | None:
    """What a QuantizeLinear of constants gives, if that has 4 bits. A session cannot return them."""
    zero_point, named = graph.constants.get(quantize.input(2)), quantize.attribute("output_dtype")
    dtype = helper.tensor_dtype_to_np_dtype(named) if named else None if zero_point is None else zero_point.dtype
    if dtype is None or dtype not in FOUR_BITS:
        return None
    values, scale = (graph.constants[name] for name in quantize.inputs[:2])
    given = {"values": values, "scale": scale, "zero": np.zeros(scale.shape, np.int8)}
    if zero_point is not None:
        given["zero"] = zero_point.astype(np.int8)
    layout = {name: value for name, value in quantize.attributes.items() if name in ("axis", "block_size")}
    wide = Graph((Node("QuantizeLinear", tuple(given), ("codes",), layout),), (), ("codes",), given, graph.opsets)
    codes = OrtSession(wide, optimize=False).run({})["codes"]
    low, high = FOUR_BITS[dtype].code_range
    return np.asarray(np.clip(codes, low, high).astype(dtype))


def expand_matmul_nbits(node: Node, constants: dict[str, Array], namer: Namer) -> list[Node]:
    """A DequantizeLinear, a MatMul and any Add. Their constants are added to `constants`."""
    depth, outputs, size = (node.attribute(name) for name in ("K", "N", "block_size"))
    bits, zero_points = node.attribute("bits", 4), constants.get(node.input(3))
    if node.attribute("accuracy_level", 0) > 1:
        raise _refusal(node, f"`accuracy_level` {node.attribute('accuracy_level')}, at which it may round its input")
    if bits not in (4, 8) or node.input(4) or (zero_points is not None and zero_points.dtype != np.uint8):
        raise _refusal(node, "`g_idx`, float zero points, or neither 4 nor 8 bits")
    if not all(name in constants for name in node.inputs[1:4] if name):
        raise _refusal(node, "weights that are computed at run time")
    count, dtype = math.ceil(depth / size), replace(INT4, bits=bits, signed=False).exact_dtype

    def unpacked(packed: Array, length: int) -> Array:
        rows = packed.reshape(outputs, -1)
        rows = np.stack([rows & 15, rows >> 4], axis=-1).reshape(outputs, -1) if bits == 4 else rows
        return rows[:, :length].T.astype(dtype, order="C")

    # The last block is padded, and a missing zero point is the middle code.
    middle = np.full((count, outputs), 1 << bits - 1, np.uint8).astype(dtype)
    parts = {
        namer(f"{node.inputs[1]}#codes"): unpacked(constants[node.inputs[1]], depth),
        namer(f"{node.inputs[1]}#scale"): constants[node.inputs[2]].reshape(outputs, count).T.copy(),
        namer(f"{node.inputs[1]}#zero"): middle if zero_points is None else unpacked(zero_points, count),
    }
    constants |= parts
    weights, bias = namer(f"{node.inputs[1]}#real"), node.input(5)
    sums = namer(f"{node.outputs[0]}#sums") if bias else node.outputs[0]
    return [
        Node.make("DequantizeLinear", list(parts), [weights], axis=0, block_size=size),
        Node("MatMul", (node.inputs[0], weights), (sums,), sources=tuple((name, "MatMul") for name, _ in node.sources)),
        *([Node.make("Add", [sums, bias], node.outputs)] if bias else []),
    ]


def _refusal(node: Node, what: str) -> InputError:
    return InputError(
        f"node {node.name!r} is a MatMulNBits with {what}, which quantscope does not read. "
        "Quantize the model again without that, or in QDQ format."
    )
