"""Quantizes one layer's weights, bias and constant operands."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantscope.config.scheme import WeightCalibration
from quantscope.core import Array, Encoding, NumberFormat, Precision, Tensor, other_axes
from quantscope.core.formats import INT8
from quantscope.model import Layer, Network, operators, value_inputs
from quantscope.model.recompose import gain_and_offset
from quantscope.quant.blocks import block_axis, block_encoding
from quantscope.quant.distribution import Distribution
from quantscope.quant.grid import Grid
from quantscope.quant.memo import Memo
from quantscope.quant.ranges import activation_range
from quantscope.quant.settings import LayerSettings
from quantscope.quant.weights import InputStatistics, WeightQuantizer, weight_encoding
from quantscope.targets.profile import Target

# One bit short of 64, so that bias and products together fit an int64.
_WIDE_BIAS_BITS = 63


def integer_constants(
    layer: Layer,
    settings: LayerSettings,
    inputs: Mapping[str, Encoding],
    network: Network,
    target: Target,
    memo: Memo,
    statistics: InputStatistics | None = None,
) -> tuple[dict[str, Tensor], int]:
    """The layer's constants as codes, and how many weight scales were widened for the bias."""
    values, precision = network.graph.constants, settings.precision
    assert precision
    if layer.op not in operators.WEIGHTED:
        constants = {
            name: _like_activation(values[name], precision.activations, target) for name in _operands(layer, network)
        }
        if layer.weight:
            table = values[layer.weight]
            grid = Grid.for_activations(target, precision.weights, memo.call(_has_negatives, table))
            constants[layer.weight] = memo.call(_on_grid, table, grid, settings.weight_calibration)
        return constants | (norm_constants(layer, inputs, network) if target.quantizes_norms else {}), 0

    constants, widened = {}, 0
    if layer.weight:
        weights, quantizer = values[layer.weight], settings.weight_quantizer
        format = replace(precision.weights, granularity="channel" if settings.per_channel else "tensor")
        grid = Grid.for_weights(target, format)
        size, calibration = settings.block_size, settings.weight_calibration
        if size and (axis := block_axis(layer, weights.shape, size)) is not None:
            encoding = memo.call(block_encoding, weights, axis, size, calibration, grid)
        else:
            encoding = memo.call(weight_encoding, weights, layer.weight_axis, calibration, grid)
        encoding, widened = _widened_for_bias(layer, encoding, inputs, network, target)
        read = statistics if quantizer.reads_inputs else None
        constants[layer.weight] = memo.call(_rounded, weights, encoding, quantizer, read)
    return constants | quantize_bias(layer, inputs, constants, network, target), widened


def norm_constants(layer: Layer, inputs: Mapping[str, Encoding], network: Network) -> dict[str, Tensor]:
    """A norm's gain in 8 bits, asymmetric, and its offset in 32, with the input's scale times the gain's."""
    (gain, offset), values = gain_and_offset(layer, network), network.graph.constants
    if not gain or not layer.inputs or not (source := inputs[layer.inputs[0]]).is_integer:
        return {}
    held = _on_grid(values[gain], Grid(replace(INT8, signed=False), symmetric=False), WeightCalibration())
    if not offset or offset == gain:
        return {gain: held}
    assert held.encoding
    encoding = Encoding.of(np.int32, source.scale * held.encoding.scale)
    return {gain: held, offset: Tensor(encoding.quantize(values[offset]), encoding)}


def half_constants(layer: Layer, precision: Precision, network: Network) -> dict[str, Tensor]:
    """The layer's constants as half floats. A naive converter rounds them all; amp keeps a mask constant finite."""
    values, half = network.graph.constants, Encoding.in_format(precision.weights)
    if precision.rounds_inside and not layer.is_opaque:
        read = (name for node in layer.nodes for name in value_inputs(node))
        names = [name for name in read if name in values and values[name].dtype == np.float32]
    else:
        names = [*filter(None, (layer.weight, layer.bias)), *_operands(layer, network)]
    constants = {}
    for name in names:
        value = values[name]
        if name in network.mask_levels and not precision.rounds_inside:
            value = np.where(np.isfinite(value), np.clip(value, *half.code_range), value)
        constants[name] = Tensor(half.quantize(value), half)
    return constants


