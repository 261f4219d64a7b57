"""Tells a dump of another model from a faulty device.

A layer that computes properly with other weights is still linear in its input: least squares finds weights that give
its result to within rounding. Noise, saturation and most indexing faults leave no such weights.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantscope.core import Array
from quantscope.device.diagnosis.layer_check import LayerResult
from quantscope.device.diagnosis.replay import LayerReplay
from quantscope.device.diagnosis.view import DeviceView
from quantscope.model import Layer, Segment

_MAX_TERMS = 640
_ROWS_PER_TERM, _MIN_ROWS_PER_TERM = 8, 2
_MIN_ROWS = 2048
_CHANNELS = 4
# A layer is off if its typical channel has this many times the noise that quantization explains.
_OFF = 2.0
_ROUNDING_MARGIN = 3.0
_FLOOR = 1e-6


def blame_other_weights(view: DeviceView, results: Mapping[str, LayerResult]) -> dict[str, LayerResult]:
    """The blamed tensors that other weights explain, if most layers with weights are off and that is shown for them."""
    layers = {name: found[-1] for name in results if (found := view.matched.weighted_layers(name))}
    off = [name for name in layers if results[name].typical_excess > _OFF and not results[name].has_symptom]
    if 2 * len(off) <= max(len(layers), 2) or not any(results[name].blame for name in off):
        return {}
    is_linear = {name: _is_linear(view, name, layers[name]) for name in layers if name in off or results[name].blame}
    tested = [is_linear[name] for name in off if is_linear[name] is not None]
    if 2 * tested.count(True) <= len(tested):
        return {}
    return {
        name: replace(result, blame="model", remark=None)
        for name, result in results.items()
        if result.blame and is_linear.get(name) is not False and _has_parameters(view.matched.segment(name))
    }


def _has_parameters(segment: Segment) -> bool:
    return any(values.dtype.kind == "f" and values.size > 1 for values in segment.graph.constants.values())


def _is_linear(view: DeviceView, tensor: str, layer: Layer) -> bool | None:
    """None where the trace has too few values, or lacks the layer's own input or result."""
    node, network, segment = layer.nodes[0], view.network, view.matched.segment(tensor)
    weights, axis = network.graph.constants[str(layer.weight)], network.channel_axes.get(tensor)
    is_own = any(tensor in one.writes for one in layer.nodes) and node.inputs[1] == layer.weight
    if not is_own or axis is None or node.kind == "ConvTranspose" or (node.kind != "Conv" and weights.ndim != 2):
        return None
    terms = weights.size // weights.shape[layer.weight_axis or 0]
    if terms > _MAX_TERMS or len(view.matched.weighted_layers(tensor)) > 1:
        return None
    replay, rows = LayerReplay(view, segment), []
    channels = np.argsort(-replay.residual().totals[2], kind="stable")[:_CHANNELS]
    operand = Segment(network, [node.inputs[0]], view.matched.cuts)
    for position in view.positions:
        pair = replay.pair(position)
        held, half_step = pair.held, pair.held.step / 2
        is_free = pair.valid & (pair.actual != 0) & (pair.actual > held.low + half_step)
        is_free &= pair.actual < held.high - half_step
        if any(one.kind == "Clip" for one in layer.nodes):
            is_free &= pair.actual < pair.actual.max()
        known = view.inputs(segment, position)
        source = known[node.inputs[0]] if node.inputs[0] in known else operand.run(known)[node.inputs[0]]
        parts = [np.moveaxis(np.broadcast_to(one, is_free.shape), axis, 0) for one in (is_free, pair.actual, held.step)]
        patches = _patches(view, layer, source, weights)
        groups = channels * len(patches) // len(parts[0])
        rows.append(
            [
                (patches[group][parts[0][one].ravel()], *(part[one][parts[0][one]] for part in parts[1:]))
                for one, group in zip(channels, groups, strict=True)
            ]
        )
        if min(sum(len(sample[at][1]) for sample in rows) for at in range(len(channels))) > _ROWS_PER_TERM * terms:
            break
    fits = [_fits(*map(np.concatenate, zip(*channel, strict=True))) for channel in zip(*rows, strict=True)]
    tested = [fit for fit in fits if fit is not None]
    return all(tested) if tested else None


def _patches(view: DeviceView, layer: Layer, source: Array, weights: Array) -> Array:
    """What each result is a weighted sum of, as [groups, results of a channel, terms]."""
    node = layer.nodes[0]
    if node.kind != "Conv":
        rows = source.T if node.attribute("transA", 0) else source
        return rows.reshape(1, -1, rows.shape[-1])
    groups, terms = node.attribute("group", 1), weights[0].size
    picks = np.tile(np.eye(terms, dtype=np.float32), (groups, 1)).reshape(-1, *weights.shape[1:])
    changes = {str(layer.weight): picks} | ({layer.bias: np.zeros(len(picks), np.float32)} if layer.bias else {})
    result = Segment(view.network, node.writes, node.inputs[:1]).run({node.inputs[0]: source}, changes)[node.writes[0]]
    return np.moveaxis(result, 1, 0).reshape(groups, terms, -1).swapaxes(1, 2)


def _fits(patches: Array, results: Array, steps: Array) -> bool | None:
    """Whether some weights and a bias give one channel's results."""
    terms = patches.shape[1] + 1
    if len(results) < _MIN_ROWS_PER_TERM * terms + 8 or not np.isfinite(patches).all():
        return None
    every = max(1, len(results) // max(_MIN_ROWS, _ROWS_PER_TERM * terms))
    matrix, results = np.column_stack([patches[::every], np.ones(len(results[::every]))]), results[::every]
    solution, _, rank, _ = np.linalg.lstsq(matrix, results)
    rest = np.square(matrix @ solution - results).sum() / (len(results) - rank)
    return bool(rest < _ROUNDING_MARGIN * np.mean(steps**2) / 12 + _FLOOR * np.mean(results**2))
