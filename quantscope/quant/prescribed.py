"""Where a target, and not a tensor's own values, decides its encoding."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

from quantscope.core import Encoding, NumberFormat
from quantscope.model import Layer, Network
from quantscope.model.operators import RECTIFIERS
from quantscope.quant.calibration import Distributions
from quantscope.quant.distribution import Distribution
from quantscope.quant.memo import Memo
from quantscope.quant.settings import LayerSettings
from quantscope.targets.profile import Target


def fixed_encoding(layer: Layer, format: NumberFormat, target: Target) -> Encoding | None:
    fixed = target.fixed_encodings.get(layer.op)
    return fixed.at_width(format) if fixed else None


def range_leaders(network: Network, target: Target, settings: Mapping[str, LayerSettings]) -> dict[str, str]:
    """For each tensor that takes the encoding of a later one, that one.

    The output of an operator in `imposes_encoding` leads its inputs, and through layers that pass codes on, theirs.
    The chain ends at another precision, and at a layer whose range a rule sets.
    """
    leaders: dict[str, str] = {}
    for layer in reversed(network.layers if target.imposes_encoding else ()):
        format = _integer_format(settings[layer.name])
        leader = next((leaders[name] for name in layer.outputs if name in leaders), None)
        # A Pad with zeros has its input's range, so there is nothing to impose.
        if layer.op in target.imposes_encoding and not network.moves_data(layer):
            leader = leader or layer.tensor
        elif not _passes_codes_on(layer, network, target):
            continue
        for name in layer.inputs if leader and format else ():
            producer = settings[network.layer_of[name].name]
            if leader and _integer_format(producer) == format and not producer.ruled & {"calibration", "range"}:
                leaders.setdefault(name, leader)
    return leaders


def widened_in_place(
    network: Network, target: Target, settings: Mapping[str, LayerSettings], distributions: Distributions, memo: Memo
) -> Distributions:
    """The extremes that a calibrator sees if it reads an operator's input after the output has overwritten it.

    The output goes into the first input of its own size that nothing else reads. Only min-max ranges are affected.
    """
    widened, graph = dict(distributions), network.graph
    for layer in network.layers:
        if layer.op not in target.calibrated_in_place or layer.tensor in network.handed_over:
            continue
        # Other nodes than a rectifier make it a compound operator, which has a buffer of its own.
        if any(node.kind not in RECTIFIERS for node in layer.nodes[1:]):
            continue
        size = prod(network.shapes[layer.tensor])
        private = (name for name in layer.inputs if graph.sole_consumer(name) and network.layer_of[name].nodes)
        name = next((name for name in private if prod(network.shapes[name]) == size > 1), None)
        if name is None or name not in distributions or layer.tensor not in distributions:
            continue
        own, before, after = settings[network.layer_of[name].name], distributions[name], distributions[layer.tensor]
        if own.calibration.method == "minmax" and (after.low < before.low or after.high > before.high):
            low, high = min(before.low, after.low), max(before.high, after.high)
            widened[name] = memo.call(_with_extremes, before, low, high)
    return widened


def overruled_ranges(network: Network, target: Target, settings: Mapping[str, LayerSettings]) -> Iterator[str]:
    """Notes that name the layers whose `range` the target does not allow."""
    fixed = ", ".join(
        repr(layer.name)
        for layer in network.layers
        if (own := settings[layer.name]).range and own.precision
        if fixed_encoding(layer, own.precision.activations, target)
    )
    if fixed:
        yield f"`range` has no effect on {fixed}: target {target.name} fixes that operator's output encoding."
    if gated := ", ".join(repr(name) for name, own in settings.items() if own.has_gate_range):
        yield f"`range` has no effect on the gate of {gated}: target {target.name} computes each as one operator."


def _with_extremes(values: Distribution, low: float, high: float) -> Distribution:
    return replace(values, low=low, high=high)


def _integer_format(settings: LayerSettings) -> NumberFormat | None:
    return settings.precision.activations if settings.precision and settings.precision.is_integer else None


def _passes_codes_on(layer: Layer, network: Network, target: Target) -> bool:
    keeps = network.moves_data(layer) or layer.op in target.shares_encoding
    return len(layer.inputs) == 1 and not layer.weight and keeps
