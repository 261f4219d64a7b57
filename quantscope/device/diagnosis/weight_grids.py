"""The usual ways to round a layer's operands. If one reproduces the device's result, its error is the rounding's."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from quantscope.core import Array, other_axes
from quantscope.device.diagnosis.replay import Hypothesis, LayerReplay

Rounding = Callable[[Array], Array]


def best_rounding(replay: LayerReplay, position: int) -> Hypothesis | None:
    """The one that fits a sample best, for a segment with the weights of one layer.

    A runtime that hands over floats may round the layer's input too, on a range that it finds as it runs.
    """
    segment = replay.segment
    layers = replay.view.matched.weighted_layers(replay.tensor)
    if len(layers) != 1:
        return None
    (layer,) = layers
    name, source = str(layer.weight), layer.nodes[0].inputs[0]
    values = segment.graph.constants[name]
    others = other_axes(layer.weight_axis, values.ndim)
    is_fed = source in (*segment.sources, *segment.model_inputs) and not replay.view.bits(replay.tensor)

    def hypothesis(weights: Array, of_input: Rounding | None) -> Hypothesis:
        return lambda inputs: {name: weights} | ({source: of_input(inputs[source])} if of_input else {})

    def noise(change: Hypothesis) -> float:
        return replay.residual(change, range(position, position + 1)).noise

    weights = min((rounding(values) for rounding in _roundings(others)), key=lambda one: noise(hypothesis(one, None)))
    return min((hypothesis(weights, one) for one in (None, *(_roundings((-1,)) if is_fed else ()))), key=noise)


def _roundings(inside_channel: tuple[int, ...]) -> Iterator[Rounding]:
    for axes in (None, inside_channel):
        yield from (partial(_symmetric, axes=axes, steps=steps) for steps in (127, 127.5))
        yield partial(_asymmetric, axes=axes)
    yield _bfloat16


def _symmetric(values: Array, axes: tuple[int, ...] | None, steps: float) -> Array:
    scale = _usable(np.abs(values).max(axes, keepdims=True) / np.float32(steps))
    return np.asarray(np.rint(values / scale).clip(-128, 127) * scale, np.float32)


def _asymmetric(values: Array, axes: tuple[int, ...] | None) -> Array:
    low, high = values.min(axes, keepdims=True, initial=0), values.max(axes, keepdims=True, initial=0)
    scale = _usable((high - low) / np.float32(255))
    zero = np.rint(-low / scale)
    return np.asarray(((np.rint(values / scale) + zero).clip(0, 255) - zero) * scale, np.float32)


def _bfloat16(values: Array) -> Array:
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fraction * 256) / 256, exponent), np.float32)


def _usable(scale: Array) -> Array:
    return np.where(np.isfinite(scale) & (scale > 0), scale, np.float32(1))
