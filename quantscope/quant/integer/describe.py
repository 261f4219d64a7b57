"""Spells out a planned layer as integer terms, under a target's arithmetic."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from quantscope.core import Array, Encoding, Shape
from quantscope.model import Node, operators
from quantscope.quant.integer import kernels, terms
from quantscope.quant.integer.functions import function, routine_of
from quantscope.quant.integer.layers import AVERAGES, CLAMPS
from quantscope.quant.integer.rescale import Accumulator, Rescale
from quantscope.quant.integer.sums import added, averaged, converted, datapath_rescale, on_grid
from quantscope.quant.integer.terms import Clamped, Codes, Constant, LayerOutput, Rescaled, Term
from quantscope.quant.integer.window import Window, average_counts, untransposed
from quantscope.quant.plan import LayerPlan
from quantscope.targets.arithmetic import Arithmetic, Datapath, Function, Operator


def describe(
    planned: LayerPlan, constants: Mapping[str, Array], shapes: Mapping[str, Shape], arithmetic: Arithmetic
) -> dict[str, LayerOutput]:
    """How each output is computed, for a layer where `is_integer_layer` holds. `shapes` has its inputs'."""
    describer = _Describer(planned, constants, shapes, arithmetic)
    return {name: describer.result(name, encoding) for name, encoding in planned.outputs.items()}


def requantized(source: Codes, encoding: Encoding, arithmetic: Arithmetic) -> Clamped:
    """The same values as codes of another encoding."""
    low, high = (np.array(end) for end in encoding.code_range)
    return Clamped(converted(source, source.encoding, encoding, arithmetic), encoding, low, high)


