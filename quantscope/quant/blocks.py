"""Weight scales for blocks of input channels, laid out as ONNX's DequantizeLinear takes them."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from quantscope.config.scheme import WeightCalibration
from quantscope.core import Array, Encoding, InputError, Shape, Tensor, listing
from quantscope.core.encoding import Blocks
from quantscope.core.formats import INT4
from quantscope.model import Layer, operators
from quantscope.quant.grid import Grid
from quantscope.quant.plan import LayerPlan
from quantscope.quant.settings import LayerSettings
from quantscope.quant.weights import encoded_limits
from quantscope.targets.profile import Target


def block_axis(layer: Layer, shape: Shape, size: int) -> int | None:
    """The axis of a product's weights that it sums over, if an output sums more than one block of channels."""
    node, outputs = layer.nodes[0], layer.weight_axis
    if outputs is None:
        return None
    axis = 1 - outputs if node.kind in operators.CONVOLUTIONS else 2 * len(shape) - 3 - outputs
    channels = shape[axis] // (node.attribute("group", 1) if node.kind == "ConvTranspose" else 1)
    return axis if channels > size else None


def block_encoding(weights: Array, axis: int, size: int, calibration: WeightCalibration, grid: Grid) -> Encoding:
    """Each output channel and each tap of a kernel has blocks of its own."""
    length, lines = weights.shape[axis], np.moveaxis(weights, axis, -1)
    whole, rest = np.split(lines, [length - length % size], axis=-1)
    rows = [whole.reshape(-1, size), *([rest.reshape(-1, length % size)] if rest.size else [])]
    parts = [encoded_limits(one, 0, calibration, grid).reshape(*lines.shape[:-1], -1) for one in rows]
    limits = np.moveaxis(np.concatenate(parts, axis=-1), -1, axis)
    return Encoding.in_format(grid.format, *grid.parameters(-limits, limits), axis, Blocks(size, length))


def block_notes(layers: Sequence[LayerPlan], settings: Mapping[str, LayerSettings]) -> Iterator[str]:
    blocked = [one.layer.name for one in layers if one.weight and one.weight.encoding and one.weight.encoding.blocks]
    if blocked:
        yield (
            f"The weights of {listing(blocked)} have a scale for each block, so their sums are taken in float, with a "
            "float bias. Hardware that rounds those scales or each block's sum loses more."
        )
    elif any(one.block_size for one in settings.values()):
        yield "`block_size` changed nothing: no layer that it was set for has integer weights and more input channels."


def require_recorded_weights(layer: Layer, constants: Mapping[str, Tensor], target: Target) -> None:
    """Refuse a file's 4-bit or blocked constants, where the target lacks them or they cannot be planned."""
    for name, encoding in ((name, tensor.encoding) for name, tensor in constants.items() if tensor.encoding):
        lacks_width = encoding.format.nominal == INT4 and not target.has_int4
        if lacks_width or (encoding.blocks and not target.weights.blocks):
            raise InputError(
                f"Target {target.name} has no {'int4 weights' if lacks_width else 'weight scales for blocks'}, and the "
                f"file gives them to layer {layer.name!r}. Use `target: generic`, or a profile that has them."
            )
        if (
            encoding.blocks
            and layer.op in operators.WEIGHTED
            and (name == layer.bias or encoding.axis == layer.weight_axis)
        ):
            raise InputError(
                f"The blocks of {name!r} in layer {layer.name!r} run along its output channels. "
                "Quantize the model again, with blocks of input channels."
            )
