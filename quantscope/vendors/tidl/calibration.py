"""The two ways in which TIDL gets its ranges and biases: from a prototxt, or from passes over the quantized network."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from quantscope.core import Array, Encoding, InputError, Sample
from quantscope.model import Layer, Network, OrtSession, blaming, operators
from quantscope.quant import LayerPlan, LayerSettings, Plan, lower_to_qdq
from quantscope.quant.compiler_calibration import Settings
from quantscope.quant.distribution import Distribution
from quantscope.quant.plan import Range
from quantscope.quant.scales import clip_bounds, is_symmetric_only
from quantscope.quant.transforms.bias import can_correct
from quantscope.vendors.files import side_text
from quantscope.vendors.tidl.encodings import ProtoLayer, is_prototxt, parse_prototxt
from quantscope.vendors.tidl.records import CONVERTED

# The share of a channel's mean error that one pass takes out. In the first and last tenth of the passes, a tenth of it.
_BIAS_STEP = 0.05
_WIDENING = 1.025


@dataclass(frozen=True)
class FromPrototxt:
    """A prototxt's `entries`, by the tensor that each layer writes."""

    path: Path
    entries: dict[str, ProtoLayer] = field(compare=False)
    title = "the prototxt"

    @classmethod
    def read(cls, path: Path) -> Self:
        entries = {one.name: one for one in reversed(_parsed(side_text(path), path)) if one.outputs}
        # Of a tensor's two forms around a data-convert layer, the accelerator computes with this one.
        converted = {name.removesuffix(CONVERTED): one for name, one in entries.items() if name.endswith(CONVERTED)}
        return cls(path, entries | converted)

    def lacking(self, layers: Iterable[Layer], network: Network) -> list[str]:
        """Of these, the layers without a range. One that only moves data takes its input's."""
        own = (one for one in layers if not network.moves_data(one))
        return [one.name for one in own if one.tensor not in self.entries or not self.entries[one.tensor].range]

    def calibrated(self, start: Settings, plan: Callable[[Settings], Plan], samples: Sequence[Sample]) -> Settings:
        first, settings = plan(start), dict(start)
        for planned in first.layers:
            layer, entry = planned.layer, self.entries.get(planned.layer.tensor)
            if entry is None or not planned.precision.is_integer:
                continue
            low, high = entry.range or (0, 0)
            if low > high or not np.isfinite([low, high, *entry.bias]).all():
                raise InputError(
                    f"{self.path}, layer {entry.name!r}, has `min` above `max` or a number that is not finite. "
                    "Correct it, or calibrate again."
                )
            own = _with_range(start[layer.name], planned, first, entry.range)
            if entry.bias and planned.bias and layer.bias:
                if (size := first.network.graph.constants[layer.bias].size) != len(entry.bias):
                    raise InputError(
                        f"{self.path} has {len(entry.bias)} biases for {layer.name!r}, which has {size}. "
                        "Use the very model that the file was made from."
                    )
                own = replace(own, bias=entry.bias)
            settings[layer.name] = own
        return settings


@lru_cache(maxsize=2)
def _parsed(text: str, path: Path) -> list[ProtoLayer]:
    """A scheme is resolved again for each variant of it that is tried."""
    if not is_prototxt(text):
        raise InputError(f"{path} is no TIDL quantization prototxt. Name one, or remove quant_params_proto_path.")
    return parse_prototxt(text, path)


