"""Things that compilers do on purpose, and that make a healthy layer differ from its fp32 replay."""

from collections.abc import Callable, Iterator

import numpy as np

from quantscope.core import Array, along, other_axes
from quantscope.device.diagnosis.layer_check import LayerCheck, only_moves
from quantscope.device.diagnosis.patterns import has_wrong_scale, own_bias
from quantscope.device.diagnosis.replay import Hypothesis, LayerReplay
from quantscope.device.diagnosis.residual import Residual, add_columns
from quantscope.device.diagnosis.weight_grids import best_rounding
from quantscope.model import Segment, operators

_PERCENTILES = (99.999, 99.99, 99.9, 99.5, 99.0)
_SHARES = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2)
_BASELINE_SAMPLES = 4
_CHANNEL_SPREAD = 16.0


def find_rewrite(check: LayerCheck) -> str | None:
    """What the compiler did, if replaying that too leaves no fault."""
    replay, residual, budget, is_faulty = check.replay, check.residual, check.budget, check.is_faulty
    if _joins_before_saturating(check):
        return "a join that reads its inputs before they saturate"
    if check.lacks_bias(residual) or check.noise_model.expected_weights:
        return None
    # The budget of a layer with integers has room for any rounding of its weights.
    rounding = None if check.noise_model.bits else best_rounding(replay, residual.worst)
    if rounding and not is_faulty(replay.residual(rounding)):
        return "rounded weights or inputs"
    weighted = [layer for layer in replay.segment.layers if layer.weight]
    clipped = _clipped_weights(replay, residual) if len(weighted) == 1 else None
    if clipped and not is_faulty(replay.residual(clipped)):
        return "clipped weights"
    # In a small tensor, an offset for each channel can stand in for one wrong gain.
    from_offsets = float(residual.linear[0] @ residual.offsets**2) * (1 - len(residual.offsets) / (residual.count or 1))
    is_scaled = has_wrong_scale(residual, budget) and residual.noise_from_gain > from_offsets
    if weighted and not is_scaled and _is_bias_correction(replay, residual, is_faulty):
        return "a corrected bias"
    return None


def _joins_before_saturating(check: LayerCheck) -> bool:
    """A compiler may have layers write straight into a Concat's range. Their own tensors are then narrower copies."""
    replay, view, matched = check.replay, check.replay.view, check.replay.view.matched
    if only_moves(check.segment) or not only_moves(check.segment, also=("Concat",)):
        return False
    computed = {name for name in matched.cuts if not only_moves(matched.segment(name))}
    residual = Residual()
    for position in view.positions:
        changes = {}
        for name in check.segment.sources:
            producers = () if name in computed else Segment(view.network, [name], computed).sources
            before = Segment(view.network, [name], computed.difference(producers))
            values, held = before.run(view.inputs(before, position))[name], view.held(name, position)
            is_beyond = (values > held.high) & (held.values > held.high - held.step / 2)
            is_beyond |= (values < held.low) & (held.values < held.low + held.step / 2)
            changes[name] = np.where(is_beyond, np.float32(np.nan), held.values)
        residual.update(replay.pair(position, lambda _: changes), is_spatial=False)  # noqa: B023
    return not check.is_faulty(residual)


def _clipped_weights(replay: LayerReplay, residual: Residual) -> Hypothesis | None:
    """The clipping that fits the worst sample best, of those that touch at most 1% of the weights."""
    layer = next(layer for layer in replay.segment.layers if layer.weight)
    name, worst = str(layer.weight), residual.worst
    values = replay.network.graph.constants[name]
    if name not in replay.segment.graph.constants:
        return None

    def clipped_to(limit: Array) -> Hypothesis:
        weights = np.clip(values, -limit, limit).astype(np.float32)
        return lambda _: {name: weights}

    limits = list(_limits(np.abs(values), layer.weight_axis))
    noises = [replay.residual(clipped_to(limit), range(worst, worst + 1)).noise for limit in limits]
    return clipped_to(limits[int(np.argmin(noises))]) if min(noises) < residual.samples[worst] else None


def _limits(sizes: Array, channel_axis: int | None) -> Iterator[Array]:
    for axis in dict.fromkeys((None, channel_axis)):
        others = other_axes(axis, sizes.ndim)
        percentiles = np.percentile(sizes, _PERCENTILES, axis=others, keepdims=True)
        yield from percentiles
        largest = sizes.max(axis=others, keepdims=True)
        yield from (np.maximum(share * largest, percentiles[-1]) for share in _SHARES)


def _is_bias_correction(replay: LayerReplay, residual: Residual, is_faulty: Callable[[Residual], bool]) -> bool:
    """Such a correction also cancels the mean of the error that a layer inherits, so it can be as large as that."""
    layer = replay.network.layer_of.get(replay.tensor)
    if layer is None or layer.op not in operators.WEIGHTED or not replay.segment.sources:
        return False
    offsets, bias = residual.offsets, own_bias(replay.segment)
    if bias:
        values = replay.segment.graph.constants[bias]
        corrected = (values + offsets.reshape(values.shape)).astype(np.float32)
        rest = replay.residual(lambda _: {bias: corrected})
    else:
        rest = replay.residual(offsets=along(offsets, replay.axis, len(replay.network.shapes[replay.tensor])))
    if is_faulty(rest):
        return False
    baseline, positions = Segment(replay.network, [replay.tensor], ()), replay.view.positions[:_BASELINE_SAMPLES]
    inherited = np.zeros((1, len(offsets)))
    for position in positions:
        pair = replay.pair(position)
        error = np.where(pair.valid, pair.replayed - baseline.run(replay.view.matched.feed(position))[replay.tensor], 0)
        inherited = add_columns(inherited, pair.by_channel(error, error)[None] / len(positions))
    corrections = residual.linear[0] * offsets**2 / len(residual.samples)
    # With one value a channel any error is an offset, so a few channels must not use up the whole tensor's share.
    is_spread = (corrections <= _CHANNEL_SPREAD * np.maximum(inherited[0], inherited.mean())).all()
    return bool(is_spread and corrections.sum() <= 2 * inherited.sum())
