"""Turns an fp16, bf16 or fp64 model into the fp32 model with the same weights."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from quantscope.model.graph import Graph, Node, nested_graphs, subgraphs

_HALVES = {TensorProto.FLOAT16: "fp16", TensorProto.BFLOAT16: "bf16"}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def other_float_types(graph: Graph) -> dict[int, str]:
    """The float types besides fp32 that the model computes in. A Cast to fp64 alone is left as it is."""
    inputs = {helper.np_dtype_to_tensor_dtype(spec.dtype) for spec in graph.inputs}
    used = inputs | {helper.np_dtype_to_tensor_dtype(value.dtype) for value in graph.constants.values()}
    used |= {node.attribute("to") for node in graph.nodes if node.kind == "Cast"}
    types: dict[int, str] = {code: name for code, name in _HALVES.items() if code in used}
    return types | ({TensorProto.DOUBLE: "fp64"} if TensorProto.DOUBLE in inputs else {})


def to_float32(graph: Graph) -> Graph:
    types = set(other_float_types(graph))
    if not types:
        return graph
    dtypes = [helper.tensor_dtype_to_np_dtype(code) for code in types]
    float32 = np.dtype(np.float32)
    return replace(
        graph,
        nodes=tuple(_convert_node(node, types) for node in graph.nodes),
        inputs=tuple(replace(spec, dtype=float32) if spec.dtype in dtypes else spec for spec in graph.inputs),
        constants={name: v.astype(float32) if v.dtype in dtypes else v for name, v in graph.constants.items()},
    )


def _convert_node(node: Node, types: set[int]) -> Node:
    attributes = {name: onnx.AttributeProto.FromString(a.SerializeToString()) for name, a in node.attributes.items()}
    pending = list(attributes.values())
    for body in (inner for outer in subgraphs(attributes.values()) for inner in nested_graphs(outer)):
        pending += [attribute for inner in body.node for attribute in inner.attribute]
        for tensor in body.initializer:
            _convert_tensor(tensor, types)
        for value in (*body.input, *body.output, *body.value_info):
            if value.type.tensor_type.elem_type in types:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in pending:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in types:
            attribute.i = TensorProto.FLOAT
        if attribute.HasField("t"):
            _convert_tensor(attribute.t, types)
    return replace(node, attributes=attributes)


def _convert_tensor(tensor: TensorProto, types: set[int]) -> None:
    if tensor.data_type in types:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