@dataclass(frozen=True)
class _Describer:
    """A planned layer, with all that its integer terms depend on."""

    planned: LayerPlan
    constants: Mapping[str, Array]
    shapes: Mapping[str, Shape]
    arithmetic: Arithmetic

    @property
    def node(self) -> Node:
        return self.planned.layer.nodes[0]

    def result(self, name: str, output: Encoding) -> LayerOutput:
        if routine := routine_of(self.planned, self.arithmetic):
            term = function(self.planned, routine, self.shapes[self.planned.layer.inputs[0]])
            # A file's Clip after the function is part of its layer. One inside a decomposed function is not.
            last = self.planned.layer.nodes[-1]
            return Clamped(term, output, *self._limits([last] * (last.kind == "Clip"), output))
        node, limits = self.node, self._limits(self.planned.layer.nodes, output)
        if node.kind != "Concat":
            return Clamped(self._term(name, output), output, *limits)
        parts = (converted(self._operand(part), self._encoding(part), output, self.arithmetic) for part in node.inputs)
        return terms.Joined(tuple(Clamped(part, output, *limits) for part in parts), node.attribute("axis"))

    def _term(self, name: str, output: Encoding) -> Term:
        """The layer's result in steps of `output`, before any Relu or Clip."""
        node = self.node
        if kernel := kernels.kernel_of(self.planned, self.constants, self.arithmetic):
            return self._kernel(kernel, output)
        if node.kind in operators.WEIGHTED:
            return self._weighted(output)
        if node.kind in ("Add", "Sub"):
            operands: list[Term] = [self._operand(part) for part in node.inputs]
            return added(operands, np.array(self._scales()), 1 if node.kind == "Add" else -1, output, self._datapath())
        if node.kind == "Mul":
            factor = np.prod(self._scales()) / output.scale
            product = terms.Product(*map(self._operand, node.inputs))
            return Rescaled(product, datapath_rescale(self._datapath(), "Mul", factor))
        if node.kind in AVERAGES:
            return self._average(output)
        source = self._encoding(node.inputs[0])
        if node.kind in CLAMPS:
            return on_grid(self._operand(node.inputs[0]), source, output, self.arithmetic)
        moved = terms.Moved(node, name if name in node.outputs else node.outputs[0], source)
        return converted(moved, source, output, self.arithmetic)

    def _kernel(self, kernel: Function, output: Encoding) -> Term:
        node = self.node
        source = Codes(node.inputs[0], self._encoding(node.inputs[0]))
        shape = self.shapes[source.tensor]
        if kernel in kernels.TABULATED:
            return kernels.tabulated(kernel, node, source, output)
        if kernel in ("LeakyRelu", "Abs"):
            return kernels.leaky(source, -1.0 if kernel == "Abs" else node.attribute("alpha", 0.01), 1, output)
        if kernel == "PRelu":
            return kernels.leaky(source, self._operand(node.inputs[1]), self._scales()[1], output)
        if kernel == "Resize":
            return kernels.bilinear(node, source, shape, self.constants)
        if kernel == "SquaredDifference":
            return kernels.squared_difference([*map(self._operand, node.inputs)], np.array(self._scales()), output)
        return Rescaled(self._total(source), Rescale.of(source.encoding.scale / output.scale, "double"))

    def _total(self, source: Codes) -> terms.Total:
        shape = self.shapes[source.tensor]
        axes = self._mean_axes(len(shape))
        return terms.Total(source, axes, tuple(shape[axis] for axis in axes), bool(self.node.attribute("keepdims", 1)))

    def _limits(self, nodes: Iterable[Node], output: Encoding) -> list[Array]:
        """The lowest and highest code that the Relu, Clip, Max and Min among `nodes` let through."""
        limits: list[Array] = [np.array(-np.inf, np.float32), np.array(np.inf, np.float32)]
        for node in nodes:
            floors = {"Clip": node.inputs[1:2], "Max": node.inputs[1:]}.get(node.kind, ())
            ceilings = {"Clip": node.inputs[2:3], "Min": node.inputs[1:]}.get(node.kind, ())
            if node.kind == "Relu":
                limits = [np.maximum(limit, 0) for limit in limits]
            for names, clamp in ((floors, np.maximum), (ceilings, np.minimum)):
                for name in filter(None, names):
                    held = self.planned.constants.get(name)
                    values = held.as_operand() if held else self.constants[name]
                    limits = [clamp(limit, values.reshape(()) if node.kind == "Clip" else values) for limit in limits]
        return [output.quantize(np.asarray(limit)).astype(np.int64) for limit in limits]

    def _encoding(self, name: str) -> Encoding:
        encoding = self.planned.operand_encoding(name)
        assert encoding
        return encoding

    def _scales(self) -> list[Array]:
        return [self._encoding(name).scale for name in self.node.inputs[:2]]

    def _operand(self, name: str) -> Codes | Constant:
        encoding = self._encoding(name)
        if name not in self.planned.constants:
            return Codes(name, encoding)
        codes = np.asarray(self.planned.constants[name].codes)
        if codes.dtype.kind == "i" and not encoding.zero_point.any():
            return Constant(codes)
        wider = np.int16 if encoding.format.is_narrow else np.int32
        return Constant(np.asarray(codes.astype(wider) - encoding.broadcast(codes.ndim)[1].astype(wider)))

    def _datapath(self, operands: int = 2) -> Datapath:
        return self.arithmetic.datapath(max(self._encoding(name).bits for name in self.node.inputs[:operands]))

    def _held(self, term: Term, datapath: Datapath) -> Term:
        return terms.Accumulated(term, Accumulator(datapath.accumulator_bits, self.arithmetic.overflow))

    def _weighted(self, output: Encoding) -> Term:
        node = self.node
        left, right = map(self._operand, node.inputs[:2])
        left_scale, right_scale = self._scales()
        term: Term
        operator: Operator
        if node.kind in operators.MATRIX_PRODUCTS:
            swapped = bool(node.attribute("transA", 0)), bool(node.attribute("transB", 0))
            term = terms.MatrixProduct(left, right, self._shape(left)[0 if swapped[0] else -1], swapped)
            operator = "Gemm" if self.planned.layer.weight else "MatMul"
            scale = (left_scale[:, None] if left_scale.ndim and self._shape(right)[1:] else left_scale) * right_scale
            trailing = 0
        else:
            assert isinstance(left, Codes) and isinstance(right, Constant)
            weights, groups = right.values, node.attribute("group", 1)
            window, spread = Window.of_convolution(node, self.shapes[left.tensor][2:], weights.shape[2:])
            weights = weights if node.kind == "Conv" else untransposed(weights, groups)
            term = terms.Convolved(left, weights, window, groups, spread)
            operator, trailing = "Conv" if node.kind == "Conv" else "ConvTranspose", window.rank
            # A ConvTranspose has one scale for the same channel of every group.
            scale = left_scale * (np.resize(right_scale, len(weights)) if right_scale.ndim else right_scale)
        if self.planned.bias:
            term = terms.Sum(term, Constant(_before_axes(self._bias(scale), trailing)))
        rescale = datapath_rescale(self._datapath(), operator, _before_axes(scale, trailing) / output.scale)
        return Rescaled(self._held(term, self._datapath()), rescale)

    def _shape(self, operand: Codes | Constant) -> Shape:
        return operand.values.shape if isinstance(operand, Constant) else self.shapes[operand.tensor]

    def _bias(self, accumulator_scale: Array) -> Array:
        bias = self.planned.bias
        assert bias and bias.encoding
        scale, zero_point = bias.encoding.broadcast(bias.codes.ndim)
        codes, ratio = bias.codes.astype(np.int64) - zero_point, scale / accumulator_scale
        # A file holds the accumulator's scale rounded to float32. Any further off, the bias is on another grid.
        return np.asarray(codes if np.allclose(ratio, 1, rtol=1e-6, atol=0) else np.rint(codes * ratio), np.int64)

    def _average(self, output: Encoding) -> Term:
        node = self.node
        source = Codes(node.inputs[0], self._encoding(node.inputs[0]))
        shape = self.shapes[source.tensor]
        total: Term
        if node.kind == "AveragePool":
            window, counts = Window.of_pool(node, shape[2:]), average_counts(node, shape[2:])
            ones = np.ones((shape[1], 1, *window.kernel), np.int8)
            total, method = terms.Convolved(source, ones, window, shape[1], (1,) * window.rank), self.arithmetic.average
            counts = np.array(counts.max()) if counts.min() == counts.max() else counts
        else:
            total, method = (summed := self._total(source)), self.arithmetic.mean
            counts = np.array(max(math.prod(summed.sizes), 1))
        total = self._held(total, self._datapath(operands=1))
        return averaged(total, counts, method, source.encoding, output, self.arithmetic)

    def _mean_axes(self, rank: int) -> Shape:
        node = self.node
        if node.kind == "GlobalAveragePool":
            return tuple(range(2, rank))
        axes = self.constants[node.inputs[1]].ravel().tolist() if node.input(1) else []
        if not axes and not node.attribute("noop_with_empty_axes", 0):
            return tuple(range(rank))
        return tuple(sorted({axis % rank for axis in axes}))


def _before_axes(values: Array, count: int) -> Array:
    """One value a channel, shaped to broadcast over this many spatial axes."""
    return values.reshape(values.shape + (1,) * count) if np.ndim(values) else np.asarray(values)
