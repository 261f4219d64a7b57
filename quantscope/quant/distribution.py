"""The distribution of a tensor's values over many samples, in one pass and in bounded memory."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from quantscope.core import Array, other_axes
from quantscope.core.sums import padded

# A bin is a run of float32 values with the same sign, exponent and first 9 bits of mantissa.
_DROPPED_BITS = 14
_SIGN = 1 << (31 - _DROPPED_BITS)
# From this size on, counting into all 2^18 bins is faster than sorting.
_DENSE_FROM = 200_000
# The share of a sample that `trimmed_mean` cuts from each tail, and the steps from end to end that it cuts in.
_TRIMMED_SHARE, _TRIM_STEPS = 1e-4, 1023


@dataclass
class Histogram:
    """Counts of finite values in bins that are at most 0.2% wide, relative to their distance from zero.

    The bins are the same for all data. So merging is exact, and an outlier costs the other values no resolution.
    Exact zeros are counted apart: every encoding holds them without error.

    Each update is one of `samples`. `sample_ends` sums their [lowest, highest] values: as they are, and trimmed.
    """

    keys: Array = field(default_factory=lambda: np.zeros(0, np.uint32))
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    zeros: int = 0
    samples: int = 0
    sample_ends: Array = field(default_factory=lambda: np.zeros((2, 2)))

    def update(self, finite: Array, low: float, high: float) -> None:
        values = np.ascontiguousarray(finite, np.float32).ravel()
        keys = values.view(np.uint32) >> _DROPPED_BITS
        if keys.size < _DENSE_FROM:
            keys, counts = np.unique(keys, return_counts=True)
        else:
            dense = np.bincount(keys)
            keys = np.flatnonzero(dense).astype(np.uint32)
            counts = dense[keys]
        # The bins next to zero end at 2e-41, below any scale that float32 can apply.
        is_zero = (keys & (_SIGN - 1)) == 0
        sample = Histogram(keys[~is_zero], counts[~is_zero], int(counts[is_zero].sum()))
        if values.size:
            sample.samples, sample.sample_ends = 1, np.array([(low, high), sample._trimmed(low, high, values.size)])
        self.merge(sample)

    def _trimmed(self, low: float, high: float, size: int) -> tuple[float, float]:
        """One sample's ends without its tails. A lower tail is cut only if it is negative."""
        rank = int(size * _TRIMMED_SHARE)
        if rank <= 1 or low == high:
            return low, high
        # Keys rise with the magnitude, and the negative ones come last.
        split = int(np.searchsorted(self.keys, _SIGN))
        keys = np.concatenate([self.keys[split:][::-1], np.zeros(1, np.uint32), self.keys[:split]])
        below = np.cumsum(np.concatenate([self.counts[split:][::-1], [self.zeros], self.counts[:split]]))
        found = keys[np.searchsorted(below, [rank, size - rank + 1])]
        centres = (found << _DROPPED_BITS | np.uint32(1 << _DROPPED_BITS - 1)).view(np.float32).astype(np.float64)
        step = (high - low) / _TRIM_STEPS
        first, last = low + step * np.clip(np.rint((centres * (found > 0) - low) / step), 0, _TRIM_STEPS)
        return float(first) if low < 0 else low, float(last)

    def merge(self, other: "Histogram") -> None:
        keys = np.concatenate([self.keys, other.keys])
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=_SIGN * 2))
        self.counts = np.add.reduceat(np.concatenate([self.counts, other.counts])[order], starts)
        self.keys = keys[order][starts]
        self.zeros += other.zeros
        self.samples += other.samples
        self.sample_ends = self.sample_ends + other.sample_ends

    def bins(self) -> tuple[Array, Array, Array]:
        """Lower edges, upper edges and counts of the non-zero values, in rising order."""
        first = self.keys << _DROPPED_BITS
        ends = [bits.view(np.float32).astype(np.float64) for bits in (first, first | ((1 << _DROPPED_BITS) - 1))]
        lower, upper = np.minimum(*ends), np.maximum(*ends)
        order = np.argsort(lower)
        return lower[order], upper[order], self.counts[order]


@dataclass
class Distribution:
    """Extremes of the finite values, overall and for each channel, and their histogram if one is kept."""

    histogram: Histogram | None = None
    low: float = np.inf
    high: float = -np.inf
    count: int = 0
    channel_low: Array = field(default_factory=lambda: np.zeros(0))
    channel_high: Array = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of(cls, values: Array, axis: int | None = None, histogram: bool = True) -> Self:
        distribution = cls(Histogram() if histogram else None)
        distribution.update(values, axis)
        return distribution

    def update(self, values: Array, axis: int | None = None) -> None:
        if not values.size:
            return
        others = other_axes(axis, values.ndim)
        lows, highs = values.min(others), values.max(others)
        if not (np.isfinite(lows).all() and np.isfinite(highs).all()):
            finite = np.isfinite(values)
            lows = values.min(others, where=finite, initial=np.inf)
            highs = values.max(others, where=finite, initial=-np.inf)
            values = values[finite]
        self._widen(np.ravel(lows), np.ravel(highs), values.size)
        if self.histogram is not None:
            self.histogram.update(values, float(lows.min()), float(highs.max()))

    def merge(self, other: "Distribution") -> None:
        self._widen(other.channel_low, other.channel_high, other.count)
        if self.histogram is not None and other.histogram is not None:
            self.histogram.merge(other.histogram)

    def _widen(self, lows: Array, highs: Array, count: int) -> None:
        self.channel_low = np.minimum(*padded(self.channel_low, lows, np.inf))
        self.channel_high = np.maximum(*padded(self.channel_high, highs, -np.inf))
        self.low = float(self.channel_low.min(initial=np.inf))
        self.high = float(self.channel_high.max(initial=-np.inf))
        self.count += count

    def bins(self) -> tuple[Array, Array, Array]:
        """The histogram's bins, with the outermost edges drawn in to the true extremes."""
        if self.histogram is None:
            raise ValueError("this distribution was collected without a histogram")
        lower, upper, counts = self.histogram.bins()
        return np.clip(lower, self.low, self.high), np.clip(upper, self.low, self.high), counts

    def percentile(self, percent: float) -> float:
        """As `numpy.percentile` of the finite values, to within a bin's width."""
        lower, upper, counts = self.bins()
        assert self.histogram is not None
        zero_at = int(np.count_nonzero(lower < 0))
        lower, upper = np.insert(lower, zero_at, 0), np.insert(upper, zero_at, 0)
        counts = np.insert(counts, zero_at, self.histogram.zeros)
        position = percent / 100 * (self.count - 1)
        ranks = np.array([np.floor(position), np.ceil(position)])
        ends = np.cumsum(counts)
        bins = np.searchsorted(ends, ranks, side="right")
        values = upper[bins] - (upper - lower)[bins] * (ends[bins] - ranks - 0.5) / counts[bins]
        values = np.where(ranks == 0, self.low, np.where(ranks == self.count - 1, self.high, values))
        return float(values[0] + (values[1] - values[0]) * (position - ranks[0]))
