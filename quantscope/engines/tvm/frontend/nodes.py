"""One ONNX node in Relax: by TVM's importer, but for the operators whose geometry, types or sums we must control."""

import contextlib
import io
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from quantscope.core import Array, Shape, cause_of
from quantscope.engines.tvm.frontend.windows import convolve, spread_out
from quantscope.engines.tvm.passes.body import Expr, constant, static_shape
from quantscope.model import Node, operators
from quantscope.quant.integer.window import Window, average_counts, untransposed

op = relax.op
_CONVERTERS = onnx_frontend._get_convert_map()
_TESTED = frozenset(
    {
        *("Conv", "Gemm", "MatMul", "GlobalAveragePool", "LayerNormalization", "Softmax"),
        *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Relu", "Clip", "Sigmoid", "Tanh", "Erf", "Exp"),
        *("Reshape", "Flatten", "Transpose", "Concat", "Gather", "Identity"),
    }
)
_INDEXED = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")


class Unsupported(Exception):
    """Why a node cannot be imported. The text continues a sentence about that node."""


@dataclass(frozen=True)
class Site:
    """A node with its inputs: arrays where they are constant, and None where they are left out."""

    builder: Any
    node: Node
    inputs: Sequence[Expr | Array | None]
    opset: int

    def given(self, position: int) -> Expr | Array | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def tensor(self, position: int) -> Expr:
        value = self.given(position)
        return constant(value) if isinstance(value, np.ndarray) else value

    def shape(self, position: int) -> Shape:
        value = self.inputs[position]
        return value.shape if isinstance(value, np.ndarray) else static_shape(value) or ()

    def dtype(self, position: int) -> str:
        value: Any = self.inputs[position]
        return str(value.dtype if isinstance(value, np.ndarray) else value.ty.dtype)

    def setting(self, position: int) -> Array | None:
        value = self.given(position)
        if value is not None and not isinstance(value, np.ndarray):
            raise Unsupported(f"its input {self.node.inputs[position]!r} is not constant")
        return value

    def bounded_indices(self) -> tuple[Expr, Expr] | None:
        """For a node with computed indices: those kept inside the table, and flags for those that were outside it.

        TVM's kernels do not check an index, so they would read or write other memory.
        """
        node = self.node
        if node.op not in _INDEXED or isinstance(self.given(1), np.ndarray):
            return None
        if node.op.endswith("ND"):
            lengths = np.array(self.shape(0)[node.attribute("batch_dims", 0) :][: self.shape(1)[-1]])
        else:
            lengths = np.array(self.shape(0)[node.attribute("axis", 0)])
        zero, length, last = (constant(number, self.dtype(1)) for number in (0, lengths, lengths - 1))
        indices = self.tensor(1)
        indices = self.builder.emit(op.where(op.less(indices, zero), op.add(indices, length), indices))
        bounded = self.builder.emit(op.minimum(op.maximum(indices, zero), last))
        return bounded, op.not_equal(bounded, indices)


def check_operator(node: Node) -> None:
    if node.bodies:
        raise Unsupported("it has a subgraph")
    if node.domain or node.op not in _CONVERTERS or "Sequence" in node.op or "Optional" in node.op:
        raise Unsupported("it lacks that operator")
    if node.op in operators.DATA_DEPENDENT - {"TopK"}:
        raise Unsupported("the shape of its output is not fixed")
    # This goes wrong only on infinite values, which `audit` does not try.
    if node.op == "IsInf" and not (node.attribute("detect_negative", 1) and node.attribute("detect_positive", 1)):
        raise Unsupported("it ignores the sign of an infinity")


def is_doubtful(node: Node) -> bool:
    """Whether the node is of a form that our tests do not cover, so that `audit` must try it."""
    if node.kind in ("MaxPool", "AveragePool", "ConvTranspose"):
        is_implicit = node.attribute("auto_pad", "NOTSET") != "NOTSET" or "output_shape" in node.attributes
        return is_implicit or bool(node.attribute("ceil_mode", 0))
    return node.kind not in _TESTED or len(node.writes) > 1


def failure(error: Exception) -> str:
    return f"it fails on this form of the operator ({cause_of(error, 200)})"


def convert(site: Site) -> list[Expr]:
    """One tensor of a fixed shape for each of the node's outputs."""
    try:
        result = site.builder.normalize(_OWN.get(site.node.op, _by_tvm)(site))
        parts = [result]
        if isinstance(result, relax.Tuple):
            parts = list(result.fields)
        elif isinstance(result.ty, relax.TupleType):
            bundle = site.builder.emit(result)
            parts = [relax.TupleGetItem(bundle, place) for place in range(len(result.ty.fields))]
        parts = [site.builder.normalize(part) for part in parts[: len(site.node.outputs)]]
    except Unsupported:
        raise
    except Exception as error:  # the importer refuses with assertions and errors of every kind
        raise Unsupported(failure(error)) from error
    if any(site.node.outputs[len(parts) :]):
        raise Unsupported("it computes only some of that operator's outputs")
    if any(static_shape(part) is None for part in parts):
        raise Unsupported("the shape of its output is not fixed")
    if any(0 in (static_shape(part) or ()) for part in parts):
        raise Unsupported("its output is empty")
    return parts


def _by_tvm(site: Site) -> Expr:
    node = site.node
    attributes = onnx_frontend.ONNXGraphImporter._parse_attr(None, node.attributes.values())
    attributes["tvm_custom"] = {"name": node.name, "num_outputs": len(node.outputs)}
    inputs = onnx_frontend.onnx_input(site.tensor(position) for position in range(len(site.inputs)))
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        return _CONVERTERS[node.op].get_converter(site.opset)(site.builder, inputs, attributes, [{}, {}])


