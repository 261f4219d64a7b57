"""Says whose error a checked tensor's is. Only a replay that reproduces the error clears a tensor of it."""

from dataclasses import replace

from quantscope.core import decibels
from quantscope.device.diagnosis.compiler_rewrites import find_rewrite
from quantscope.device.diagnosis.inputs import explain_inputs
from quantscope.device.diagnosis.layer_check import LARGE_ERROR_DB, LayerCheck, LayerResult, only_moves
from quantscope.device.diagnosis.patterns import find_swap
from quantscope.device.diagnosis.residual import MAX_LEAK
from quantscope.device.diagnosis.symptoms import find_symptom
from quantscope.device.diagnosis.weight_grids import best_rounding

# Under this, a first layer's result has nothing to do with the inputs.
_UNRELATED_DB = 8.0
_PLAUSIBLE_GAINS = (1 / 8, 8)


def swapped_channels(check: LayerCheck) -> LayerResult | None:
    """A fault that may stay within the budget."""
    swap = None if check.budget.is_rough else find_swap(check.replay, check.residual, check.budget)
    return check.result("device", "Channels {} and {} hold each other's values.".format(*swap)) if swap else None


def leaking_mask(check: LayerCheck) -> LayerResult | None:
    """A fault that the budget does not see."""
    if (share := max(check.residual.leaks)) <= MAX_LEAK:
        return None
    remark = (
        f"That leaves out its masked elements, which the device does not mask: a softmax would give them "
        f"{share:.0%} of its weight. Check that the device applies the mask, and that it had the same one."
    )
    return replace(check.result("device", remark), worst=check.residual.leaks.index(share))


def within_budget(check: LayerCheck) -> LayerResult:
    """A budget that would pass anything clears nothing. Weights that reproduce the error do."""
    if not check.is_too_coarse:
        return check.result(None)
    known = check.noise_model.expected_weights
    rounding = (lambda _: known) if known else best_rounding(check.replay, check.residual.worst)
    rest = check.replay.residual(rounding) if rounding else check.residual
    if (decibels(rest.signal, rest.noise) or 0) >= LARGE_ERROR_DB:
        return check.result(None, "rounded weights")
    return replace(check.result(None), is_blind=True)


def beyond_budget(check: LayerCheck) -> LayerResult:
    segment, residual = check.segment, check.residual
    if segment.model_inputs and only_moves(segment) and not segment.sources:
        return check.result("inputs", _slip(check))
    if rewrite := find_rewrite(check):
        return check.result(None, rewrite)
    symptom = find_symptom(check.replay, residual, check.budget, check.excess)
    low, high = _PLAUSIBLE_GAINS
    # Unrelated values have a gain of zero, which explains half of their noise.
    is_rescaled = residual.noise_from_gain > 0.7 * residual.noise and not low <= residual.gain <= high
    if segment.model_inputs and (symptom is None or is_rescaled):
        if slip := _slip(check):
            return check.result("inputs", slip)
        signal = residual.signal / len(residual.samples)
        if not segment.sources and (decibels(signal, max(residual.samples)) or 0) < _UNRELATED_DB:
            return check.result("inputs")
    return check.result("device", symptom)


def _slip(check: LayerCheck) -> str | None:
    return explain_inputs(check.replay, check.residual, check.is_faulty)
