"""From a layer's weights to their codes: the grid is chosen first, and a `WeightQuantizer` then rounds onto it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from quantscope.config.scheme import WeightCalibration
from quantscope.core import Array, Encoding
from quantscope.model import Node
from quantscope.quant.grid import Grid
from quantscope.quant.hessians import Hessians
from quantscope.quant.moments import Moments
from quantscope.quant.ranges import weight_limits

_ALL_ZERO_LIMIT = 2.0**-10


@dataclass(frozen=True)
class InputStatistics:
    """The moments of each channel that a node's weights sum over. `operators.grouped` lines the two up.

    `hessians` gives their correlations too, at the price of a pass over the samples.
    """

    node: Node
    moments: Moments
    hessians: Hessians


class WeightQuantizer(Hashable, Protocol):
    """A way of rounding weights onto their grid. Plans share the codes of equal ones."""

    @property
    def reads_inputs(self) -> bool:
        """Whether calibration must collect `InputStatistics` for it."""

    def codes(self, weights: Array, encoding: Encoding, inputs: InputStatistics | None) -> Array:
        """Codes in the weights' shape, symmetric about zero.

        `inputs` is None unless it reads them, and where the weights do not sum over one axis of an activation.
        """


@dataclass(frozen=True)
class NearestRounding:
    """The `WeightQuantizer` that gives each weight the code nearest to it."""

    reads_inputs = False

    def codes(self, weights: Array, encoding: Encoding, inputs: InputStatistics | None) -> Array:
        return np.maximum(encoding.quantize(weights), -encoding.code_range[1])


def weight_encoding(weights: Array, channel_axis: int | None, calibration: WeightCalibration, grid: Grid) -> Encoding:
    axis = channel_axis if grid.format.granularity == "channel" else None
    limits = encoded_limits(weights, axis, calibration, grid)
    return grid.encode(-limits, limits, axis)


def encoded_limits(weights: Array, axis: int | None, calibration: WeightCalibration, grid: Grid) -> Array:
    """The largest magnitude to encode, for each channel along `axis` or for the whole tensor. None is zero."""
    rows = weights.reshape(1, -1) if axis is None else np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)
    limits = weight_limits(rows, calibration, grid)
    # Any scale encodes a pruned channel, but its bias needs a fine one.
    return np.where(limits > 0, limits, limits.max() or _ALL_ZERO_LIMIT)
