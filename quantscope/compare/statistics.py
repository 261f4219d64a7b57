"""Mergeable sums from which every figure of a comparison follows.

With r the baseline and x the dequantized run, pooled over samples in float64:

    sqnr_db = 10 log10(sum r^2 / sum (r - x)^2)        cosine = sum r x / sqrt(sum r^2 sum x^2)
"""

import math
from dataclasses import dataclass, field, fields

import numpy as np

from quantscope.core import Array, Encoding, Tensor, plain_encoding
from quantscope.core.powers import EXACT_DB, decibels, excluded_by, level_in
from quantscope.core.sums import (
    blocks,
    channel_counts,
    channel_layout,
    channel_squares,
    dot,
    padded_sum,
    scratch,
)
from quantscope.results.report import Status

MIN_CHANNEL_VALUES = 100


@dataclass(frozen=True)
class Tolerance:
    """The tolerance band. A value is within it if |x - r| <= atol + rtol |r|."""

    rtol: float = 0.1
    atol: float = 0.0


@dataclass
class ErrorStatistics:
    """One tensor of one run against the baseline. Counts are of elements, but for `samples` and `misshapen`."""

    samples: int = 0
    misshapen: int = 0
    elements: int = 0
    masked: int = 0
    nonfinite: int = 0
    equal: int = 0
    within: int = 0
    within_if_rounded: int = 0
    clipped: int = 0
    product: float = 0.0
    run_power: float = 0.0
    max_error: float = 0.0
    is_integer: bool = False
    channel_signal: Array = field(default_factory=lambda: np.zeros(0))
    channel_noise: Array = field(default_factory=lambda: np.zeros(0))
    channel_values: Array = field(default_factory=lambda: np.zeros(0))
    axis: int | None = None
    # The lowest SQNR of one sample, and that sample's index.
    worst_sample: tuple[float, int] | None = None
    # The same sums along a second axis, where a Concat has joined tensors across their channels.
    across: "ErrorStatistics | None" = None

    def update(
        self,
        reference: Array,
        tensor: Tensor,
        tolerance: Tolerance = Tolerance(),
        axis: int | None = None,
        mask_level: float | None = None,
        second_axis: int | None = None,
        index: int = 0,
    ) -> tuple[float, float]:
        """Add the sample `index`, and return its own signal and noise powers. `axis` is the channel axis."""
        if second_axis is not None:
            self.across = self.across or ErrorStatistics()
            self.across.update(reference, tensor, tolerance, second_axis, mask_level)
        self.axis = axis
        self.samples += 1
        self.is_integer = reference.dtype.kind != "f"
        if reference.shape != tensor.codes.shape:
            self.misshapen += 1
            self.elements += max(reference.size, tensor.codes.size)
            return 0.0, 0.0
        self.elements += reference.size
        if self.is_integer:
            self.equal += int(np.count_nonzero(reference == tensor.dequantize()))
        elif reference.size:
            signal, noise = self._update_real(reference, tensor, tolerance, axis, mask_level)
            if signal or noise:  # values where the baseline has none are as wrong as can be
                figure = decibels(signal, noise)
                self._keep_worst((-EXACT_DB if figure is None else figure, index))
            return signal, noise
        return 0.0, 0.0

    def _keep_worst(self, sample: tuple[float, int] | None) -> None:
        self.worst_sample = min(filter(None, (self.worst_sample, sample)), default=None)

    def _update_real(
        self, reference: Array, tensor: Tensor, tolerance: Tolerance, axis: int | None, mask_level: float | None
    ) -> tuple[float, float]:
        encoding = tensor.encoding or plain_encoding(tensor.codes.dtype)
        mask_level = level_in(reference, mask_level)  # which one block cannot tell
        shape, layout = reference.shape, channel_layout(reference.shape, axis)
        reference, codes = reference.reshape(layout), tensor.codes.reshape(layout)
        scale, zero_point = (
            np.broadcast_to(part, shape).reshape(layout) if part.ndim else part.astype(np.float64)
            for part in encoding.broadcast(len(shape))
        )
        sums = np.zeros((3, layout[1]))
        with np.errstate(invalid="ignore", over="ignore"):
            for block in blocks(layout):
                grid = (scale[block], zero_point[block]) if scale.ndim else (scale, zero_point)
                sums[:, block[1]] += self._update_block(
                    reference[block], codes[block], *grid, encoding, tolerance, mask_level
                )
        self._add_channels(*sums)
        return float(sums[0].sum()), float(sums[1].sum())

    def _update_block(
        self,
        reference: Array,
        codes: Array,
        scale: Array,
        zero_point: Array,
        encoding: Encoding,
        tolerance: Tolerance,
        mask_level: float | None,
    ) -> tuple[Array, Array, Array]:
        """Returns each channel's signal power, noise power and count of non-zero baseline values."""
        r, x, band = scratch(reference.shape)
        r[...], x[...] = reference, codes
        if zero_point.ndim or zero_point:
            x -= zero_point
        if scale.ndim or scale != 1:
            x *= scale
        signal, masked = channel_squares(r), 0
        # A finite sum has no term that is not finite, which saves looking at each.
        may_exclude = mask_level is not None or not math.isfinite(signal.sum())
        if may_exclude and (excluded := excluded_by(reference, mask_level)) is not None:
            # Zero against zero adds to no sum, and is taken off the counts below.
            r[excluded] = x[excluded] = 0
            signal, masked = channel_squares(r), int(np.count_nonzero(excluded))
        self.masked += masked
        run_power = dot(x, x)
        if not (encoding.is_integer or math.isfinite(run_power)):
            self.nonfinite += x.size - int(np.count_nonzero(np.isfinite(x)))
        self.run_power += run_power
        self.product += dot(r, x)

        np.abs(r, out=band)
        band *= tolerance.rtol
        if tolerance.atol:
            band += tolerance.atol
        error = np.abs(np.subtract(x, r, out=x), out=x)
        self.within += int(np.count_nonzero(error <= band)) - masked
        self.max_error = max(self.max_error, float(error.max()))
        noise = channel_squares(error)

        # The same values as `r`; where they can be float32, a pass over them takes half the time.
        counted, rounded = r if masked else reference, x
        _round_to_grid(r, scale, encoding, out=rounded)
        self.clipped += _saturate(rounded, counted, scale, zero_point, encoding)
        rounded *= scale
        rounded -= r
        self.within_if_rounded += int(np.count_nonzero(np.abs(rounded, out=rounded) <= band)) - masked
        return signal, noise, channel_counts(counted != 0)

    def _add_channels(self, signal: Array, noise: Array, values: Array) -> None:
        self.channel_signal = padded_sum(self.channel_signal, signal)
        self.channel_noise = padded_sum(self.channel_noise, noise)
        self.channel_values = padded_sum(self.channel_values, values)

    def merge(self, other: "ErrorStatistics") -> None:
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.max_error = max(self.max_error, other.max_error)
        self.is_integer |= other.is_integer
        self._keep_worst(other.worst_sample)
        self.axis = other.axis if other.samples else self.axis
        if other.across:
            self.across = self.across or ErrorStatistics()
            self.across.merge(other.across)
        self._add_channels(other.channel_signal, other.channel_noise, other.channel_values)

    @property
    def signal(self) -> float:
        return float(self.channel_signal.sum())

    @property
    def noise(self) -> float:
        return float(self.channel_noise.sum())

    @property
    def status(self) -> Status:
        if self.misshapen:
            return "shape_mismatch"
        if self.nonfinite:
            return "nonfinite"
        if self.is_integer and self.elements:
            return "exact" if self.equal == self.elements else "ok"
        if not self.signal:
            return "zero_reference"
        return "ok" if self.noise else "exact"

    @property
    def sqnr_db(self) -> float | None:
        return None if self.misshapen else decibels(self.signal, self.noise)

    @property
    def cosine(self) -> float | None:
        if self.sqnr_db is None or not self.run_power:
            return None
        return max(-1.0, min(1.0, self.product / math.sqrt(self.signal) / math.sqrt(self.run_power)))

    @property
    def channel_sqnr_db(self) -> Array:
        """NaN for a channel with too few non-zero baseline values to judge, or with noise that is not finite."""
        with np.errstate(divide="ignore", invalid="ignore"):
            figures = np.minimum(10 * (np.log10(self.channel_signal) - np.log10(self.channel_noise)), EXACT_DB)
        return np.where((self.channel_values >= MIN_CHANNEL_VALUES) & np.isfinite(figures), figures, np.nan)

    @property
    def worst_channel(self) -> tuple[int, float] | None:
        """Its index and its SQNR."""
        figures = self.channel_sqnr_db
        if self.sqnr_db is None or np.isnan(figures).all():
            return None
        index = int(np.nanargmin(figures))
        return index, float(figures[index])

    @property
    def worst_on_any_axis(self) -> tuple[int | None, int, float] | None:
        """The axis, index and SQNR of the worst channel."""
        found = [(one.axis, *worst) for one in (self, self.across) if one and (worst := one.worst_channel)]
        return min(found, key=lambda channel: channel[2], default=None)

    @property
    def max_abs_error(self) -> float | None:
        return self.max_error if self.percent(0) is not None and not self.nonfinite else None

    def percent(self, count: int) -> float | None:
        """A count as a share of the real values that were compared."""
        compared = self.elements - self.masked
        return 100 * count / compared if compared and not (self.misshapen or self.is_integer) else None


_SUMS = [item.name for item in fields(ErrorStatistics) if item.type in (int, float) and item.name != "max_error"]


def _round_to_grid(r: Array, scale: Array, encoding: Encoding, out: Array) -> None:
    """The baseline in steps of an encoding, rounded as that encoding rounds."""
    np.divide(r, scale, out=out)
    if encoding.is_integer:
        np.rint(out, out=out)
    else:
        out[...] = encoding.quantize(out)


def _saturate(steps: Array, values: Array, scale: Array, zero_point: Array, encoding: Encoding) -> int:
    """Hold `steps`, the rounded `values`, to an encoding's range, and count those that lay beyond it."""
    if not encoding.is_integer:
        return int(np.count_nonzero(np.isinf(steps)))
    low, high = (float(code) - zero_point for code in encoding.code_range)
    if not scale.ndim and low <= float(values.min()) / scale and float(values.max()) / scale <= high:
        return 0
    clipped = int(np.count_nonzero(steps < low) + np.count_nonzero(steps > high))
    if clipped:
        np.clip(steps, low, high, out=steps)
    return clipped
