"""Where an engine looks for NaN and infinity, which rounding to integers would hide."""

import numpy as np

from quantscope.core import Array
from quantscope.model import operators
from quantscope.quant import LayerPlan, Plan

_KEEPS_FINITE = operators.WEIGHTED | operators.MOVES_DATA | operators.POOLS | operators.SOFTMAXES
_KEEPS_FINITE |= {"Add", "Sub", "Mul", "Concat", "Relu", "Clip", "Sigmoid", "Tanh", "Erf"}


def always_watched(plan: Plan) -> list[LayerPlan]:
    """Layers that are watched on every sample, not just the compared ones: an fp16 overflow is rare by nature."""
    outputs = set(plan.network.handed_over)
    return [planned for planned in plan.layers if planned.precision.activations.is_half or outputs & {*planned.outputs}]


def count_nonfinite(values: Array) -> int:
    # numpy has no fast fp16 arithmetic, but the bits tell: all of the exponent's are set.
    if values.dtype == np.float16:
        return int(np.count_nonzero(values.view(np.uint16) & 0x7C00 == 0x7C00))
    return values.size - int(np.count_nonzero(np.isfinite(values)))


def watched_tensors(planned: LayerPlan, plan: Plan) -> list[str]:
    """The tensors of a layer in which a NaN or an infinity could arise."""
    layer = planned.layer
    can_fail = any(node.kind not in _KEEPS_FINITE for node in layer.nodes)
    can_fail |= any(
        count_nonfinite(tensor.codes) for tensor in planned.constants.values() if tensor.codes.dtype.kind == "f"
    )
    reads_floats = bool(layer.nodes) and not all(plan.encodings[name].is_integer for name in layer.inputs)
    watched = plan.network.inner_tensors(layer) if can_fail or planned.precision.rounds_inside else []
    if can_fail or reads_floats:
        watched += [name for name, encoding in planned.outputs.items() if encoding.is_integer]
    if not planned.shares_encoding and layer.nodes:
        watched += [name for name, encoding in planned.outputs.items() if encoding.format.is_half]
    return watched
