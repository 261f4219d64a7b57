"""Which of the outputs' channels carry something in the baseline, and which of those a scheme has left dead."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from quantscope.core import Array, left_out
from quantscope.sensitivity.output_noise import OutputNoise

# A channel is dead if it spans under this share of what it spans in the baseline.
_DEAD_SHARE = 0.05
# On fewer values, a channel's span is chance.
_FEWEST_VALUES = 8
# A score that stays under this share of 1, or of its tensor's peak, is of a class that these samples lack.
_IDLE_SCORE = 0.02
# Under this share of a channel's own peak, or its square of the tensor's, variation is rounding.
_NO_VARIATION = 1e-3
# A channel with under this share of its tensor's mean power hardly counts in the tensor's SQNR.
_QUIET_SHARE = 0.01


class ChannelStatistics:
    """The baseline's statistics for each entry of an `OutputNoise`, on some samples.

    `is_live` entries vary and matter. `is_quiet` are those of them that their tensor's SQNR does not see, as scores
    beside boxes. `power_over_variance` is large for an entry that varies little around its mean.
    """

    def __init__(self, output_noise: OutputNoise, references: Sequence[Mapping[str, Array]]) -> None:
        self._output_noise = output_noise
        self._extremes = np.array([self.extremes(one, one) for one in references])
        counts, sums, squares = (
            np.sum([self._reduced(one, one, np.add, 0, term) for one in references], axis=0)
            for term in (np.ones_like, np.asarray, np.square)
        )
        tensors = output_noise.tensors
        sizes = [(tensors.index(name), size) for (name, _), size in _in_order(output_noise)]
        self._owners = np.concatenate([np.arange(len(tensors)), *(np.full(size, owner) for owner, size in sizes)])
        low, high = self._extremes[:, 0].min(axis=0), self._extremes[:, 1].max(axis=0)
        peak = np.maximum(np.maximum(high, -low), 0)
        is_idle = (low >= 0) & (peak < _IDLE_SCORE * np.minimum(peak[self._owners], 1))
        varies = high - low > _NO_VARIATION * np.maximum(peak, _NO_VARIATION * peak[self._owners])
        self.is_live = varies & ~is_idle & (counts >= _FEWEST_VALUES)
        power, mean = squares / np.maximum(counts, 1), sums / np.maximum(counts, 1)
        self.is_quiet = self.is_live & (power < _QUIET_SHARE * power[self._owners])
        variance = power - mean**2
        self.power_over_variance = np.divide(power, variance, out=np.ones_like(power), where=variance > 0)

    def extremes(self, reference: Mapping[str, Array], values: Mapping[str, Array]) -> Array:
        """One sample's lowest and highest value for each entry."""
        low = self._reduced(reference, values, np.minimum, np.inf)
        return np.stack([low, self._reduced(reference, values, np.maximum, -np.inf)])

    def dead(self, extremes: Array) -> Array:
        """`extremes` are a run's, on the same samples."""
        own, theirs = (one[:, 1].max(axis=0) - one[:, 0].min(axis=0) for one in (extremes, self._extremes))
        return np.asarray(self.is_live & (own < _DEAD_SHARE * theirs))

    def describe(self, dead: Array) -> str:
        """The first of the `dead` entries, and how many more there are."""
        first, tensors = int(np.argmax(dead)), self._output_noise.tensors
        if first < len(tensors):
            return f"{tensors[first]!r} is dead: it hardly varies, though the baseline's does"
        start = len(tensors)
        for (name, axis), size in _in_order(self._output_noise):
            if first < start + size:
                count = np.count_nonzero(dead[start : start + size])
                return (
                    f"{count} channel(s) of {name!r} are dead, first index {first - start} along axis {axis}: they "
                    "hardly vary, though the baseline's do"
                )
            start += size
        raise AssertionError("every entry is a tensor or a channel")

    def _reduced(
        self,
        reference: Mapping[str, Array],
        values: Mapping[str, Array],
        reduction: np.ufunc,
        neutral: float,
        term: Callable[[Array], Array] | None = None,
    ) -> Array:
        """Without masked values, and those that are not finite in the baseline."""
        noise, network = self._output_noise, self._output_noise.network
        wholes, parts = [], []
        for name in noise.tensors:
            kept = term(values[name].astype(np.float64)) if term else values[name]
            if (excluded := left_out(reference[name], network.mask_levels.get(name))) is not None:
                kept = np.where(excluded, neutral, kept)
            for axis in (axis for tensor, axis in noise.channels if tensor == name):
                own = network.state.stacked_axis(axis)
                others = tuple(other for other in range(kept.ndim) if other != own)
                part = np.ravel(reduction.reduce(kept, others, initial=neutral))
                parts.append(np.pad(part, (0, noise.channels[name, axis] - len(part)), constant_values=neutral))
            wholes.append(reduction.reduce(parts[-1], initial=neutral))
        return np.concatenate([wholes, *parts], dtype=np.float64)


def _in_order(output_noise: OutputNoise) -> Iterator[tuple[tuple[str, int | None], int]]:
    return (item for name in output_noise.tensors for item in output_noise.channels.items() if item[0][0] == name)