def quantize_bias(
    layer: Layer,
    inputs: Mapping[str, Encoding],
    constants: Mapping[str, Tensor],
    network: Network,
    target: Target,
    shift: Array | None = None,
) -> dict[str, Tensor]:
    """The bias on the accumulator's grid, if the layer has one and both operands are integers. `shift` is added."""
    encodings = {**inputs, **{name: tensor.encoding for name, tensor in constants.items() if tensor.encoding}}
    operands = _integer_operands(layer, encodings)
    if not layer.bias:
        return {}
    bias = network.graph.constants[layer.bias]
    if shift is not None:
        bias = (bias + shift).astype(np.float32)
    if not operands:
        return {} if shift is None else {layer.bias: Tensor.plain(bias)}
    bias, scale, axis = _bias_and_scale(layer, operands, bias)
    dtype = np.int32 if _has_int32_bias(operands, target) else np.int64
    encoding = Encoding.of(dtype, scale, 0, axis)
    return {layer.bias: Tensor(encoding.quantize(bias), encoding)}


def _has_int32_bias(operands: list[Encoding], target: Target) -> bool:
    return target.wide_bias_bits == 32 or all(operand.format.is_narrow for operand in operands)


def _operands(layer: Layer, network: Network) -> list[str]:
    if layer.op not in operators.QUANTIZES_OPERANDS:
        return []
    values = network.graph.constants
    return [name for name in layer.nodes[0].inputs if name in values and values[name].dtype == np.float32]


def _like_activation(values: Array, format: NumberFormat, target: Target) -> Tensor:
    return _on_grid(values, Grid.for_activations(target, format, _has_negatives(values)), WeightCalibration())


def _has_negatives(values: Array) -> bool:
    return Distribution.of(values, histogram=False).low < 0


def _on_grid(values: Array, grid: Grid, calibration: WeightCalibration) -> Tensor:
    distribution = Distribution.of(values, histogram=calibration.method != "minmax")
    encoding = grid.encode(*activation_range(distribution, calibration, grid))
    return Tensor(encoding.quantize(values), encoding)


def _rounded(weights: Array, encoding: Encoding, quantizer: WeightQuantizer, inputs: InputStatistics | None) -> Tensor:
    return Tensor(quantizer.codes(weights, encoding, inputs), encoding)


def _integer_operands(layer: Layer, encodings: Mapping[str, Encoding]) -> list[Encoding]:
    """Empty unless the sums have a grid. They have none if the weights' scale varies with the input channel."""
    operands = [encodings[name] for name in layer.nodes[0].inputs[:2] if name in encodings] if layer.nodes else []
    on_grid = all(operand.is_integer and operand.axis in (None, layer.weight_axis) for operand in operands)
    return operands if len(operands) == 2 and on_grid else []


def _bias_and_scale(layer: Layer, operands: list[Encoding], bias: Array) -> tuple[Array, Array, int | None]:
    """The bias, the accumulator's scale, and the bias's axis along which that scale varies."""
    node = layer.nodes[0]
    scale = operands[0].scale * operands[1].scale
    if not scale.ndim:
        return bias, scale, None
    if node.kind == "ConvTranspose":
        scale = np.tile(scale, node.attribute("group", 1))
    along_rows = operands[0].axis is not None
    bias = bias * np.ones((len(scale), 1) if along_rows else len(scale), bias.dtype)
    return bias, scale, bias.ndim - 1 - along_rows


def _widened_for_bias(
    layer: Layer, weight: Encoding, inputs: Mapping[str, Encoding], network: Network, target: Target
) -> tuple[Encoding, int]:
    operands = _integer_operands(layer, {**inputs, str(layer.weight): weight})
    if not layer.bias or not operands:
        return weight, 0
    widest = max(operands, key=lambda operand: operand.bits).format
    accumulator_bits = target.arithmetic.datapath(widest.bits).accumulator_bits
    bias_bits = min(32 if _has_int32_bias(operands, target) else _WIDE_BIAS_BITS, accumulator_bits)
    bias, scale, axis = _bias_and_scale(layer, operands, network.graph.constants[layer.bias])
    largest = np.abs(bias).max(axis=other_axes(axis, bias.ndim))
    fill = (largest / scale).reshape(-1, weight.scale.size).max(axis=0) / (2.0 ** (bias_bits - 1) - 1)
    if not (fill > 1).any():
        return weight, 0
    # A bias that fills the accumulator leaves no room for the products.
    headroom = 2 if bias_bits == accumulator_bits else 1 + 2**-20
    wider = Grid.for_weights(target, weight.format).round_scale(weight.scale * fill * headroom)
    return Encoding.in_format(weight.format, np.where(fill > 1, wider, weight.scale), 0, weight.axis), int(
        (fill > 1).sum()
    )
