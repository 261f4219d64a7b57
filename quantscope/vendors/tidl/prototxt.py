"""Writes a plan as TIDL's quantization prototxt, from which TIDL takes ranges, biases and widths without calibrating.

TIDL looks each of its own layers up by output tensor and layer type, and ignores entries that it does not ask for.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from google.protobuf import text_encoding

from quantscope.core import FP32, Array, Encoding, Tensor
from quantscope.model import operators
from quantscope.quant import LayerPlan, Plan
from quantscope.quant.plan import Range
from quantscope.quant.settings import compiled_op
from quantscope.vendors.tidl.records import CONVERTED

Message: TypeAlias = list[tuple[str, object]]

_OPERATORS = {
    "Convolution": "Conv",
    "Deconv2D": "ConvTranspose",
    "InnerProduct": "Gemm MatMul",
    "Pooling": "MaxPool AveragePool GlobalAveragePool",
    "EltWise": "Add Sub Mul Div Sum Max Min",
    "SoftMax": "Softmax",
    "Concat": "Concat",
    "Slice": "Slice Split",
    "Reshape": "Reshape Squeeze Unsqueeze",
    "Flatten": "Flatten",
    "Transpose": "Transpose",
    "Resize": "Resize",
    "Pad": "Pad",
    "Gather": "Gather",
    "DepthToSpace": "DepthToSpace",
    "LayerNorm": "LayerNormalization",
    "Reduce": "ReduceMax ReduceMin",
    "GridSample": "GridSample",
    # An activation that is not fused becomes a batch norm with that activation.
    "BatchNorm": (
        "BatchNormalization Relu Clip PRelu LeakyRelu Sigmoid Tanh HardSigmoid HardSwish Elu Gelu Mish Sqrt Pow Abs "
        "Neg Floor Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Swish"
    ),
}
_LAYER_TYPES = {operator: kind for kind, names in _OPERATORS.items() for operator in names.split()}


def prototxt_of(plan: Plan, is_asymmetric: bool) -> tuple[str, list[str]]:
    """The file's text, and the integer layers that it lacks because their type in TIDL is not known."""
    writer = _Prototxt(plan, is_asymmetric)
    unknown = [planned.layer.name for planned in plan.layers if not writer.add(planned)]
    layers = [*writer.layers, *writer.placeholders]
    heading: Message = [
        ("num_layers", len(layers)),
        ("quant_type", _Word("ASYMMETRIC" if is_asymmetric else "SYMMETRIC")),
        ("calib_type", _Word("PERCHANNEL" if is_asymmetric else "PERTENSOR")),
    ]
    numbered = [("layers", [("layer_index", index), *layer]) for index, layer in enumerate(layers)]
    return "".join(_lines([*heading, *numbered], "")), unknown


