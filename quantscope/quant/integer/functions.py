"""Softmax and the activation functions on codes, by the routine that a target's `functions` names."""

from collections.abc import Callable

import numpy as np

from quantscope.core import Array, Encoding, Shape
from quantscope.quant.integer import fixed_point
from quantscope.quant.integer.rescale import Rescale
from quantscope.quant.integer.terms import Along, Codes, Constant, Limited, Lookup, Product, Rescaled, Sum, Term
from quantscope.quant.plan import LayerPlan
from quantscope.targets.arithmetic import Arithmetic, Routine

_IN_FLOAT: dict[str, Callable[[Array], Array]] = {
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "HardSwish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}
# The output scales that the 8-bit fixed-point routines are written for.
_SCALES = {"Softmax": 2.0**-8, "Sigmoid": 2.0**-8, "Tanh": 2.0**-7}


def routine_of(planned: LayerPlan, arithmetic: Arithmetic) -> Routine | None:
    """None if the target has no routine for this layer with these encodings."""
    layer = planned.layer
    if len(planned.inputs) != 1 or len(planned.outputs) != 1:
        return None
    (source,), (output,) = planned.inputs.values(), planned.outputs.values()
    if not all(one.is_integer and one.axis is None and one.bits == source.bits <= 16 for one in (source, output)):
        return None
    routine = next((one for op, one in arithmetic.datapath(source.bits).functions.items() if op == layer.op), None)
    if routine is None or layer.op not in (*_IN_FLOAT, "Softmax"):
        return None
    if routine == "table":
        return routine
    if source.bits == 16:
        return routine if layer.op != "HardSwish" and output.scale == 2.0**-15 else None
    fits = source.scale < 128 * output.scale if layer.op == "HardSwish" else output.scale == _SCALES[layer.op]
    return routine if fits else None


def function(planned: LayerPlan, routine: Routine, shape: Shape) -> Term:
    """The layer's result in steps of its output, for an input of this shape."""
    ((name, encoding),), (output,) = planned.inputs.items(), planned.outputs.values()
    op, source = planned.layer.op, Codes(name, encoding)
    if op == "Softmax":
        axis = planned.layer.nodes[0].attribute("axis", -1) % len(shape)
        below = _plus(Along("max", source, axis, shape[axis]), source, -1)
        if encoding.bits == 8:
            return _softmax_8(below, float(encoding.scale), axis, shape[axis])
        return _softmax_16(below, float(encoding.scale), axis, shape[axis], routine)
    low, high = (int(end) - int(encoding.zero_point) for end in encoding.code_range)
    return Lookup(source, _table(op, routine, np.arange(low, high + 1), encoding, output), low)


def _table(op: str, routine: Routine, steps: Array, source: Encoding, output: Encoding) -> Array:
    if routine == "table":
        with np.errstate(over="ignore"):
            values = _IN_FLOAT[op](steps.astype(np.float32) * np.float32(source.scale))
            return fixed_point.nearest(np.clip(values * (1 / np.float32(output.scale)), -(2**17), 2**17))
    if op == "HardSwish":
        return fixed_point.hard_swish(steps, float(source.scale), float(output.scale))
    if source.bits == 16:
        return (fixed_point.sigmoid_16 if op == "Sigmoid" else fixed_point.tanh_16)(steps, float(source.scale))
    return (fixed_point.sigmoid if op == "Sigmoid" else fixed_point.tanh)(steps, float(source.scale))


def _softmax_8(below: Term, scale: float, axis: int, size: int) -> Term:
    """Powers in Q0.31 are summed in Q12.19. The sum is brought into [1/2, 1) and inverted."""
    powers = fixed_point.softmax_powers(scale)
    total = Limited(Along("sum", Lookup(below, fixed_point.halved(powers, 12)), axis, size), 0, fixed_point.ONE)
    room = _room(total, 19)
    inverse = fixed_point.reciprocal(_int32(Product(total, room)), _times, _plus, _number)
    share = _times(_plus(inverse, inverse, 1), Lookup(below, powers))
    return _shifted(Product(share, room), 34)


def _softmax_16(below: Term, scale: float, axis: int, size: int, routine: Routine) -> Term:
    """The same in Q0.15, with interpolated tables for e^x on [-10, 0] and for 1 / (1 + x) on [0, 1]."""
    real = np.float32 if routine == "fixed_point_float32" else np.float64
    places = Rescale.of(scale / (10 / 65535), "double").apply(-np.arange(2**16))
    powers = Lookup(below, fixed_point.interpolated(np.exp, -10, 0, real)[np.maximum(places + 65535, 0)])
    total = Limited(Along("sum", powers, axis, size), 0, fixed_point.ONE)
    room = _room(total, 14)
    mantissa = Limited(_shifted(Product(total, room), 14), 2**16, 2**17 - 1)
    inverse = Lookup(mantissa, fixed_point.interpolated(lambda x: 1 / (1 + x), 0, 1, real), 2**16)
    return _shifted(Product(Product(powers, inverse), room), 30)


def _room(total: Term, unit_bits: int) -> Term:
    """The power of two that brings a sum of at least `2**unit_bits` into [2^30, 2^31)."""
    lengths = np.frexp(np.arange(1 << 31 - unit_bits))[1].astype(np.int64)
    return Lookup(Rescaled(total, Rescale(np.array(1), np.array(unit_bits), "truncate")), 1 << 31 - unit_bits - lengths)


def _number(value: int) -> Term:
    return Constant(np.array(value, np.int64))


def _int32(term: Term) -> Term:
    return Limited(term, -fixed_point.ONE, fixed_point.ONE)


def _shifted(term: Term, bits: int) -> Term:
    return Rescaled(term, Rescale(np.array(1), np.array(bits), "half_up"))


def _times(left: Term, right: Term) -> Term:
    return _shifted(Product(left, right), 31)


def _plus(left: Term, right: Term, factor: int) -> Term:
    return _int32(Sum(left, Product(right, _number(factor))))
