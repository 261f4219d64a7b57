"""Makes an ONNX file's activations outputs, as codes where it has them, so that a runtime keeps its integer kernels."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx
from onnx import TensorProto, numpy_helper

from quantscope.core import Array, Encoding, Tensor

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
# Our own exports call a tensor's codes so, and every other tensor that they add has a "#" too.
_OWN_CODES = ("#rounded#codes", "#codes")


@dataclass(frozen=True)
class Tap:
    """An exposed tensor, and the `name` of what it stands for. `parameters` are its scale, zero point and axis."""

    name: str
    source: str
    parameters: tuple[Array, Array | int, int] | None = None

    def read(self, values: Array) -> Tensor:
        return Tensor.of(values, *self.parameters) if self.parameters else Tensor.plain(values)


def expose(model: onnx.ModelProto, not_after: Collection[str] = ()) -> list[Tap]:
    """Changes `model`. The taps are in execution order, and include its outputs.

    Inner tensors that an operator in `not_after` computes stay hidden.
    """
    graph = model.graph
    producers = {name: node for node in graph.node for name in node.output}
    is_own = any(item.key == "quantscope.plan_hash" for item in model.metadata_props)
    codes = list(_codes(graph, producers))
    taps = codes or list(_floats(model))
    if is_own:
        taps = list(_own(codes, model))
    outputs = [value.name for value in graph.output]
    # An output is the same tensor with and without the taps, so its codes are not exposed beside it.
    last = {producers[name].input[0]: name for name in outputs if _is(producers.get(name), "DequantizeLinear")}
    kept: dict[str, Tap] = {}
    for tap in taps:
        quantizer = producers.get(tap.source)
        node = producers.get(quantizer.input[0]) if quantizer and _is(quantizer, "QuantizeLinear") else quantizer
        if not (node and node.op_type in not_after) and tap.source not in last and tap.name not in outputs:
            kept.setdefault(tap.name, tap)
    graph.output.extend(onnx.ValueInfoProto(name=tap.source) for tap in kept.values() if tap.source not in outputs)
    places = {name: place for place, name in enumerate(producers)}
    return sorted([*kept.values(), *(Tap(name, name) for name in outputs)], key=lambda tap: places.get(tap.source, -1))


def interface_encodings(model: onnx.ModelProto) -> dict[str, Encoding]:
    """Those of the inputs and outputs that are codes, and of the outputs that the file dequantizes last."""
    graph, encodings = model.graph, dict[str, Encoding]()
    inputs, outputs, stored = {one.name for one in graph.input}, {one.name for one in graph.output}, _stored(graph)
    for node in graph.node:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear") or not stored.keys() >= {*node.input[1:]}:
            continue
        names = outputs & {node.output[0]} | (inputs & {node.input[0]} if _is(node, "DequantizeLinear") else set())
        scale, *zero = (numpy_helper.to_array(stored[name]) for name in node.input[1:])
        if zero and scale.size == 1:
            encodings |= dict.fromkeys(names, Encoding.of(zero[0].dtype, scale, zero[0]))
    return encodings


def _stored(graph: onnx.GraphProto) -> dict[str, TensorProto]:
    constants = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    return constants | {tensor.name: tensor for tensor in graph.initializer}


def _is(node: onnx.NodeProto | None, op: str) -> bool:
    return node is not None and node.op_type == op


def _codes(graph: onnx.GraphProto, producers: dict[str, onnx.NodeProto]) -> Iterator[Tap]:
    """DequantizeLinear and the QLinear operators all read codes followed by their scale and zero point."""
    stored, varying = _stored(graph), _varying(graph)
    for node in graph.node:
        if node.op_type != "DequantizeLinear" and not node.op_type.startswith(("QLinear", "QGemm")):
            continue
        axis = next((one.i for one in node.attribute if one.name == "axis"), 1)
        for position, source in enumerate(node.input):
            scale, zero_point = (stored.get(name) for name in [*node.input[position + 1 :], "", ""][:2])
            if source not in varying or source not in producers or scale is None or scale.data_type not in _FLOATS:
                continue
            name = producers[source].input[0] if _is(producers[source], "QuantizeLinear") else source
            if _is(producers.get(name), "DequantizeLinear"):
                continue  # a copy in another encoding
            offset = 0 if zero_point is None else numpy_helper.to_array(zero_point)
            yield Tap(name, source, (numpy_helper.to_array(scale), offset, axis))


def _floats(model: onnx.ModelProto) -> Iterator[Tap]:
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    floats = {value.name for value in inferred if value.type.tensor_type.elem_type in _FLOATS} & _varying(model.graph)
    return (Tap(name, name) for node in model.graph.node for name in node.output if name in floats)


def _own(codes: list[Tap], model: onnx.ModelProto) -> Iterator[Tap]:
    """Each layer's result as the hardware holds it. In a plan with no rounding at all, every tensor."""
    floats = list(_floats(model))
    for tap in [*codes, *(tap for tap in floats if tap.source.endswith(_OWN_CODES))] or floats:
        name = tap.source.removesuffix(_OWN_CODES[0]).removesuffix(_OWN_CODES[1])
        if "#" not in name:
            yield Tap(name, tap.source, tap.parameters)


def _varying(graph: onnx.GraphProto) -> set[str]:
    """The tensors that depend on an input."""
    varying = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if not varying.isdisjoint(node.input) or any(one.type == one.GRAPH for one in node.attribute):
            varying.update(node.output)
    return varying
