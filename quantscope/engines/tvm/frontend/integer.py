"""Integer terms as Relax operators. Each is computed in int32 if its bound allows, and otherwise in int64."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, assert_never

import numpy as np
from tvm import relax

from quantscope.core import Array, EngineError
from quantscope.engines.tvm.frontend.windows import convolve, spread_out
from quantscope.engines.tvm.passes.body import Expr, constant, static_shape
from quantscope.quant.integer import terms
from quantscope.quant.integer.rescale import MANTISSA_BITS, Rescale
from quantscope.quant.integer.terms import LayerOutput, Term

op = relax.op


@dataclass(frozen=True)
class IntegerEmitter:
    """A writer of one integer layer in Relax, from its input `codes`. `overflows` gathers its accumulators' flags."""

    emit: Callable[[Expr], Expr]
    codes: Mapping[str, Expr]
    move: Callable[[terms.Moved], Expr] | None = None
    overflows: list[Expr] = field(default_factory=list)
    emitted: dict[Term, Expr] = field(default_factory=dict)

    def result(self, result: LayerOutput) -> Expr:
        if isinstance(result, terms.Joined):
            return self.emit(op.concat([self.result(part) for part in result.parts], result.axis))
        source, encoding = result.source, result.encoding
        if isinstance(source, terms.Codes | terms.Moved) and source.encoding == encoding:
            codes, (low, high) = self._raw(source), encoding.code_range
            unlimited = result.low.ndim == result.high.ndim == 0 and result.low == low and result.high == high
            return codes if unlimited else self._clamp(codes, result.low, result.high)
        zero_point = int(encoding.zero_point)
        value = self._clamp(self.value(source), result.low - zero_point, result.high - zero_point)
        return self._cast(self._with(op.add, self._cast(value, "int32"), zero_point), encoding.dtype.name)

    def value(self, term: Term, dtype: str | None = None) -> Expr:
        if isinstance(term, terms.Constant):
            return constant(term.values, dtype or _type(term))
        if term not in self.emitted:
            self.emitted[term] = self._value(term)
        value = self.emitted[term]
        return self._cast(value, dtype) if dtype else value

    def _value(self, term: Term) -> Expr:
        match term:
            case terms.Codes() | terms.Moved():
                return self._centred(self._raw(term), term)
            case terms.Constant():
                return self.value(term)
            case terms.Convolved(source, weights, window, groups, spread):
                codes, zero_point = self._raw(source), int(source.encoding.zero_point)
                codes = spread_out(codes, static_shape(codes) or (), str(codes.ty.dtype), spread, window, zero_point)
                centred = self._centred(self.emit(codes), source)
                return self.emit(convolve(centred, constant(weights), window, groups, _type(term)))
            case terms.MatrixProduct(left, right, swapped=swapped):
                return self.emit(op.matmul(*map(self._matrix, (left, right), swapped), _type(term)))
            case terms.Total(source, axes, keepdims=keepdims):
                value = self.value(source, _type(term))
                return self.emit(op.sum(value, list(axes), keepdims)) if axes else value
            case terms.Sum(left, right) | terms.Product(left, right):
                combine, dtype = op.add if isinstance(term, terms.Sum) else op.multiply, _type(term, left, right)
                return self.emit(combine(self.value(left, dtype), self.value(right, dtype)))
            case terms.Quotient(source, counts):
                value = self.value(source, "int64")
                size = self._with(op.divide, self._with(op.add, self.emit(op.abs(value)), counts // 2), counts)
                return self.emit(op.where(self._with(op.less, value, 0), op.negative(size), size))
            case terms.Lookup(source, table, first):
                places = self._with(op.subtract, self.value(source, "int32"), first)
                return self.emit(op.take(constant(table, _type(term)), places, axis=0))
            case terms.Taken(source, places, axis):
                return self.emit(op.take(self.value(source), constant(places, "int32"), axis=axis))
            case terms.Along(reduction, source, axis):
                return self.emit(getattr(op, reduction)(self.value(source, _type(term)), [axis], keepdims=True))
            case terms.Limited(source, low, high):
                return self._cast(self._clamp(self.value(source, _type(term, source)), low, high), _type(term))
            case terms.Accumulated():
                return self._held(term)
            case terms.Rescaled(source, rescale):
                return self._rescaled(self.value(source, "int64"), terms.bound(source), rescale)
        assert_never(term)

    def _raw(self, term: terms.Codes | terms.Moved) -> Expr:
        if isinstance(term, terms.Codes):
            return self.codes[term.tensor]
        assert self.move
        return self.move(term)

    def _centred(self, codes: Expr, term: terms.Codes | terms.Moved) -> Expr:
        return self._with(op.subtract, self._cast(codes, "int32"), term.encoding.zero_point)

    def _matrix(self, term: terms.Codes | terms.Constant, swapped: bool) -> Expr:
        if isinstance(term, terms.Constant):
            return constant(term.values.T if swapped else term.values)
        codes = self._raw(term)
        return self._centred(self.emit(op.permute_dims(codes)) if swapped else codes, term)

    def _held(self, term: terms.Accumulated) -> Expr:
        accumulator = term.accumulator
        if terms.bound(term.source) < accumulator.limit:
            return self.value(term.source)
        sums, limit = self.value(term.source, "int64"), accumulator.limit
        if accumulator.overflow == "saturate":
            held = self._clamp(sums, -limit, limit - 1)
        else:
            # The low bits, with the top one of them counted as negative.
            held = self.emit(
                op.subtract(self._with(op.bitwise_and, sums, limit - 1), self._with(op.bitwise_and, sums, limit))
            )
        self.overflows.append(self.emit(op.not_equal(held, sums)))
        return held

    def _rescaled(self, value: Expr, bound: int, rescale: Rescale) -> Expr:
        """`(value * multiplier + nudge + half) >> shift`, where the nudge settles ties."""
        shift = rescale.shift
        if bound * int(rescale.multiplier.max()) < 2**62 and shift.max() <= 62:
            product = self._nudged(self._with(op.multiply, value, rescale.multiplier), value, rescale)
        else:
            dropped = np.clip(shift - 2, 0, 32)
            product, shift = self._high_product(value, bound, rescale, dropped), shift - dropped
        half = 1 << shift - 1
        if rescale.rounding == "half_even":
            odd = self._with(op.bitwise_and, self._with(op.right_shift, product, shift), 1)
            product, half = self.emit(op.add(product, odd)), half - 1
        if rescale.rounding != "truncate":
            product = self._with(op.add, product, half)
        return self._with(op.right_shift, product, shift)

    def _high_product(self, value: Expr, bound: int, rescale: Rescale, dropped: Array) -> Expr:
        """A product that int64 cannot hold, without its `dropped` low bits."""
        if dropped.min() < 32 and bound >> int(dropped.min()) >= 2**30:
            # Beyond this the result is over 2**56, so the limit changes no code.
            limit = np.where(dropped < 32, 1 << 30 + dropped, 2**63 - 1)
            value = self._clamp(value, -limit, limit)
        mask = (1 << dropped) - 1
        high = self._with(op.multiply, self._with(op.right_shift, value, dropped), rescale.multiplier)
        low = self._with(op.multiply, self._with(op.bitwise_and, value, mask), rescale.multiplier)
        low = self._nudged(low, value, rescale)
        product = self.emit(op.add(high, self._with(op.right_shift, low, dropped)))
        if rescale.rounding != "half_even":
            return product
        # The last bit remembers whether anything was dropped, so that only a true tie looks like one.
        return self.emit(op.bitwise_or(product, self._with(op.minimum, self._with(op.bitwise_and, low, mask), 1)))

    def _nudged(self, product: Expr, value: Expr, rescale: Rescale) -> Expr:
        if rescale.rounding not in ("half_away", "double"):
            return product
        negative = self._with(op.right_shift, value, 63)
        if rescale.rounding == "half_away":
            return self.emit(op.add(product, negative))
        # Rounding twice equals adding half of the first step, away from zero.
        step = np.where(rescale.shift > MANTISSA_BITS, 1 << MANTISSA_BITS, 0)
        return self.emit(op.add(product, self._with(op.add, self._with(op.bitwise_and, negative, -step), step // 2)))

    def _clamp(self, value: Expr, low: Any, high: Any) -> Expr:
        return self._with(op.minimum, self._with(op.maximum, value, low), high)

    def _with(self, operator: Callable[[Expr, Expr], Expr], value: Expr, number: Any) -> Expr:
        return self.emit(operator(value, constant(number, str(value.ty.dtype))))

    def _cast(self, value: Expr, dtype: str) -> Expr:
        return value if str(value.ty.dtype) == dtype else self.emit(op.astype(value, dtype))


def _type(*parts: Term) -> str:
    largest = max(map(terms.bound, parts))
    if largest >= 2**63:
        raise EngineError("A sum with its bias could exceed 64 bits. Give that layer a float precision.")
    return "int32" if largest < 2**31 else "int64"
