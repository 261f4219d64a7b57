"""Rounds float32 to bf16 with plain arithmetic, which the fused kernels have and no pass takes for a pair of casts."""

from collections.abc import Callable

import numpy as np
from tvm import relax

from quantscope.engines.tvm.passes.body import Expr, constant

op = relax.op
# float64 has 45 more bits than bf16, whose subnormals are 2^-133 apart.
_SPARE_BITS, _LEAST_STEP = 45, 2.0**-133


def rounded_to_bf16(value: Expr, emit: Callable[[Expr], Expr]) -> Expr:
    """In float32. Veltkamp's split keeps a number's leading bits, with ties to even; float64 cannot overflow in it."""
    wide = emit(op.astype(value, "float64"))
    large = emit(op.add(op.multiply(wide, constant(2.0**_SPARE_BITS, np.float64)), wide))
    is_subnormal = op.less(op.abs(value), constant(np.finfo(np.float32).tiny, np.float32))
    large = emit(op.where(is_subnormal, constant(1.5 * 2.0**52 * _LEAST_STEP, np.float64), large))
    rounded = emit(op.add(emit(op.subtract(wide, large)), large))
    return emit(op.where(op.isfinite(value), op.astype(rounded, "float32"), value))
