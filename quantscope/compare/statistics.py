"""Mergeable sums from which every figure of a comparison follows.

With r the baseline and x the dequantized run, pooled over samples in float64:

    sqnr_db = 10 log10(sum r^2 / sum (r - x)^2)        cosine = sum r x / sqrt(sum r^2 sum x^2)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import numpy as np

from quantscope.core import Array, Encoding, Tensor, plain_encoding
from quantscope.core.powers import EXACT_DB, decibels, excluded_by, level_in
from quantscope.core.stacks import stack_tensors
from quantscope.core.sums import (
    blocks,
    channel_counts,
    channel_layout,
    channel_squares,
    padded_sum,
    sample_dots,
    scratch,
    sum_in_order,
)
from quantscope.results.report import Status

MIN_CHANNEL_VALUES = 100


@dataclass(frozen=True)
class Tolerance:
    """The tolerance band. A value is within it if |x - r| <= atol + rtol |r|."""

    rtol: float = 0.1
    atol: float = 0.0


@dataclass
class SampleSums:
    """The float sums of some samples, a row for each. They depend on the order of adding, so they are added in turn.

    `signal` and `noise` have a column for each channel, and `across` has them along a second axis.
    """

    signal: Array
    noise: Array
    product: Array
    run_power: Array
    across: "SampleSums | None" = None

    @classmethod
    def zeros(cls, samples: int, channels: int = 0) -> "SampleSums":
        return cls(np.zeros((samples, channels)), np.zeros((samples, channels)), np.zeros(samples), np.zeros(samples))

    @property
    def powers(self) -> Array:
        """Each sample's signal and noise, as [samples, 2]."""
        return np.array([self.signal.sum(axis=1), self.noise.sum(axis=1)]).T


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
    ) -> None:
        """Add the sample `index`. `axis` is the channel axis."""
        stacks = np.asarray(reference)[None], stack_tensors([tensor])
        self.add(self.count(*stacks, [index], tolerance, axis, mask_level, second_axis))

    def count(
        self,
        reference: Array,
        tensor: Tensor,
        indices: Sequence[int],
        tolerance: Tolerance,
        axis: int | None,
        mask_level: float | None = None,
        second_axis: int | None = None,
    ) -> SampleSums:
        """Add a stack of samples to the counts and extremes. Their float sums are returned, for `add`.

        The axes are those of one sample. Several samples must be small, fit one block, and have no mask.
        """
        sums, samples = SampleSums.zeros(len(indices)), len(indices)
        self.axis = axis
        self.samples += samples
        self.is_integer = reference.dtype.kind != "f"
        self.elements += max(reference.size, tensor.codes.size)
        if reference.shape != tensor.codes.shape:
            self.misshapen += samples
        elif self.is_integer:
            self.equal += int(np.count_nonzero(reference == tensor.dequantize()))
        elif reference.size:
            sums = self._count_real(reference, tensor, tolerance, axis, mask_level)
            figures = [
                (-EXACT_DB if (figure := decibels(signal, noise)) is None else figure, index)
                for (signal, noise), index in zip(sums.powers.tolist(), indices, strict=True)
                if signal or noise  # values where the baseline has none are as wrong as can be
            ]
            self._keep_worst(min(figures, default=None))
        if second_axis is not None:
            self.across = self.across or ErrorStatistics()
            sums.across = self.across.count(reference, tensor, indices, tolerance, second_axis, mask_level)
        return sums

    def add(self, sums: SampleSums) -> None:
        self.channel_signal = sum_in_order(self.channel_signal, sums.signal)
        self.channel_noise = sum_in_order(self.channel_noise, sums.noise)
        for product, run_power in zip(sums.product.tolist(), sums.run_power.tolist(), strict=True):
            self.product += product
            self.run_power += run_power
        if sums.across:
            self.across = self.across or ErrorStatistics()
            self.across.add(sums.across)

    def _keep_worst(self, sample: tuple[float, int] | None) -> None:
        self.worst_sample = min(filter(None, (self.worst_sample, sample)), default=None)

    def _count_real(
        self, reference: Array, tensor: Tensor, tolerance: Tolerance, axis: int | None, mask_level: float | None
    ) -> SampleSums:
        encoding = tensor.encoding or plain_encoding(tensor.codes.dtype)
        mask_level = level_in(reference, mask_level)  # which one block cannot tell
        shape, layout = reference.shape, channel_layout(reference.shape[1:], axis)
        reference, codes = reference.reshape(-1, *layout), tensor.codes.reshape(-1, *layout)
        scale, zero_point = (
            np.broadcast_to(part, shape).reshape(-1, *layout) if part.ndim else part.astype(np.float64)
            for part in encoding.broadcast(len(shape))
        )
        sums, values = SampleSums.zeros(len(reference), layout[1]), np.zeros(layout[1])
        with np.errstate(invalid="ignore", over="ignore"):
            for before, channels, after in blocks(layout):
                block = slice(None), before, channels, after
                grid = (scale[block], zero_point[block]) if scale.ndim else (scale, zero_point)
                own, counts = self._count_block(reference[block], codes[block], *grid, encoding, tolerance, mask_level)
                sums.signal[:, channels] += own.signal
                sums.noise[:, channels] += own.noise
                sums.product += own.product
                sums.run_power += own.run_power
                values[channels] += counts
        self.channel_values = padded_sum(self.channel_values, values)
        return sums

    def _count_block(
        self,
        reference: Array,
        codes: Array,
        scale: Array,
        zero_point: Array,
        encoding: Encoding,
        tolerance: Tolerance,
        mask_level: float | None,
    ) -> tuple[SampleSums, Array]:
        """Returns its sums, and each channel's count of non-zero baseline values."""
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
        run_power, product = sample_dots(x, x), sample_dots(r, x)
        if not (encoding.is_integer or math.isfinite(run_power.sum())):
            self.nonfinite += x.size - int(np.count_nonzero(np.isfinite(x)))

        np.abs(r, out=band)
        band *= tolerance.rtol
        if tolerance.atol:
            band += tolerance.atol
        error = np.abs(np.subtract(x, r, out=x), out=x)
        self.within += int(np.count_nonzero(error <= band)) - masked
        self.max_error = max(self.max_error, float(np.fmax.reduce(error.max(axis=(1, 2, 3)))))
        noise = channel_squares(error)

        # The same values as `r`; where they can be float32, a pass over them takes half the time.
        counted, rounded = r if masked else reference, x
        _round_to_grid(r, scale, encoding, out=rounded)
        self.clipped += _saturate(rounded, counted, scale, zero_point, encoding)
        rounded *= scale
        rounded -= r
        self.within_if_rounded += int(np.count_nonzero(np.abs(rounded, out=rounded) <= band)) - masked
        return SampleSums(signal, noise, product, run_power), channel_counts(counted != 0)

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
        self.channel_signal = padded_sum(self.channel_signal, other.channel_signal)
        self.channel_noise = padded_sum(self.channel_noise, other.channel_noise)
        self.channel_values = padded_sum(self.channel_values, other.channel_values)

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
