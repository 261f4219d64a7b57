"""A trace's tensors as real values, each with the resolution in which the device held it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from quantscope.core import Array, Encoding, Tensor, along
from quantscope.device.matching.matched import MatchedTrace
from quantscope.model import Network, Segment
from quantscope.vendors.grids import find_step

# With fewer distinct values than this, a float tensor may be on a grid without showing it.
_FEW_LEVELS = 64
# With fewer, taking the extremes for saturated would leave nothing to compare.
_MIN_LEVELS = 6
_UNSURE_GAIN = 0.5
_SAME_STEP = 1e-3


@dataclass(frozen=True, eq=False)
class DeviceValues:
    """One sample of a tensor. `step`, `low` and `high` broadcast against `values`; a float's step is zero."""

    values: Array
    step: Array
    low: Array
    high: Array


@dataclass(frozen=True)
class _Resolution:
    """How finely a tensor is held. `bits` is None for real floats; `step` is set where dequantized ones show it."""

    bits: int | None
    step: float | None = None
    is_bfloat16: bool = False


@dataclass(eq=False)
class DeviceView:
    """A matched trace read as real values.

    `positions` are the compared samples. `gains` are per-channel factors that the device's next layers undo, and
    `gain_errors` how far each may be off, relative to it. `disputed` are inputs of a sum whose gains disagree:
    one has a wrong scale, and nothing says which.
    """

    matched: MatchedTrace
    positions: range
    gains: dict[str, Array] = field(default_factory=dict)
    gain_errors: dict[str, Array] = field(default_factory=dict)
    disputed: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._after_weights: set[str] = set()
        for layer in self.network.layers:
            if layer.weight or not self._after_weights.isdisjoint(layer.inputs):
                self._after_weights.update(self.network.inner_tensors(layer), layer.outputs)
        self._grids = {name: self._find_grid(name) for name in self.matched.cuts}
        self.narrowest = min((grid.bits for grid in self._grids.values() if grid and grid.bits), default=None)

    @property
    def network(self) -> Network:
        return self.matched.network

    def bits(self, tensor: str) -> int | None:
        """The width of the integers behind a tensor; None for floats and for tensors that the trace lacks."""
        return self._grid(tensor).bits if tensor in self._grids else None

    def is_bfloat16(self, tensor: str) -> bool:
        return self._grid(tensor).is_bfloat16

    def tensor(self, name: str, position: int) -> Tensor:
        """The device's codes, with an encoding that reads them in the model's units."""
        tensor = self.matched.read(name, position)
        if name not in self.gains:
            return tensor
        encoding = tensor.encoding or Encoding.of(tensor.codes.dtype)
        scale = encoding.scale / self.gains[name]
        return Tensor(tensor.codes, Encoding.of(encoding.dtype, scale, encoding.zero_point, self._axis(name)))

    def held(self, name: str, position: int) -> DeviceValues:
        tensor = self.matched.read(name, position)
        values, encoding = tensor.as_operand(), tensor.encoding
        recorded = self.matched.matches[name].entry.grid
        if recorded and recorded.axis is None and not (encoding and encoding.is_integer):
            encoding = recorded
        if encoding and encoding.is_integer:
            step = encoding.broadcast(values.ndim)[0]
            parts = [step, *(np.reshape(end, step.shape) for end in encoding.real_range)]
        else:
            parts = [np.asarray(part) for part in _unrecorded(values, self._grid(name))]
        if name not in self.gains:
            return DeviceValues(values, *parts)
        gain = along(self.gains[name], self._axis(name), values.ndim)
        return DeviceValues((values / gain).astype(np.float32), *(part / gain for part in parts))

    def inputs(self, segment: Segment, position: int) -> dict[str, Array]:
        """What a segment reads on the device."""
        needs_feed = len(segment.graph.inputs) > len(segment.reads)
        feed: Mapping[str, Array] = self.matched.feed(position) if needs_feed else {}
        return {**feed, **{name: self.tensor(name, position).as_operand() for name in segment.reads}}

    def sure_gains(self, tensor: str) -> Array:
        """With the usual gain in place of those that the samples hardly show. Empty for a tensor without gains."""
        gains = self.gains.get(tensor, np.ones(0))
        return np.where(self.gain_errors[tensor] < _UNSURE_GAIN, gains, np.median(gains)) if len(gains) else gains

    @contextmanager
    def without_gains(self, tensors: Iterable[str]) -> Iterator[None]:
        """Within it, these tensors read as the device holds them."""
        gains = {name: self.gains.pop(name) for name in tensors if name in self.gains}
        try:
            yield
        finally:
            self.gains.update(gains)

    def _axis(self, name: str) -> int | None:
        return self.network.channel_axes.get(name)

    def _grid(self, name: str) -> _Resolution:
        return self._grids[name] or _Resolution(self.narrowest)

    def _find_grid(self, name: str) -> _Resolution | None:
        """None where the values are too few to tell, or would be on their grid in any run."""
        entry, tensor = self.matched.matches[name].entry, self.matched.read(name, 0)
        encoding = entry.grid or tensor.encoding
        if encoding and encoding.is_integer:
            return _Resolution(encoding.format.nominal.bits)
        levels = np.unique(tensor.codes[np.isfinite(tensor.codes)]).astype(np.float64)
        step = entry.step or (find_step([levels]) if tensor.codes.dtype != np.float16 else None)
        if step and self._has_grid_in_fp32(name, step):
            return None
        if not step and len(levels) >= _FEW_LEVELS and not (np.frexp(levels)[0] * 256 % 1).any():
            return _Resolution(None, is_bfloat16=True)
        if step and len(levels):
            return _Resolution(8 if levels[-1] - levels[0] < 256 * step else 16, step)
        return _Resolution(None) if len(levels) >= _FEW_LEVELS or tensor.codes.dtype == np.float16 else None

    def _has_grid_in_fp32(self, name: str, step: float) -> bool:
        """Pixels are whole numbers before any device rounds them, and stay evenly spaced when they are scaled."""
        if name in self._after_weights:
            return False
        own = find_step([Segment(self.network, [name], ()).run(self.matched.feed(0))[name]])
        return own is not None and abs(own / step - 1) < _SAME_STEP


def _unrecorded(values: Array, grid: _Resolution) -> tuple[float, float, float]:
    """The step and the limits of floats. If they span much of their grid, their extremes may be its ends."""
    finite = values[np.isfinite(values)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    if grid.bits is None:
        return 0.0, -np.inf, np.inf
    if grid.step is None:
        ends = (low or -np.inf, high or np.inf) if len(np.unique(finite)) >= _MIN_LEVELS else (-np.inf, np.inf)
        return 2 * max(-low, high) / 2 ** (grid.bits - 1), *ends
    is_wide = high - low >= grid.step * 2**grid.bits / 4
    return grid.step, low if is_wide and low else -np.inf, high if is_wide and high else np.inf
