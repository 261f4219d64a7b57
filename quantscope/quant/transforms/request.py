"""Which channels a scheme asks to have rescaled, and the factors that they get."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from quantscope.core import Array
from quantscope.model import Network, operators
from quantscope.quant.calibration import Observations
from quantscope.quant.settings import LayerSettings
from quantscope.quant.transforms.equalize import equalizing_factors
from quantscope.quant.transforms.flow import Flow
from quantscope.quant.transforms.reach import LARGEST_FACTOR, channel_reach


@dataclass(frozen=True)
class Rescaling:
    """The settings, by layer, that decide a rescaling. Precisions do not, so schemes that differ in those share one.

    `equalize` and `smooth` list strengths in the order in which they apply; a 0 forbids the transform.
    `fixed` are tensors whose encoding is given in the baseline's units.
    """

    equalize: tuple[tuple[str, float], ...]
    smooth: tuple[tuple[str, float], ...]
    per_channel: frozenset[str]
    fixed: frozenset[str]

    @classmethod
    def of(cls, network: Network, settings: Mapping[str, LayerSettings]) -> Self | None:
        equalize, smooth = (_strengths(settings, key) for key in ("equalize", "smooth"))
        if not equalize and not smooth:
            return None
        fixed = {name for names in network.tied_ranges for name in names}  # their steps share one set of weights
        for layer in network.layers:
            if settings[layer.name].precision is None:
                fixed.update(layer.inputs, layer.outputs)
            elif settings[layer.name].range:
                fixed.update(layer.outputs)
        per_channel = frozenset(name for name, layer in settings.items() if equalize and layer.per_channel)
        return cls(equalize, smooth, per_channel, frozenset(fixed))

    def variables(self, network: Network, flow: Flow) -> tuple[Array, Array]:
        """Which variables to equalize, and each one's strength of smoothing."""
        gains = [node.outputs[0] for node in flow.sources if node.kind not in operators.WEIGHTED]
        equalized = (_by_variable(self.equalize, network, flow) > 0) & ~flow.variables_of(gains)
        return equalized, _by_variable(self.smooth, network, flow)

    def factors(self, network: Network, flow: Flow, seen: Observations) -> Array:
        """One for each variable. Where both transforms reach a channel, equalization has the last word."""
        equalized, strengths = self.variables(network, flow)
        factors = _smoothing_factors(network, flow, seen, strengths)
        if equalized.any():
            factors = equalizing_factors(network, flow, seen, self.per_channel, equalized, factors)
        return factors.astype(np.float32).astype(np.float64)


def _strengths(settings: Mapping[str, LayerSettings], key: str) -> tuple[tuple[str, float], ...]:
    """The scheme's own value first, then the rules', and last those that turn the transform off."""
    values = {name: float(getattr(layer, key) or 0) for name, layer in settings.items()}
    given = [name for name, layer in settings.items() if values[name] or key in layer.ruled]
    given.sort(key=lambda name: (key in settings[name].ruled, not values[name]))
    return tuple((name, values[name]) for name in given) if any(values.values()) else ()


def _by_variable(strengths: tuple[tuple[str, float], ...], network: Network, flow: Flow) -> Array:
    """A layer's setting holds for the channels that it reads and those that it writes."""
    layers = {layer.name: layer for layer in network.layers}
    values = np.zeros(len(flow.free))
    for name, strength in strengths:
        values[flow.variables_of((*layers[name].inputs, *layers[name].outputs))] = strength
    return np.asarray(values * flow.free)


def _smoothing_factors(network: Network, flow: Flow, seen: Observations, strengths: Array) -> Array:
    """SmoothQuant, which moves a share of each channel's size into the weights that read it. 1 for a strength of 0.

    With a_c the channel's largest value, w_c its largest weight and alpha the strength, the channel is divided by
    a_c^alpha / w_c^(1 - alpha). At 1 all channels get the same range; at 0.5 activations and weights share the spread.
    """
    activations, weights = np.zeros((2, len(strengths)))
    read = []
    for layer in network.layers:
        if layer.op not in operators.WEIGHTED or (node := layer.nodes[0]) not in flow.sources:
            continue
        source = node.inputs[0]
        if source not in network.layer_of or not strengths[flow.variables_of([source])].any():
            continue
        variables = flow.tensors[source].variables
        peaks = np.abs(operators.grouped(node, network.graph.constants[node.inputs[1]])).max(axis=(1, 3)).ravel()
        np.maximum.at(weights, variables, peaks)
        np.maximum.at(activations, variables, channel_reach(source, network, seen))
        read.append(variables)

    chosen = (strengths > 0) & (weights > 0)
    factors = np.ones(len(strengths))
    factors[chosen] = weights[chosen] ** (1 - strengths[chosen]) / activations[chosen] ** strengths[chosen]
    # A common factor changes no code. Taking it out keeps these channels in line with any that stay as they are.
    pending = chosen.copy()
    for variables in sorted(read, key=len, reverse=True):
        if len(group := np.unique(variables[pending[variables]])):
            factors[group] /= np.median(factors[group])
            pending[group] = False
    return np.clip(factors, 1 / LARGEST_FACTOR, LARGEST_FACTOR)
