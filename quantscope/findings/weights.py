"""Weights whose grid is too coarse for some output channels."""

from dataclasses import dataclass

import numpy as np

from quantscope.core import Array
from quantscope.findings.scheme_evidence import MeasuredScheme
from quantscope.model import Layer, operators
from quantscope.quant import LayerPlan
from quantscope.quant.settings import allows_per_channel
from quantscope.results import FindingKind

_STARVED_DB = 18
# Ordinary weights have 12 to 19 dB at 4 bits.
_STARVED_AT_4_BITS_DB = 10
_SHARE_OF_CHANNELS = 0.15
_SPREAD = 8


@dataclass(frozen=True)
class WeightFault:
    """A layer whose rounded weights leave many output channels with only about `sqnr_db`."""

    kind: FindingKind
    layer: Layer
    sqnr_db: float
    evidence: str
    per_channel_helps: bool


def weight_faults(measured: MeasuredScheme) -> list[WeightFault]:
    """Worst first."""
    faults = (_fault(measured, layer, measured.plan.by_name[layer.name]) for layer in measured.network.layers)
    return sorted(filter(None, faults), key=lambda fault: fault.sqnr_db)


def _fault(measured: MeasuredScheme, layer: Layer, planned: LayerPlan) -> WeightFault | None:
    network, rounded = measured.plan.network, planned.weight
    if not rounded or not rounded.encoding or not rounded.encoding.is_integer or planned.is_recorded:
        return None
    if network.input_axis(planned.layer) < 0:
        return None
    node = planned.layer.nodes[0]
    weight = operators.grouped(node, network.graph.constants[node.inputs[1]])
    error = operators.grouped(node, rounded.as_operand()) - weight
    power = _input_power(measured, planned.layer, weight.shape[0] * weight.shape[2]).reshape(len(weight), -1)
    signal, noise = (np.einsum("goi,gi->go", np.square(part).sum(axis=3), power).ravel() for part in (weight, error))
    live = signal > 0
    ratios = 10 * np.log10(signal[live] / np.maximum(noise[live], signal[live] * 1e-30))
    limit = _STARVED_AT_4_BITS_DB if rounded.encoding.bits <= 4 else _STARVED_DB
    starved = int(np.count_nonzero(ratios < limit))
    if not starved or starved < _SHARE_OF_CHANNELS * len(ratios):
        return None

    sizes = np.abs(weight)
    by_output, by_input = (np.median(sizes, axis=axes).ravel() for axes in ((2, 3), (1, 3)))
    is_per_tensor = rounded.encoding.format.granularity == "tensor"
    rows, columns = _spread(by_output) if is_per_tensor else 1, _spread(by_input) if weight.shape[2] > 1 else 1
    figure = float(np.median(ratios[ratios < limit]))
    effect = f"so rounding them leaves {starved} of {len(ratios)} output channels with about {figure:.0f} dB"
    helps = is_per_tensor and allows_per_channel(planned.layer, network, measured.plan.target)
    if max(rows, columns) >= _SPREAD:
        side = "output" if rows >= columns else "input"
        evidence = (
            f"The weights of its {side} channels differ {max(rows, columns):.0f}-fold and share a scale, {effect}"
        )
        return WeightFault("channel_imbalance", layer, figure, evidence, helps)
    evidence = f"The largest weight is {sizes.max() / np.median(sizes[sizes > 0]):.0f} times the median, {effect}"
    return WeightFault("outliers", layer, figure, evidence, helps)


def _spread(sizes: Array) -> float:
    live = sizes[sizes > 0]
    return float(live.max() / np.percentile(live, 20, method="lower")) if len(live) else 1.0


def _input_power(measured: MeasuredScheme, layer: Layer, channels: int) -> Array:
    """Of each channel that the weights sum over, in the plan's units; all equal where that was not measured."""
    source = layer.nodes[0].inputs[0]
    seen = measured.statistics.layers.get(source)
    is_summed = measured.network.channel_axes.get(source) == measured.plan.network.input_axis(layer)
    if not seen or not is_summed or len(seen.channel_signal) != channels:
        return np.ones(channels)
    return np.asarray(seen.channel_signal * measured.plan.channel_factors.get(source, 1) ** 2)
