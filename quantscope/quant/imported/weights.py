"""Applies a file's encoding to a constant, which may have had a BatchNorm folded into it since."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quantscope.core import Array, Encoding, InputError, Powers, Tensor, other_axes
from quantscope.model import Layer, Model
from quantscope.model.passes.constants import fold_constants
from quantscope.model.passes.float32 import to_float32
from quantscope.model.passes.opset import fit_opset_to_runtime, upgrade_opset
from quantscope.model.read import read_model
from quantscope.quant.imported.quantizers import Quantizer
from quantscope.quant.transforms.verify import agreement_db

# Even 4-bit weights stay above this, and another model's are near 0 dB.
SAME_WEIGHTS_DB = 10


def name_in_file(constant: str) -> str:
    return constant.partition("#folded")[0]


@dataclass(frozen=True)
class Originals:
    """The model's weights before folding. The file is read again only if they are needed."""

    model: Model

    @cached_property
    def _constants(self) -> Mapping[str, Array]:
        graph = to_float32(fit_opset_to_runtime(read_model(self.model.path, lambda _: self.model.inputs).graph))
        return fold_constants(upgrade_opset(graph), keep_qdq=True).constants

    def before_folding(self, constant: str) -> Array | None:
        """None if nothing was folded into it."""
        if name_in_file(constant) == constant:
            return None
        original = self._constants.get(name_in_file(constant))
        return None if original is None or np.array_equal(original, self.model.graph.constants[constant]) else original


def sqnr_db(reference: Array, values: Array) -> float:
    powers = Powers()
    powers.update(reference, values)
    return agreement_db(powers)


def stands_for(tensor: Tensor, values: Array) -> bool:
    """One outlier can leave the other weights few codes, but each is still within a step of its value."""
    assert tensor.encoding
    real = tensor.as_operand()
    step = tensor.encoding.broadcast(values.ndim)[0] if tensor.encoding.is_integer else 0
    return sqnr_db(values, real) >= SAME_WEIGHTS_DB or bool((np.abs(real - values) <= step).all())


def encode(values: Array, quantizer: Quantizer, axis: int | None, origin: str) -> Tensor:
    """`axis` is that of the output channels, for a file that does not give one."""
    if not quantizer.format.is_integer:
        encoding = Encoding.of(quantizer.format.dtype)
        return Tensor(encoding.quantize(values), encoding)
    channels = quantizer.scale.size
    axis = axis if quantizer.axis is None else quantizer.axis
    if channels > 1 and axis is None and values.shape.count(channels) == 1:
        axis = values.shape.index(channels)
    if channels > 1 and (axis is None or not -values.ndim <= axis < values.ndim or values.shape[axis] != channels):
        raise InputError(
            f"{origin} has {channels} scales, which do not fit the channels of its shape {list(values.shape)}. "
            "Check that the file is for this model."
        )
    format, zero_point = quantizer.format, quantizer.zero_point
    # AIMET writes a symmetric grid as unsigned codes around their middle.
    if not format.signed and (zero_point == 2 ** (format.bits - 1)).all():
        format, zero_point = replace(format, signed=True), zero_point * 0
    encoding = Encoding.of(
        format.dtype, quantizer.scale, zero_point, None if axis is None else axis % (values.ndim or 1)
    )
    return Tensor(np.asarray(np.clip(encoding.quantize(values), *format.code_range)), encoding)


def range_misfit(values: Array, quantizer: Quantizer, tensor: Tensor) -> float:
    """How far the encoding's range is from the values', in bits: the median over channels, and 0 for min-max."""
    assert tensor.encoding
    if not quantizer.format.is_integer:
        return 0.0
    axis = tensor.encoding.axis
    largest = np.abs(values).max(axis=other_axes(axis, values.ndim), initial=0)
    low, high = quantizer.format.code_range
    limit = np.maximum(high - quantizer.zero_point, quantizer.zero_point - low) * quantizer.scale
    fill = (largest / limit)[np.atleast_1d(largest) > 0]
    return float(np.median(np.abs(np.log2(fill)))) if fill.size else 0.0


def with_folded_gain(tensor: Tensor, original: Array, folded: Array, layer: Layer) -> Tensor:
    """Codes for the weights before folding, with each channel's gain moved into its scale."""
    encoding, axis = tensor.encoding, layer.weight_axis
    assert encoding
    if not encoding.is_integer:
        return Tensor(encoding.quantize(folded), encoding)
    others = other_axes(axis, original.ndim)
    power = np.square(original, dtype=np.float64).sum(others, keepdims=True)
    gain = (folded.astype(np.float64) * original).sum(others, keepdims=True) / np.where(power > 0, power, 1)
    if encoding.blocks or encoding.axis not in (None, axis) or sqnr_db(folded, original * gain) < 100:
        raise InputError(
            f"The encoding of the weights of {layer.name!r} is from before their BatchNorm was folded, and cannot be "
            "carried over. Fold BatchNorm first, and then quantize."
        )
    scale, zero_point = encoding.broadcast(original.ndim)
    low, high = encoding.code_range
    # A negative gain mirrors the codes: about zero if they are signed, else about their middle.
    mirror = 0 if encoding.format.signed else int(high)
    codes = np.where(gain < 0, mirror - tensor.codes.astype(np.int64), tensor.codes)
    zero_point = np.clip(np.where(gain < 0, mirror - zero_point, zero_point), low, high)
    codes = np.clip(np.where(gain == 0, zero_point, codes), low, high).astype(encoding.dtype)
    scale = np.maximum(scale * np.where(gain == 0, 1, np.abs(gain)), np.finfo(np.float32).tiny).astype(np.float32)
    return Tensor(codes, Encoding.in_format(encoding.format, scale.ravel(), zero_point.ravel(), axis))
