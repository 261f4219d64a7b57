"""Integer layers in plain numpy int64: slow, and the definition of what the TVM engine must give."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import assert_never

import numpy as np

from quantscope.core import Array, Encoding, Frame, InputSpec, Tensor
from quantscope.model import OrtSession
from quantscope.quant.integer import terms
from quantscope.quant.integer.describe import describe, requantized
from quantscope.quant.integer.fixed_point import nearest
from quantscope.quant.integer.terms import LayerOutput, Term
from quantscope.quant.integer.window import spaced
from quantscope.quant.plan import LayerPlan, Plan
from quantscope.targets.arithmetic import Arithmetic


def run_layer(plan: Plan, layer: str, inputs: Mapping[str, Tensor], arithmetic: Arithmetic | None = None) -> Frame:
    """The outputs and the overflow count of a layer for which `is_integer_layer` holds.

    `inputs` has what the layer reads, as its producers hold it, and any indices or shapes that are not constant.
    `arithmetic` replaces the target's, to try another rounding rule.
    """
    planned, arithmetic = plan.by_name[layer], arithmetic or plan.target.arithmetic
    inputs = {**inputs, **{name: recode(inputs[name], wanted, arithmetic) for name, wanted in planned.inputs.items()}}
    evaluator = _Evaluator(plan, planned, {name: tensor.codes for name, tensor in inputs.items()})
    shapes = {name: codes.shape for name, codes in evaluator.codes.items()}
    results = describe(planned, plan.network.graph.constants, shapes, arithmetic)
    tensors = {name: Tensor(evaluator.result(result), planned.outputs[name]) for name, result in results.items()}
    return Frame(tensors, overflows={layer: sum(evaluator.overflows)} if any(evaluator.overflows) else {})


def recode(tensor: Tensor, wanted: Encoding, arithmetic: Arithmetic) -> Tensor:
    """A tensor in another encoding. Integers are rescaled as the target does it, and NaN takes the zero point."""
    if tensor.encoding == wanted:
        return tensor
    if tensor.encoding and tensor.encoding.is_integer and wanted.is_integer:
        copy = requantized(terms.Codes("source", tensor.encoding), wanted, arithmetic)
        return Tensor(_Evaluator(None, None, {"source": tensor.codes}).result(copy), wanted)
    values = tensor.as_operand()
    return Tensor(wanted.quantize(np.asarray(np.nan_to_num(values)) if wanted.is_integer else values), wanted)


def rounded(values: Array, wanted: Encoding, arithmetic: Arithmetic, is_input: bool) -> Tensor:
    """A layer's float result, or a model's input, as its output holds it."""
    if not wanted.is_integer or not arithmetic.datapath(wanted.bits).ties_away(is_input):
        return recode(Tensor.plain(values), wanted, arithmetic)
    low, high = (end - wanted.zero_point for end in wanted.code_range)
    with np.errstate(over="ignore"):
        steps = nearest(np.clip(np.nan_to_num(values) / np.float32(wanted.scale), low, high))
    return Tensor(np.asarray(steps + wanted.zero_point).astype(wanted.dtype), wanted)


@dataclass(frozen=True)
class _Evaluator:
    """Only a `Moved` term needs the plan and the layer."""

    plan: Plan | None
    planned: LayerPlan | None
    codes: dict[str, Array]
    overflows: list[int] = field(default_factory=list)
    # Steps of an iteration read the step before them more than once.
    limited: dict[Term, Array] = field(default_factory=dict)

    def result(self, result: LayerOutput) -> Array:
        if isinstance(result, terms.Joined):
            return np.concatenate([self.result(part) for part in result.parts], result.axis)
        shifted = np.asarray(self.value(result.source) + int(result.encoding.zero_point))
        return np.asarray(np.clip(shifted, result.low, result.high)).astype(result.encoding.dtype)

    def value(self, term: Term) -> Array:
        match term:
            case terms.Codes(tensor, encoding):
                return np.asarray(self.codes[tensor].astype(np.int64) - encoding.zero_point)
            case terms.Constant(values):
                return values.astype(np.int64)
            case terms.Moved():
                return self._moved(term)
            case terms.Convolved():
                return _convolve(term, self.value(term.source))
            case terms.MatrixProduct(left, right, swapped=swapped):
                rows, columns = self.value(left), self.value(right)
                return _matmul(rows.T if swapped[0] else rows, columns.T if swapped[1] else columns)
            case terms.Total(source, axes, keepdims=keepdims):
                return np.asarray(self.value(source).sum(axes, keepdims=keepdims))
            case terms.Sum(left, right):
                return np.asarray(self.value(left) + self.value(right))
            case terms.Product(left, right):
                return np.asarray(self.value(left) * self.value(right))
            case terms.Quotient(source, counts):
                values = self.value(source)
                return np.asarray(np.sign(values) * ((np.abs(values) + counts // 2) // counts))
            case terms.Lookup(source, table, first):
                return np.asarray(table[self.value(source) - first])
            case terms.Taken(source, places, axis):
                return np.take(self.value(source), places, axis)
            case terms.Along(reduction, source, axis):
                return np.asarray(getattr(self.value(source), reduction)(axis, keepdims=True))
            case terms.Limited(source, low, high):
                if term not in self.limited:
                    self.limited[term] = np.clip(self.value(source), low, high)
                return self.limited[term]
            case terms.Accumulated(source, accumulator):
                sums = self.value(source)
                held = accumulator.hold(sums)
                self.overflows.append(int(np.count_nonzero(held != sums)))
                return held
            case terms.Rescaled(source, rescale):
                return rescale.apply(self.value(source))
        assert_never(term)

    def _moved(self, term: terms.Moved) -> Array:
        """Runs the node itself, in float32, which holds every code exactly."""
        assert self.plan and self.planned
        node, graph = term.node, self.plan.network.graph
        table = self.planned.constants.get(node.inputs[0])
        codes = table.codes if table else self.codes[node.inputs[0]]
        feed = {name: self.codes[name] for name in node.reads if name not in graph.constants}
        feed[node.inputs[0]] = (codes.astype(np.int64) - term.encoding.zero_point).astype(np.float32)
        specs = [InputSpec(name, values.dtype, values.shape) for name, values in feed.items()]
        alone = replace(graph, nodes=(node,)).extract([term.output], specs)
        return OrtSession(alone, optimize=False).run(feed)[term.output].astype(np.int64)


def _matmul(left: Array, right: Array) -> Array:
    # numpy has no fast integer product, and float64 is exact up to 2**53.
    if int(np.abs(left).max(initial=0)) * int(np.abs(right).max(initial=0)) * left.shape[-1] <= 2**53:
        return np.asarray(left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64)
    return np.asarray(left @ right)


def _convolve(term: terms.Convolved, values: Array) -> Array:
    spread = spaced(values, term.spread)
    channels, depth = term.weights.shape[:2]
    weights = term.weights.astype(np.int64).reshape(term.groups, channels // term.groups, depth, -1)
    products = (
        _matmul(weights[..., tap], seen.reshape(len(values), term.groups, depth, -1))
        for tap, seen in enumerate(term.window.taps(spread))
    )
    return np.reshape(reduce(np.add, products), (len(values), channels, *term.window.positions(spread.shape[2:])))
