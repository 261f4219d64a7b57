"""The first sample of a trace's tensors, searchable by value."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from quantscope.core import Array, Encoding, Shape, Tensor, decibels, left_out, other_axes, power
from quantscope.device.matching.layouts import Layout, layouts_between, squeezed
from quantscope.device.matching.scales import grid_for
from quantscope.model import Network
from quantscope.vendors.trace import TraceEntry

# Scores stop here, so that two fits that differ only by float32's noise tie.
PERFECT_DB = 100.0
# Unrelated tensors score under 10 dB, and a healthy int8 layer 20 dB or more.
LIKELY_DB = 10.0
CLEAR_DB = 6.0
# A fit is this much less convincing if it needs a gain for each channel.
_GAIN_PENALTY_DB = 3.0
_MIN_VALUES_PER_GAIN = 16
# Saturation earns at most this much, or a tensor would fit the output of the Relu after it as well as its own.
_SATURATION_CREDIT_DB = 15.0
_ALIKE = 0.3
_SKETCH_VALUES = 1024
_MASKED = -1e3


@dataclass(frozen=True, eq=False)
class Fit:
    """How well an entry, read in one layout, agrees with a prediction. It decides matches and is never reported.

    `values` are the entry's. `without_gain` are those divided by each channel's gain, if that fits much better.
    `ceiling` is the score that rounding to the entry's encoding allows. `is_masked` says that it leaves places out.
    """

    entry: TraceEntry
    layout: Layout
    score: float
    ceiling: float
    has_same_shape: bool
    is_masked: bool
    values: Array
    without_gain: Array | None = None


class _Sketches:
    """Short stand-ins for many tensors of one shape, to find those like a given one without reading them all.

    A name has one row for each layout that its tensor can be read in.
    """

    def __init__(self, tensors: Iterable[tuple[str, Array]]) -> None:
        self.rows: dict[str, list[int]] = {}
        self._names, sketches = [], []
        for row, (name, values) in enumerate(tensors):
            self.rows.setdefault(name, []).append(row)
            self._names.append(name)
            sketches.append(_sketch(values))
        self._units = _units(np.array(sketches)) if sketches else np.zeros((0, 0))

    def ranked(self, predicted: Array) -> Iterator[str]:
        """The most alike first."""
        rows = np.argsort(-_correlations(self._units, predicted), kind="stable") if self._names else ()
        return (self._names[row] for row in rows)

    def likeness(self, name: str, predicted: Array) -> float:
        return float(_correlations(self._units[self.rows[name]], predicted).max()) if name in self.rows else 0.0


class Pool:
    """A trace's entries on its first sample. `free` are those that no tensor has taken yet, in the trace's order.

    Codes without a scale are read with the one that `scales` has for the tensor that they are held against.
    """

    def __init__(self, network: Network, scales: Mapping[str, Encoding]) -> None:
        self._network, self._scales = network, scales
        self._stored: dict[str, Tensor] = {}
        self.free: dict[str, TraceEntry] = {}
        self._by_shape: dict[Shape, _Sketches] = {}

    def among(self, entries: Iterable[TraceEntry]) -> "Pool":
        """One in which only these are free."""
        pool = Pool(self._network, self._scales)
        pool._stored, pool.free = self._stored, {entry.name: entry for entry in entries}
        return pool

    def encoding(self, entry: TraceEntry, tensor: str) -> Encoding | None:
        """The entry's, if it stands for that tensor."""
        stored = self.stored(entry)
        return stored.encoding or grid_for(stored.codes.dtype, self._scales.get(tensor))

    def stored(self, entry: TraceEntry) -> Tensor:
        if entry.name not in self._stored:
            self._stored[entry.name] = entry.read(0)
        return self._stored[entry.name]

    def layouts(self, entry: TraceEntry, shape: Shape) -> tuple[Layout, ...]:
        return layouts_between(self.stored(entry).codes.shape, shape, entry.layout)

    def candidates(self, shape: Shape) -> Iterator[TraceEntry]:
        """The free entries that can be read as this shape, in the trace's order."""
        return (self.free[name] for name in self._sketches(shape).rows if name in self.free)

    def nearest(self, predicted: Array, count: int) -> list[TraceEntry]:
        """The free entries whose sketches are most like the prediction's."""
        found: dict[str, TraceEntry] = {}
        for name in self._sketches(predicted.shape).ranked(predicted):
            if name in self.free:
                found[name] = self.free[name]
            if len(found) == count:
                break
        return list(found.values())

    def resembles(self, entry: TraceEntry, predicted: Array) -> bool:
        """A quick test for a free entry. One that fails it fits poorly."""
        return self._sketches(predicted.shape).likeness(entry.name, predicted) > _ALIKE

    def fits(self, entry: TraceEntry, tensor: str, predicted: Array) -> list[Fit]:
        """One for each layout, the likeliest first."""
        layouts = self.layouts(entry, predicted.shape) if self.encoding(entry, tensor) else ()
        return [self._fit(entry, layout, tensor, predicted) for layout in layouts]

    def fit(self, entry: TraceEntry, tensor: str, predicted: Array) -> Fit | None:
        """In the likeliest layout, unless another is clearly the right one."""
        fits = self.fits(entry, tensor, predicted)
        if not fits:
            return None
        best = max(fits, key=lambda fit: fit.score)
        return best if best.score > max(fits[0].score, 0) + 3 else fits[0]

    def _fit(self, entry: TraceEntry, layout: Layout, tensor: str, predicted: Array) -> Fit:
        stored = Tensor(self.stored(entry).codes, self.encoding(entry, tensor))
        held = layout.restore(stored, predicted.shape)
        values = held.as_operand()
        same_shape = squeezed(stored.codes.shape) == squeezed(predicted.shape) and layout == Layout()
        wanted, actual = predicted.astype(np.float64), values.astype(np.float64)
        masked = left_out(predicted, self._network.mask_levels.get(tensor))
        for excluded in (masked, left_out(values, None)):
            if excluded is not None:
                wanted[excluded] = actual[excluded] = 0
        signal = power(wanted)
        score, ceiling = _ratio(signal, power(wanted - actual)), PERFECT_DB
        if held.encoding and held.encoding.is_integer:
            low, high = (
                np.reshape(end, held.encoding.broadcast(wanted.ndim)[0].shape) for end in held.encoding.real_range
            )
            score = min(_decibels(np.clip(wanted, low, high), actual), score + _SATURATION_CREDIT_DB)
            ceiling = _ratio(signal, wanted.size * float(np.mean(held.encoding.scale**2)) / 12)
        if (
            score < ceiling - _GAIN_PENALTY_DB
            and (gain := _gain(wanted, actual, self._network.channel_axes.get(tensor))) is not None
        ):
            gained = _decibels(actual, wanted * gain) - _GAIN_PENALTY_DB
            if gained > score:
                without_gain = (values / np.where(gain > 0, gain, 1)).astype(np.float32)
                return Fit(entry, layout, gained, ceiling, same_shape, masked is not None, values, without_gain)
        return Fit(entry, layout, score, ceiling, same_shape, masked is not None, values)

    def _sketches(self, shape: Shape) -> _Sketches:
        if shape not in self._by_shape:
            self._by_shape[shape] = _Sketches(
                (entry.name, _real(layout.restore(self.stored(entry), shape)))
                for entry in self.free.values()
                for layout in self.layouts(entry, shape)
            )
        return self._by_shape[shape]


