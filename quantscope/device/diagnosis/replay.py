"""Replays one matched tensor from the device's own inputs, and sets its error against what quantization explains."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from quantscope.core import Array, InputError
from quantscope.device.diagnosis.noise_model import NoiseModel
from quantscope.device.diagnosis.residual import Pair, Residual, add_columns
from quantscope.device.diagnosis.view import DeviceView
from quantscope.model import Segment, operators
from quantscope.runtime.shards import map_shards

# How many times the allowed noise power is "far beyond" it. A part of a tensor scatters more than the whole.
WHOLE_MARGIN = 10.0
_PART_MARGIN = 16.0
_CHANNEL_MARGIN = 32.0
_ROUGH_FACTOR = 4.0
_FEW_VALUES = 32
# Noise that is always allowed, as a share of the signal: for fp16 and TF32 sums and short multipliers, for curves
# that devices read from tables, and for bfloat16 or saturation in tensors that the trace lacks.
_FLOOR, _CURVE_FLOOR, _HIDDEN_FLOOR = 1e-6, 1e-5, 1e-4
_PLAIN = operators.WEIGHTED | operators.MOVES_DATA | operators.POOLS | {"Add", "Sub", "Mul", "Relu", "Clip", "Concat"}
_SUMS = {"ReduceMean", "ReduceSum", "GlobalAveragePool", "AveragePool"}
# Of a float32 sum in any order, as a share of the sum of its terms' sizes.
_SUM_ERROR = 2.0**-20
_SPATIAL = (operators.POOLS | operators.CONVOLUTIONS | {"Pad", "Resize"}) - {"GlobalAveragePool", "GlobalMaxPool"}


@dataclass
class ErrorBudget:
    """Noise that quantization explains. The rows of `channels` are from the output's rounding, from rounded
    weights and inputs, from dithered weights, and the floor. `samples` holds each one's total.
    With `is_rough`, the trace lacks tensors on the way, whose saturation or gains can single out a channel.
    """

    channels: Array = field(default_factory=lambda: np.zeros((4, 0)))
    samples: list[float] = field(default_factory=list)
    is_rough: bool = False

    def merge(self, other: "ErrorBudget") -> None:
        self.channels = add_columns(self.channels, other.channels)
        self.samples += other.samples

    @property
    def by_channel(self) -> Array:
        rounding, rounded, dithered, floor = self.channels
        return np.asarray(rounding + np.maximum(rounded, dithered) + floor)

    @property
    def total(self) -> float:
        return float(self.by_channel.sum())

    @property
    def variance(self) -> float:
        """The noise of one value, in squared steps of the output. Zero for floats."""
        rounding = float(self.channels[0].sum())
        return self.total / rounding / 12 if rounding else 0.0


@dataclass(frozen=True)
class Excess:
    """Where a residual is far beyond its budget. `channels` are worst first, and `samples` are positions."""

    whole: bool
    channels: list[int]
    edges: list[str]
    samples: list[int]

    def __bool__(self) -> bool:
        return bool(self.whole or self.channels or self.edges or self.samples)


def find_excess(residual: Residual, budget: ErrorBudget) -> Excess:
    counts, _, noise = residual.totals
    density = budget.total / (residual.count or 1)
    allowed = np.maximum(budget.by_channel, density * counts)
    if budget.is_rough:
        allowed = _ROUGH_FACTOR * np.maximum(allowed, density * _FEW_VALUES)
    margin = WHOLE_MARGIN if residual.count >= _FEW_VALUES else _CHANNEL_MARGIN
    edges = {name: sums for name, sums in residual.edges.items() if name != "interior" and sums[0] >= _FEW_VALUES}
    usual = budget.total / (len(budget.samples) or 1)
    sample_margin = _PART_MARGIN if residual.count >= _FEW_VALUES * len(residual.samples) else _CHANNEL_MARGIN
    samples = enumerate(zip(residual.samples, budget.samples, strict=True))
    return Excess(
        whole=residual.noise > margin * budget.total,
        channels=sorted(np.flatnonzero(noise > _CHANNEL_MARGIN * allowed).tolist(), key=lambda index: -noise[index]),
        edges=[name for name, (count, power) in edges.items() if power > _PART_MARGIN * density * count],
        samples=[position for position, (power, own) in samples if power > sample_margin * max(own, usual)],
    )


Hypothesis = Callable[[dict[str, Array]], Mapping[str, Array]]


class LayerReplay:
    """A segment in fp32 on the device's inputs. A `change` takes those, and gives other inputs or constants to try."""

    def __init__(self, view: DeviceView, segment: Segment) -> None:
        self.view, self.segment, self.network = view, segment, view.network
        self.tensor = segment.outputs[0]
        self._is_spatial = any(node.kind in _SPATIAL for node in segment.nodes)
        computing = {node.kind for node in segment.nodes} - operators.MOVES_DATA
        self._only_sums = bool(computing) and computing <= _SUMS

    @cached_property
    def axis(self) -> int | None:
        return self.network.channel_axes.get(self.tensor)

    def pair(self, position: int, change: Hypothesis | None = None) -> Pair:
        return self._pair(self.view.inputs(self.segment, position), position, change)

    def residual(
        self, change: Hypothesis | None = None, positions: range | None = None, offsets: Array | None = None
    ) -> Residual:
        """`offsets` are added to the replay wherever a Relu has not made it zero."""

        def work(shard: range) -> Residual:
            residual = Residual()
            for position in shard:
                pair = self.pair(position, change)
                if offsets is not None and offsets.size == pair.by_channel(pair.valid).size:
                    pair = Pair.of(pair.replayed + offsets * (pair.replayed != 0), pair.held, self.axis, None)
                residual.update(pair, self._is_spatial)
            return residual

        total = Residual()
        for part in map_shards(work, self.view.positions if positions is None else positions):
            total.merge(part)
        return total

    def measure(self, noise_model: NoiseModel) -> tuple[Residual, ErrorBudget]:
        is_plain = all(node.kind in _PLAIN for node in self.segment.nodes)
        floor = _FLOOR if is_plain and not noise_model.hidden else _CURVE_FLOOR
        if noise_model.hidden_bits or self.view.is_bfloat16(self.tensor):
            floor = _HIDDEN_FLOOR

        def work(shard: range) -> tuple[Residual, ErrorBudget]:
            residual, budget = Residual(), ErrorBudget()
            for position in shard:
                inputs = self.view.inputs(self.segment, position)
                pair = self._pair(inputs, position, None)
                residual.update(pair, self._is_spatial)
                budget.merge(
                    _budget(pair, None if noise_model.is_exact else noise_model.results(inputs, position), floor)
                )
            return residual, budget

        residual, budget = Residual(), ErrorBudget(is_rough=bool(noise_model.hidden))
        for part, allowed in map_shards(work, self.view.positions):
            residual.merge(part)
            budget.merge(allowed)
        return residual, budget

    def _pair(self, inputs: dict[str, Array], position: int, change: Hypothesis | None) -> Pair:
        replayed = self.segment.run(inputs, change(inputs) if change else None)[self.tensor]
        held = self.view.held(self.tensor, position)
        if replayed.shape != held.values.shape:
            raise InputError(
                f"The size of {self.tensor!r} depends on the values before it. Leave it out of the trace with `map`."
            )
        if self._only_sums:
            # Terms that cancel, as in the mean of centred values, leave only the rounding of float32 sums.
            sizes = self.segment.run({name: _size(values) for name, values in inputs.items()})[self.tensor]
            with np.errstate(invalid="ignore"):
                is_same = np.isfinite(sizes) & (np.abs(held.values - replayed) <= _SUM_ERROR * sizes)
            replayed = np.where(is_same, held.values, replayed)
        return Pair.of(replayed, held, self.axis, self.network.mask_levels.get(self.tensor))


def _size(values: Array) -> Array:
    return np.abs(values) if values.dtype.kind == "f" else values


def _budget(pair: Pair, noise_model: tuple[Array, list[Array]] | None, floor: float) -> ErrorBudget:
    def noise(values: Array) -> Array:
        error = np.where(pair.valid, np.clip(values, pair.held.low, pair.held.high) - pair.expected, 0)
        # Where rounding a mask leaves NaN, nothing can be said against the device.
        error = np.where(np.isfinite(error), error, pair.expected)
        return pair.by_channel(error, error)

    variance = np.square(pair.held.step, dtype=np.float64) / 12
    if variance.size > 1:  # a channel with a far coarser step than the others loses no more than its values
        variance = np.minimum(variance, np.median(variance) + np.square(pair.expected))
    rounding = pair.by_channel(pair.valid * variance)
    rounded = noise(noise_model[0]) if noise_model else 0 * rounding
    dithers = noise_model[1] if noise_model else []
    dithered = np.mean([noise(values) for values in dithers], axis=0) if dithers else 0 * rounding
    budget = ErrorBudget(np.array([rounding, rounded, dithered, floor * pair.by_channel(pair.expected, pair.expected)]))
    budget.samples = [budget.total]
    return budget