@dataclass
class _Prototxt:
    """The entries so far, and the range of each tensor that the accelerator holds."""

    plan: Plan
    is_asymmetric: bool
    layers: list[Message] = field(default_factory=list)
    placeholders: list[Message] = field(default_factory=list)
    ranges: dict[str, Range] = field(default_factory=dict)

    def __post_init__(self) -> None:
        on_cpu = (planned for planned in self.plan.layers if not planned.precision.is_integer)
        self._leaving = {*self.plan.network.graph.outputs, *(name for one in on_cpu for name in one.inputs)}

    def add(self, planned: LayerPlan) -> bool:
        """False for an integer layer that has no entry."""
        layer = planned.layer
        if not planned.precision.is_integer:
            return True
        for name, encoding in planned.inputs.items():
            if name not in self.ranges:
                # A layer that only moves a float tensor rounds it at its own output.
                held = encoding if encoding.is_integer else planned.outputs[layer.tensor]
                self._enter(name, _covered(held), held)
        for name, encoding in planned.outputs.items():
            shared = self.ranges.get(layer.inputs[0]) if planned.shares_encoding and layer.inputs else None
            self.ranges[name] = planned.ranges.get(name) or shared or _covered(encoding)
        if not layer.nodes:
            self._enter(layer.tensor, self.ranges[layer.tensor], planned.outputs[layer.tensor])
            return True
        kind = _LAYER_TYPES.get(compiled_op(layer, self.plan.network, self.plan.target))
        if kind is None:
            return False
        if kind in ("InnerProduct", "EltWise", "Concat"):
            for name, constant in planned.constants.items():
                if name != layer.bias and constant.encoding:
                    self._constant(name, constant.encoding)
        for name, encoding in planned.outputs.items():
            fields = [("outputs", self._tensor(self.ranges[name], encoding)), *self._parameters(planned, kind)]
            self.layers.append(_layer(name + CONVERTED * (name in self._leaving), kind, encoding, fields))
            if name in self._leaving:
                self.layers.append(self._plain(name, "DataConvert", self.ranges[name], FP32))
                self.placeholders.append(self._plain(name, "Data", (0, 0), FP32))
        return True

    def _enter(self, name: str, ends: Range, encoding: Encoding) -> None:
        self.ranges[name] = ends
        self.layers += [
            self._plain(name, "Data", ends, FP32),
            self._plain(name + CONVERTED, "DataConvert", ends, encoding),
        ]

    def _constant(self, name: str, encoding: Encoding) -> None:
        ends = _ends(self.plan.network.graph.constants[name])
        whole = Encoding.of(encoding.dtype, encoding.scale.max(), encoding.zero_point.max())
        self.layers.append(self._plain(name, "ConstData", ends, whole))

    def _plain(self, name: str, kind: str, ends: Range, encoding: Encoding) -> Message:
        return _layer(name, kind, encoding, [("outputs", self._tensor(ends, encoding))])

    def _tensor(self, ends: Range, encoding: Encoding, is_symmetric: bool = False) -> Message:
        return [
            ("is_symmetric", _Word(str(is_symmetric or not self.is_asymmetric).lower())),
            *_described(ends, encoding.scale.size, encoding.dtype.name),
            *(("scale", 1 / float(scale)) for scale in np.atleast_1d(encoding.scale)),
            *(("zero_point", int(point)) for point in np.atleast_1d(encoding.zero_point)),
        ]

    def _parameters(self, planned: LayerPlan, kind: str) -> Message:
        layer, weight, constants = planned.layer, planned.weight, self.plan.network.graph.constants
        if not weight or not weight.encoding or layer.op not in operators.WEIGHTED:
            return []
        ends = _ends(constants[str(layer.weight)])
        grid = planned.weight_grid or weight.encoding
        fields: Message = [("weights", self._tensor(ends, grid, is_symmetric=True))]
        if not layer.bias:
            return fields
        held = planned.bias or Tensor.plain(constants[layer.bias])
        values = np.ravel(held.as_operand() if planned.float_bias is None else planned.float_bias)
        # An asymmetric convolution has an entry for each channel, and any other layer one for all.
        for part in values[:, None] if self.is_asymmetric and kind == "Convolution" else [values]:
            described = _described(_ends(part), len(part), held.codes.dtype.name)
            fields.append(("bias", [*described, *(("value", float(value)) for value in part)]))
        return fields


def _layer(name: str, kind: str, encoding: Encoding, fields: Message) -> Message:
    return [("layer_name", name), ("layer_type", f"TIDL_{kind}Layer"), ("bit_depth", encoding.bits), *fields]


def _described(ends: Range, size: int, element_type: str) -> Message:
    return [("min", float(ends[0])), ("max", float(ends[1])), ("size", size), ("element_type", element_type)]


def _ends(values: Array) -> Range:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def _covered(encoding: Encoding) -> Range:
    """The range that gives this encoding again. A symmetric one leaves its lowest code unused."""
    low, high = (float(end) for end in (encoding.real_range[0].min(), encoding.real_range[1].max()))
    return low if encoding.zero_point.any() else max(low, -high), high


@dataclass(frozen=True)
class _Word:
    """A value that is written without quotes."""

    text: str

    def __str__(self) -> str:
        return self.text


def _lines(message: Message, indent: str) -> Iterator[str]:
    for key, value in message:
        if isinstance(value, list):
            yield from (f"{indent}{key} {{\n", *_lines(value, indent + "  "), f"{indent}}}\n")
        elif isinstance(value, str):
            yield f'{indent}{key}: "{text_encoding.CEscape(value.encode(), as_utf8=False)}"\n'
        else:
            yield f"{indent}{key}: {value}\n"
