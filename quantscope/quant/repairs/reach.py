"""How large each channel's values may be, on data that calibration has not seen."""

import numpy as np

from quantscope.core.arrays import Array
from quantscope.model.network import Network
from quantscope.quant.calibration import Observations

# Keeps rescaled constants far from float32's limits, whatever a dead channel's statistics ask for.
LARGEST_FACTOR = 2.0**14
# Every channel of a rescaled tensor lies near the limit, so each is a chance to clip, and peaks have long tails.
_DEVIATIONS = 12


def channel_reach(tensor: str, network: Network, seen: Observations) -> Array:
    """Each channel's largest magnitude, with a margin that grows with how much that varies between samples.

    None goes beyond the tensor's own peak. A channel that was always zero is taken to be as large as a typical one.
    """
    values, moments = seen.distributions[tensor], seen.moments[tensor, network.channel_axes[tensor]]
    peaks = np.maximum(-values.channel_low, values.channel_high)
    live = peaks > 0
    if not live.any():
        return np.ones(len(peaks))
    reach = np.clip(moments.likely_peak(_DEVIATIONS), peaks, peaks.max())
    return np.where(live, reach, np.median(reach[live]))