@dataclass(frozen=True)
class FixedPointPasses:
    """So many passes of the quantized network over the first `frames` samples. Each plans with the last one's ranges.

    Under scale type 4, which `is_asymmetric`, saturation widens a range, and a convolution without a bias gets one.
    """

    count: int
    frames: int
    is_asymmetric: bool
    title = "TIDL's calibration passes"

    def calibrated(self, start: Settings, plan: Callable[[Settings], Plan], samples: Sequence[Sample]) -> Settings:
        if samples and samples[0].steps:
            raise InputError(
                "TIDL's calibration passes take single frames, so `tidl_options` with `calibration_iterations` cannot "
                "be used with `model.state`. Remove that option, and the ranges come from the float model."
            )
        frames, first = [samples[at] for at in range(min(self.frames, len(samples)))], plan(start)
        network, constants = first.network, first.network.graph.constants
        corrected = [
            one.layer
            for one in first.layers
            if start[one.layer.name].corrects_bias and one.layer.bias and can_correct(one.layer, network, first.target)
        ]
        biases = {layer.name: constants[str(layer.bias)].astype(np.float64) for layer in corrected}
        adjusted = [layer for layer in corrected if self.is_asymmetric or biases[layer.name].any()]
        wanted = _float_means(adjusted, network, frames)
        settings, slow = dict(start), self.count // 10
        for number in range(self.count + 1):
            for name, bias in biases.items():
                settings[name] = replace(settings[name], bias=tuple(bias.ravel().tolist()))
            if number == self.count:
                break
            current = plan(settings)
            ranges, means = self._observed(current, start, adjusted, frames)
            for name, ends in ranges.items():
                settings[name] = _with_range(settings[name], current.by_name[name], current, ends)
            step = _BIAS_STEP if slow <= number < self.count - slow else _BIAS_STEP / 10
            for layer in adjusted:
                beta = layer.nodes[0].attribute("beta", 1)
                biases[layer.name] = biases[layer.name] + step * (wanted[layer.name] - means[layer.name]) / beta
        return settings

    def _observed(
        self, plan: Plan, start: Settings, adjusted: list[Layer], frames: list[Sample]
    ) -> tuple[dict[str, Range], dict[str, Array]]:
        """One pass: the ranges of the layers that have their own, and the channel means of those `adjusted`."""
        # Where a float tensor enters, TIDL takes its extremes, which no pass changes.
        ranged = [
            one for one in plan.layers if one.ranges and one.layer.nodes and not plan.network.moves_data(one.layer)
        ]
        lowered, ranges = lower_to_qdq(plan), dict[str, Range]()
        means = {layer.name: np.zeros(()) for layer in adjusted}
        if not ranged:
            return ranges, means
        session = OrtSession(lowered.graph.extract([one.layer.tensor for one in ranged]), optimize=False)
        widens = {
            one.layer.name: self.is_asymmetric and not is_symmetric_only(one.layer, plan.network, plan.target)
            for one in ranged
        }
        for number, sample in enumerate(frames):
            with blaming(sample):
                values = session.run(sample.inputs)
            for layer in (one.layer for one in ranged if values[one.layer.tensor].size):
                method = start[layer.name].calibration.method
                ends = _ends(values[layer.tensor], method)
                joined = _joined(ranges.get(layer.name, ends), ends, number, method)
                encoding = plan.encodings[layer.tensor]
                ranges[layer.name] = _widened(joined, ends, encoding) if widens[layer.name] else joined
            for layer in adjusted:
                means[layer.name] = means[layer.name] + _channel_means(values[layer.tensor], layer) / len(frames)
        return ranges, means


def _with_range(settings: LayerSettings, planned: LayerPlan, plan: Plan, ends: Range | None) -> LayerSettings:
    """A layer that shares its input's encoding has no range, and a Clip's bounds are its layer's."""
    is_clipped = all(map(math.isfinite, clip_bounds(planned.layer, plan.network)))
    return replace(settings, range=ends) if planned.ranges and not is_clipped else settings


def _ends(values: Array, method: str) -> Range:
    seen = Distribution.of(values, histogram=method == "trimmed_mean")
    low, high = seen.histogram.sample_ends[1] if seen.histogram else (seen.low, seen.high)
    return float(low), float(high)


def _joined(before: Range, ends: Range, earlier_frames: int, method: str) -> Range:
    if method == "minmax":
        return min(before[0], ends[0]), max(before[1], ends[1])
    low, high = (old + (new - old) / (earlier_frames + 1) for old, new in zip(before, ends, strict=True))
    return low, high


def _widened(joined: Range, ends: Range, encoding: Encoding) -> Range:
    """A frame that reaches the last code moves the range's top outwards; failing that, the first code its bottom."""
    (low, high), (first, last) = joined, encoding.code_range
    lowest, highest = encoding.quantize(np.array(ends, np.float32))
    if highest == last:
        return low, max(high * _WIDENING, high / _WIDENING)
    return (min(low * _WIDENING, low / _WIDENING) if lowest == first else low), high


def _float_means(layers: list[Layer], network: Network, frames: list[Sample]) -> dict[str, Array]:
    means = {layer.name: np.zeros(()) for layer in layers}
    if layers:
        session = OrtSession(network.graph.extract([layer.tensor for layer in layers]))
        for values in (session.run(sample.inputs) for sample in frames):
            for layer in layers:
                means[layer.name] = means[layer.name] + _channel_means(values[layer.tensor], layer) / len(frames)
    return means


def _channel_means(values: Array, layer: Layer) -> Array:
    channels = np.moveaxis(values, 1 if layer.op in operators.CONVOLUTIONS else -1, 0)
    return np.asarray(channels.reshape(len(channels), -1).mean(axis=1, dtype=np.float64))