def _real(tensor: Tensor) -> Array:
    """Bare codes are near enough to real values once they are about zero."""
    return tensor.as_operand() if tensor.encoding else tensor.codes - np.median(tensor.codes)


def _ratio(signal: float, noise: float) -> float:
    """Zero for a tensor of zeros, which would agree with any other such tensor."""
    return min(PERFECT_DB, decibels(signal, noise) or 0.0)


def _decibels(reference: Array, values: Array) -> float:
    return _ratio(power(reference), power(reference - values))


def _gain(wanted: Array, actual: Array, axis: int | None) -> Array | None:
    """The least-squares gain of each channel, or of the whole tensor if its channels are too short to tell."""
    if wanted.size < _MIN_VALUES_PER_GAIN // 2:
        return None
    if axis is not None and wanted.size < _MIN_VALUES_PER_GAIN * wanted.shape[axis]:
        axis = None
    others = other_axes(axis, wanted.ndim)
    signal = (wanted * wanted).sum(others, keepdims=True)
    return np.asarray(np.maximum((wanted * actual).sum(others, keepdims=True), 0) / np.where(signal > 0, signal, 1))


def _picks(values: Array) -> Array:
    """The same places of every tensor of one size."""
    flat = values.ravel()
    if flat.size <= _SKETCH_VALUES:
        return flat
    return np.asarray(flat[(np.arange(_SKETCH_VALUES) * 0.6180339887498949 % 1 * flat.size).astype(np.intp)])


def _sketch(values: Array) -> Array:
    """Compressed, so that outliers and gains do not rule it."""
    picks = _picks(values)
    picks = np.where(np.abs(picks) < 1e30, picks, 0)
    return np.asarray(np.sign(picks) * np.sqrt(np.abs(picks)), np.float32)


def _units(sketches: Array) -> Array:
    """Each row less its mean, at length 1."""
    centred = sketches - sketches.sum(axis=1, keepdims=True) / max(sketches.shape[1], 1)
    lengths = np.sqrt(np.einsum("ij,ij->i", centred, centred, dtype=np.float64))[:, None]
    return np.asarray(centred / np.where(lengths > 0, lengths, 1), np.float32)


def _correlations(units: Array, predicted: Array) -> Array:
    """All 1 for a constant prediction. Masked places are left out, since devices hold masks in their own ways."""
    unmasked, wanted = _picks(predicted) > _MASKED, _sketch(predicted)
    if unmasked.any() and not unmasked.all():
        units, wanted = _units(units[:, unmasked]), wanted[unmasked]
    wanted = _units(wanted[None])[0]
    return np.asarray(np.einsum("ij,j->i", units, wanted)) if power(wanted) else np.ones(len(units))
