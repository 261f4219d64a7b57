"""What a short fixed-point multiplier makes of the factor x.scale * w.scale / y.scale."""

from dataclasses import replace

import numpy as np

from quantscope.core import Array, Encoding, Tensor
from quantscope.quant.parameters import quantize_bias
from quantscope.quant.plan import LayerPlan, Plan
from quantscope.quant.settings import compiled_op
from quantscope.targets.scaling import MultiplierFit

_FLOAT32 = np.finfo(np.float32)
# What storing three scales as float32 can do to their factor.
_SCALE_ERROR = 5e-7


def with_multiplier_errors(plan: Plan) -> Plan:
    """Recorded layers keep their file's codes, but the hardware requantizes them by its short multiplier too."""
    fit = plan.target.scaling.multiplier
    return replace(plan, layers=tuple(_as_multiplied(one, plan, fit) for one in plan.layers)) if fit else plan


def _as_multiplied(planned: LayerPlan, plan: Plan, fit: MultiplierFit) -> LayerPlan:
    layer, weight = planned.layer, planned.weight
    if not (planned.is_recorded and planned.integer_factors and layer.inputs and weight and weight.encoding):
        return planned
    given, output = weight.encoding, planned.outputs[layer.tensor]
    shifts = compiled_op(layer, plan.network, plan.target) in plan.target.scaling.shifts
    if shifts or not output.is_integer or given.axis not in (None, layer.weight_axis):
        return planned
    per_step = planned.inputs[layer.inputs[0]].scale / output.scale
    scale = float32_scale(fitted_factor(given.scale * per_step, fit, layer.op in fit.rounds_up)[1] / per_step, up=True)
    held = {str(layer.weight): Tensor(weight.codes, Encoding.of(given.dtype, scale, given.zero_point, given.axis))}
    # The bias joins the sum before the multiplier, so it keeps its codes and takes the sum's new scale.
    for name, moved in quantize_bias(layer, planned.inputs, held, plan.network, plan.target).items():
        if (bias := planned.bias) and bias.encoding and bias.encoding.is_integer:
            held[name] = Tensor(
                np.broadcast_to(bias.codes, moved.codes.shape).astype(moved.codes.dtype), moved.encoding
            )
    return replace(planned, constants={**planned.constants, **held}, weight_grid=given)


def fitted_factor(factor: Array, fit: MultiplierFit, rounds_up: bool) -> tuple[Array, Array]:
    """The factor that the weights are rounded for, and the one that the hardware applies."""
    fraction, exponent = np.frexp(factor)
    mantissa = np.ldexp(fraction, fit.bits)
    held = np.ldexp(np.ceil(mantissa * (1 - _SCALE_ERROR)) if rounds_up else np.rint(mantissa), exponent - fit.bits)
    return np.where(np.abs(held / factor - 1) > fit.tolerance, held, factor), held


def float32_scale(scale: Array, up: bool) -> Array:
    """Rounded so that no factor falls just under a power of two, where a short multiplier would be all ones."""
    scale = np.clip(scale, _FLOAT32.tiny, _FLOAT32.max)
    near = scale.astype(np.float32)
    is_wrong = near < scale if up else near > scale
    return np.where(is_wrong, np.nextafter(near, np.float32(np.inf if up else 0)), near).astype(np.float64)
