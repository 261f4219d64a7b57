"""Places the encodings of a text file, which has nothing but names to go by."""

from pathlib import Path

import numpy as np

from quantscope.core import Encoding, InputError
from quantscope.core.formats import FP32, INT16
from quantscope.model import Layer, Model, Network, operators
from quantscope.quant.imported.placed import Placed
from quantscope.quant.imported.quantizers import Quantizer, Quantizers
from quantscope.quant.imported.weights import (
    Originals,
    encode,
    name_in_file,
    range_misfit,
    stands_for,
    with_folded_gain,
)

# A power-of-two scale wastes up to one bit, and a clipped range gains about as much.
_MAX_MISFIT_BITS = 2


def place_by_name(file: Quantizers, path: Path, model: Model, network: Network) -> Placed:
    placed = Placed(file.title, listed=len(file.tensors), notes=list(file.notes))
    originals, used = Originals(model), set[str]()
    for layer in network.layers:
        used |= _place_outputs(layer, file, path, network, placed)
        # TensorRT's scales for constants are not those that its kernels use.
        if not file.covers_inner_tensors:
            used |= _place_constants(layer, file, path, network, originals, placed)
    for name, quantizer in file.tensors.items():
        if name in used:
            continue
        if name not in model.original_tensors:
            placed.unmatched.append(name)
        elif not file.covers_inner_tensors and quantizer.format != FP32:
            is_rounded = (
                quantizer.format.bits <= INT16.bits and network.dtypes.get(name, np.dtype(np.float32)).kind == "f"
            )
            placed.inner += [name] * is_rounded
    inner = set(placed.inner)
    placed.split = [layer for layer in network.layers if inner.intersection(network.inner_tensors(layer))]
    return placed


def _place_outputs(layer: Layer, file: Quantizers, path: Path, network: Network, placed: Placed) -> set[str]:
    used = set()
    for tensor in layer.outputs:
        names = (tensor, *network.aliases.get(tensor, ()), *before_activation(layer))
        if name := next((name for name in names if name in file.tensors), None):
            placed.activations[tensor] = _activation(file.tensors[name], f"{path}, {name!r},")
            used.add(name)
    return used


def before_activation(layer: Layer) -> list[str]:
    """Inner tensors that only a Relu or Clip follows, the last first. Values on their grid stay on it."""
    names = []
    for node in reversed(layer.nodes[1:]):
        if node.kind not in operators.RECTIFIERS:
            break
        names.append(node.inputs[0])
    return names


def _activation(quantizer: Quantizer, origin: str) -> Encoding:
    if not quantizer.format.is_integer:
        return Encoding.of(quantizer.format.dtype)
    if quantizer.format.bits not in (8, 16) or quantizer.scale.size > 1:
        raise InputError(
            f"{origin} is an activation with {quantizer.format.bits} bits and {quantizer.scale.size} scale(s). "
            "Only 8 and 16 bits with one scale a tensor are supported."
        )
    return Encoding.of(quantizer.format.dtype, quantizer.scale, quantizer.zero_point)


def _place_constants(
    layer: Layer, file: Quantizers, path: Path, network: Network, originals: Originals, placed: Placed
) -> set[str]:
    values, used = network.graph.constants, set()
    for constant in dict.fromkeys(name for node in layer.nodes for name in node.inputs if name in values):
        name = constant if constant in file.tensors else name_in_file(constant)
        quantizer, origin = file.tensors.get(name), f"{path}, {name!r},"
        is_weight = constant == layer.weight and layer.op in operators.WEIGHTED
        if is_weight and quantizer is None:
            quantizer = file.layer_weights.get(layer.tensor)
        if quantizer is None or values[constant].dtype.kind != "f":
            continue
        used.add(name)
        if constant == layer.bias:
            placed.biases[constant] = encode(values[constant], quantizer, None, origin).as_operand()
        elif constant == layer.weight and quantizer.format.is_integer and quantizer.format.bits > INT16.bits:
            raise InputError(f"{origin} has {quantizer.format.bits} bits. Only a bias may have more than 16.")
        elif is_weight:
            _place_weight(layer, quantizer, origin, network, originals, placed)
        else:
            placed.constants[constant] = encode(values[constant], quantizer, None, origin)
    return used


def _place_weight(
    layer: Layer, quantizer: Quantizer, origin: str, network: Network, originals: Originals, placed: Placed
) -> None:
    """The file does not say whether it is from before or after BatchNorm was folded, but its ranges show it."""
    assert layer.weight
    folded = values = network.graph.constants[layer.weight]
    tensor = held = encode(folded, quantizer, layer.weight_axis, origin)
    original = originals.before_folding(layer.weight)
    if original is not None:
        early = encode(original, quantizer, layer.weight_axis, origin)
        if range_misfit(original, quantizer, early) < range_misfit(folded, quantizer, tensor):
            values, tensor, held = original, early, with_folded_gain(early, original, folded, layer)
            placed.unfolded.append(layer.name)
    placed.constants[layer.weight] = held
    if not quantizer.format.is_integer:
        return
    placed.checked += 1
    is_clipped = quantizer.format.bits >= 4 and not stands_for(tensor, values)
    if is_clipped or range_misfit(values, quantizer, tensor) > _MAX_MISFIT_BITS:
        placed.misfits.append(layer.name)