def _sum_type(site: Site) -> str:
    """Products of fp16 values are summed in float32."""
    return site.dtype(0).replace("float16", "float32")


def _convolution(site: Site) -> Expr:
    node, source, weights = site.node, site.tensor(0), site.tensor(1)
    size, (rows, columns, *kernel), groups = site.shape(0)[2:], site.shape(1), node.attribute("group", 1)
    window, steps = Window.of_convolution(node, size, tuple(kernel))
    if node.op == "ConvTranspose":
        source = spread_out(source, site.shape(0), site.dtype(0), steps, window, 0)
        # The equivalent Conv's weights have their first two axes swapped within each group, and are flipped.
        if isinstance(values := site.given(1), np.ndarray):
            weights = constant(untransposed(values, groups))
        else:
            weights = op.permute_dims(op.reshape(weights, [groups, rows // groups, columns, -1]), [0, 2, 1, 3])
            weights = op.reshape(op.flip(weights, 3), [groups * columns, rows // groups, *kernel])
    result = convolve(source, weights, window, groups, _sum_type(site))
    if (bias := site.given(2)) is None:
        return result
    shape = [-1, *[1] * len(size)]
    return op.add(result, constant(bias.reshape(shape)) if isinstance(bias, np.ndarray) else op.reshape(bias, shape))


def _gemm(site: Site) -> Expr:
    node, operands = site.node, []
    for position, flag in enumerate(("transA", "transB")):
        value = site.given(position)
        if not node.attribute(flag, 0):
            operands.append(site.tensor(position))
        else:
            operands.append(constant(value.T) if isinstance(value, np.ndarray) else op.permute_dims(value))

    def scaled(value: Expr, name: str) -> Expr:
        factor = node.attribute(name, 1)
        return value if factor == 1 else op.multiply(value, constant(factor, _sum_type(site)))

    result = scaled(op.matmul(*operands, out_dtype=_sum_type(site)), "alpha")
    return result if site.given(2) is None else op.add(result, scaled(site.tensor(2), "beta"))


def _max_pool(site: Site) -> Expr:
    window = Window.of_pool(site.node, site.shape(0)[2:])
    make = getattr(op.nn, f"max_pool{window.rank}d")
    return make(site.tensor(0), window.kernel, window.strides, window.pads, window.dilations)


def _average_pool(site: Site) -> Expr:
    (_, channels, *size), dtype = site.shape(0), site.dtype(0)
    window = Window.of_pool(site.node, tuple(size))
    sums = convolve(site.tensor(0), constant(np.ones((channels, 1, *window.kernel), dtype)), window, channels, dtype)
    return op.divide(sums, constant(average_counts(site.node, tuple(size)), dtype))


def _gather(site: Site) -> Expr:
    """Computed indices have been through `bounded_indices`."""
    axis, indices = site.node.attribute("axis", 0) % len(site.shape(0)), site.given(1)
    if isinstance(indices, np.ndarray):
        indices = constant(indices % site.shape(0)[axis])
    return op.take(site.tensor(0), indices, axis)


def _clip(site: Site) -> Expr:
    value = site.tensor(0)
    for position, limit in ((1, op.maximum), (2, op.minimum)):
        if site.given(position) is not None:
            value = limit(
                value, op.reshape(site.tensor(position), []) if site.shape(position) else site.tensor(position)
            )
    return value


def _power(site: Site) -> Expr:
    if site.dtype(0) != "float32":
        raise Unsupported(f"its base is {site.dtype(0)}")
    exponent = site.tensor(1)
    return op.power(site.tensor(0), exponent if site.dtype(1) == "float32" else op.astype(exponent, "float32"))


def _reshape(site: Site) -> Expr:
    wanted, shape = site.setting(1), site.shape(0)
    assert wanted is not None
    copies = not site.node.attribute("allowzero", 0)
    sizes = [shape[axis] if size == 0 and copies else size for axis, size in enumerate(wanted.tolist())]
    rest = -math.prod(sizes)
    return op.reshape(site.tensor(0), [math.prod(shape) // rest if size == -1 else size for size in sizes])


def _centred(site: Site, value: Expr, axes: list[int]) -> tuple[Expr, Expr]:
    """`value` less its mean, and its variance. TVM's own E[x^2] - E[x]^2 cancels where the mean is large."""
    centred = site.builder.emit(op.subtract(value, op.mean(value, axes, keepdims=True)))
    return centred, op.mean(op.multiply(centred, centred), axes, keepdims=True)


def _group_norm(site: Site) -> Expr:
    shape = site.shape(0)
    grouped = site.builder.emit(op.reshape(site.tensor(0), [shape[0], site.node.attribute("num_groups"), -1]))
    centred, variance = _centred(site, grouped, [2])
    epsilon = constant(site.node.attribute("epsilon", 1e-5), site.dtype(0))
    normal = op.reshape(op.divide(centred, op.sqrt(op.add(variance, epsilon))), shape)
    gain, offset = (op.reshape(site.tensor(position), [-1, *[1] * (len(shape) - 2)]) for position in (1, 2))
    return op.add(op.multiply(normal, gain), offset)


def _mean_variance_norm(site: Site) -> Expr:
    centred, variance = _centred(site, site.tensor(0), site.node.attribute("axes", [0, 2, 3]))
    return op.divide(centred, op.add(op.sqrt(variance), constant(1e-9, site.dtype(0))))  # as ONNX defines it


_OWN: dict[str, Callable[[Site], Expr]] = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "Gemm": _gemm,
    "MatMul": _gemm,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "Gather": _gather,
    "Clip": _clip,
    "Pow": _power,
    "GroupNormalization": _group_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "Reshape": _reshape,
}
