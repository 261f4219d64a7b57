"""Calibration methods: each picks the range of values that an encoding should cover."""

import numpy as np
from numpy.typing import ArrayLike

from quantscope.config.scheme import WeightCalibration
from quantscope.core import Array
from quantscope.quant.distribution import Distribution
from quantscope.quant.grid import Grid

_ENTROPY_BINS = 2048
# Shares of the extreme to try as a limit: finely near it, then down to far below any outlier.
_SHRINK = np.concatenate([np.linspace(1, 0.2, 161), np.geomspace(0.2, 1e-4, 100)[1:]])
_SHORTLIST = 48
_MEDIAN_REACH = 16
_WEIGHT_SHRINK = np.linspace(1, 0.3, 36)


def activation_range(values: Distribution, calibration: WeightCalibration, grid: Grid) -> tuple[float, float]:
    if not values.count or values.low == values.high == 0:
        return 0.0, 0.0
    method: str = calibration.method
    if method == "percentile":
        assert calibration.percentile is not None
        low, high = values.percentile(100 - calibration.percentile), values.percentile(calibration.percentile)
        # In a very sparse tensor both percentiles are zero, which leaves no range to clip to.
        return (low, high) if low or high else (values.low, values.high)
    if method in ("mean", "trimmed_mean"):
        assert values.histogram
        low, high = values.histogram.sample_ends[int(method == "trimmed_mean")] / values.histogram.samples
        return (float(low), float(high)) if low or high else (values.low, values.high)
    if method == "mse":
        return _least_squared_error(values, grid)
    if method == "entropy":
        return _least_divergence(values, grid)
    return values.low, values.high


def _least_squared_error(values: Distribution, grid: Grid) -> tuple[float, float]:
    """Inside the range a value's expected squared error is scale^2 / 12, or its own square if it rounds to zero."""
    lower, upper, counts = values.bins()
    centres = (lower + upper) / 2
    moments = [np.concatenate([[0], np.cumsum(counts * centres**power)]) for power in range(3)]
    first, last = grid.format.code_range

    def error(low: Array, high: Array) -> Array:
        scale, zero_point = grid.parameters(low, high)
        bottom, top = (first - zero_point) * scale, (last - zero_point) * scale
        edges = [bottom - scale / 2, np.maximum(-scale / 2, bottom), np.minimum(scale / 2, top), top + scale / 2]
        a, b, c, d = (np.searchsorted(centres, edge) for edge in edges)

        def distance(start: Array | int, stop: Array | int, point: Array | float) -> Array:
            count, total, squares = (moment[stop] - moment[start] for moment in moments)
            return np.asarray(np.maximum(squares - 2 * point * total + point**2 * count, 0))

        rounded = moments[0][b] - moments[0][a] + moments[0][d] - moments[0][c]
        return np.asarray(
            distance(0, a, bottom) + distance(b, c, 0.0) + distance(d, len(centres), top) + rounded * scale**2 / 12
        )

    lows, highs = min(values.low, 0) * _SHRINK, max(values.high, 0) * _SHRINK
    if not grid.symmetric and values.low < 0 < values.high:
        lows, highs = (part.ravel() for part in np.meshgrid(lows[::2], highs[::2]))
    shortlist = np.argsort(error(lows, highs), kind="stable")[:_SHORTLIST]
    best: int = min(
        shortlist.tolist(), key=lambda index: _binned_error(lower, upper, counts, grid, lows[index], highs[index])
    )
    return float(lows[best]), float(highs[best])


def _binned_error(lower: Array, upper: Array, counts: Array, grid: Grid, low: ArrayLike, high: ArrayLike) -> float:
    """The squared error bin by bin. It sees what a very common value, such as ReLU6's 6, loses to rounding."""
    scale, zero_point = grid.parameters(low, high)
    first, last = (end - zero_point for end in grid.format.code_range)
    start, stop = lower / scale, np.maximum(upper / scale, lower / scale + 1e-3)
    codes = [np.clip(np.rint(edge), first, last) for edge in (start, stop)]
    before, after = start - codes[0], stop - codes[1]
    within_one_code = (before**2 + before * after + after**2) / 3
    cubes = after**2 * after - before**2 * before  # numpy's general power is many times slower
    with np.errstate(invalid="ignore", divide="ignore"):
        across_codes = ((codes[1] - codes[0]) / 12 + cubes / 3) / (stop - start)
    return float(np.sum(counts * np.where(codes[0] == codes[1], within_one_code, across_codes)) * scale**2)


