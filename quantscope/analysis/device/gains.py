"""Finds per-channel gains that a compiler put into one tensor and took out of the next, as equalizing does."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from quantscope.analysis.device.probe import Probe
from quantscope.analysis.device.residual import Residual
from quantscope.analysis.device.view import DeviceView
from quantscope.core.arrays import Array
from quantscope.traces.segment import Segment

_SCREENED_SAMPLES = 2
_MIN_GAIN = 0.01
_EXPLAINED_SHARE = 0.6
# The next layer's noise must rise at least this much if the gain is left in.
_UNDONE_RATIO = 1.5
_UNIFORM_SPREAD = 0.05


def fit_gains(view: DeviceView, sources: Mapping[str, list[str]]) -> None:
    """Set `view.gains`. `sources` are the matched tensors that each one is computed from.

    A gain is fitted, so it is kept only on other evidence: every layer that reads the tensor must have undone it.
    """
    readers = defaultdict(list)
    for tensor, read in sources.items():
        for name in read:
            readers[name].append(tensor)
    is_uniform = {}
    for tensor in sources:
        if not readers[tensor] or tensor in view.network.graph.outputs or not _may_have_gains(view, tensor):
            continue
        probe = _probe(view, tensor)
        if _shows_gains(probe.residual(positions=view.positions[:_SCREENED_SAMPLES])):
            residual = probe.residual()
            if _shows_gains(residual) and (gains := _gains(residual)) is not None:
                view.gains[tensor] = gains
                is_uniform[tensor] = _spread(residual) < _UNIFORM_SPREAD
    for tensor in reversed(list(view.gains)):
        if not all(_undoes(view, reader, tensor, is_uniform[tensor]) for reader in readers[tensor]):
            del view.gains[tensor]


def _probe(view: DeviceView, tensor: str) -> Probe:
    return Probe(view, Segment(view.network, [tensor], view.matched.cuts))


def _may_have_gains(view: DeviceView, tensor: str) -> bool:
    axis, encoding = view.network.channel_axes.get(tensor), view.matched.read(tensor, 0).encoding
    if axis is None or (encoding and encoding.axis not in (None, axis)):
        return False
    return len({view.matched.shapes(position)[tensor][axis] for position in range(len(view.matched.samples))}) == 1


def _shows_gains(residual: Residual) -> bool:
    explained = residual.noise_from_gains
    return explained > _EXPLAINED_SHARE * residual.noise and explained > _MIN_GAIN**2 * residual.signal


def _gains(residual: Residual) -> Array | None:
    gains = residual.gains
    known = gains > 0
    if not known.any():
        return None
    # The largest gain makes the least of a stray code in a silent channel, and the smallest excuses a vanished one.
    return np.where(known, gains, np.where(residual.totals[1] > 0, gains[known].min(), gains[known].max()))


def _spread(residual: Residual) -> float:
    """How much the channels' gains differ from their common one, relative to it."""
    deviation = max(residual.noise_from_gains - residual.noise_from_gain, 0) / residual.linear[2].sum()
    return float(np.sqrt(deviation) / (abs(residual.gain) or 1))


def _undoes(view: DeviceView, reader: str, tensor: str, is_uniform: bool) -> bool:
    probe = _probe(view, reader)
    # One gain for all channels is a wrong scale, unless it is a later multiplication that was folded in early.
    if is_uniform and reader not in view.gains and not _multiplies_by_constant(probe.segment):
        return False
    undone = probe.residual().noise
    gains = view.gains.pop(tensor)
    left_in = probe.residual().noise
    view.gains[tensor] = gains
    return left_in > _UNDONE_RATIO * undone


def _multiplies_by_constant(segment: Segment) -> bool:
    constants = segment.network.graph.constants
    return any(
        layer.op in ("Mul", "Div") and not constants.keys().isdisjoint(layer.nodes[0].inputs)
        for layer in segment.layers
    )
