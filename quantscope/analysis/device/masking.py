"""Checks that masked elements are masked on the device. Figures leave them out, so no error power shows it."""

import numpy as np

from quantscope.analysis.device.probe import Probe
from quantscope.core.statistics import left_out

# A device may shorten a mask to -20 or so, which leaves far less than this.
_LEAK = 0.01


def find_leak(probe: Probe) -> tuple[int, float] | None:
    """A sample's position, and the share of a softmax over the last axis that its masked elements would get.

    Elements at the bottom of the device's range do not count: a range that is too short is the quantization's doing.
    """
    level = probe.network.mask_levels.get(probe.tensor)
    if level is None or not probe.network.shapes[probe.tensor]:
        return None
    shares = {position: _leak(probe, position, level) for position in probe.view.positions}
    worst = max(shares, key=shares.__getitem__)
    return (worst, shares[worst]) if shares[worst] > _LEAK else None


def _leak(probe: Probe, position: int, level: float) -> float:
    replayed = probe.segment.run(probe.view.inputs(probe.segment, position))[probe.tensor]
    masked, held = left_out(replayed, level), probe.view.held(probe.tensor, position)
    if masked is None:
        return 0.0
    masked &= replayed <= level
    rows = masked.any(axis=-1) & ~masked.all(axis=-1) & (held.values < np.inf).all(axis=-1)
    if not rows.any():
        return 0.0
    values = np.nan_to_num(held.values[rows]).astype(np.float64)
    weights = np.exp(values - values.max(axis=-1, keepdims=True))
    leaking = masked & (held.values > held.low + 1.5 * held.step)
    return float(np.mean((weights * leaking[rows]).sum(axis=-1) / weights.sum(axis=-1)))