def _least_divergence(values: Distribution, grid: Grid) -> tuple[float, float]:
    """The limit on |value| that gives the least Kullback-Leibler divergence of the quantized histogram."""
    extreme = max(-values.low, values.high)
    one_sided = values.low >= 0 or values.high <= 0
    uses_all_codes = one_sided and not (grid.symmetric and (grid.format.signed or values.low < 0))
    levels = 2 ** (grid.format.bits - (not uses_all_codes))
    if levels >= _ENTROPY_BINS:  # every bin has a code of its own, so clipping can only lose
        return values.low, values.high
    lower, upper, counts = values.bins()
    edges = np.linspace(0, extreme, _ENTROPY_BINS + 1)
    knots = np.column_stack([lower, upper]).ravel()
    below = np.column_stack([np.cumsum(counts) - counts, np.cumsum(counts)]).ravel()
    within = np.interp(edges, knots, below) - np.interp(-edges, knots, below)
    within[-1] = counts.sum()
    histogram = np.maximum(np.diff(within), 0)
    sizes = range(_ENTROPY_BINS, levels - 1, -8)
    limit = float(edges[min(sizes, key=lambda size: _divergence(histogram, size, levels))])
    return max(values.low, -limit), min(values.high, limit)


def _divergence(histogram: Array, size: int, levels: int) -> float:
    """Between the first `size` bins with the clipped values in the last, and those bins merged into `levels`."""
    clipped = histogram[:size].copy()
    clipped[-1] += histogram[size:].sum()
    filled = clipped > 0
    level = np.arange(size) * levels // size
    merged = np.bincount(level, histogram[:size]) / np.maximum(np.bincount(level, filled), 1)
    # Both are shares of all values. Normalizing each by its own sum would hide a range that clips most of them.
    p, q = clipped[filled], np.maximum(merged[level][filled], 1e-4)
    return float(np.sum(p * np.log(p / q)) / histogram.sum())


def weight_limits(rows: Array, calibration: WeightCalibration, grid: Grid) -> Array:
    """The largest magnitude to encode, for each row of weights that shares a scale."""
    extremes: Array = np.maximum(-rows.min(axis=1), rows.max(axis=1)).astype(np.float64)
    if calibration.method == "percentile":
        assert calibration.percentile is not None
        tails = np.percentile(rows, [100 - calibration.percentile, calibration.percentile], axis=1)
        limits = np.abs(tails).max(axis=0)
        return np.where(limits > 0, limits, extremes)
    if calibration.method == "median" and len(rows) == 1:
        return np.clip(extremes, 0, max(median_limit(rows, grid.format.bits), 0))
    if calibration.method in ("minmax", "median"):
        return extremes
    last = grid.format.code_range[1]
    errors = []
    for shrink in _WEIGHT_SHRINK:
        scale = grid.parameters(0, extremes * shrink)[0].astype(np.float32)[:, None]
        residual = np.clip(np.rint(rows / scale), -last, last) - rows / scale
        errors.append(np.einsum("ij,ij->i", residual, residual) * scale[:, 0].astype(np.float64) ** 2)
    return np.asarray(extremes * _WEIGHT_SHRINK[np.argmin(errors, axis=0)])


def median_limit(weights: Array, bits: int) -> float:
    """Where TIDL clips a tensor whose largest weight is large, and far above the median. It may be 0 or less."""
    largest = float(max(-weights.min(), weights.max()))
    if largest <= 2 ** (bits - 1) / 8 - 1:
        return np.inf
    middle = min(weights.size // 2 + 1, weights.size - 1)
    reach = _MEDIAN_REACH * float(np.partition(np.abs(weights).ravel(), middle)[middle])
    if largest <= reach:
        return np.inf
    return float(np.exp2(np.ceil(np.log2(reach)))) - 1 if reach else -1.0
