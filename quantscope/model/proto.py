"""Converting between `Graph` and ONNX's protobuf messages."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from quantscope.core import Array, InputError, InputSpec
from quantscope.model.graph import Graph, Node
from quantscope.model.module_paths import read_module_paths

# Shape inference reads the values of constants up to this size, so they stay inside the message.
_INLINE_ELEMENTS = 256
CONVERSION_ERRORS = (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError)


def is_large(constant: Array) -> bool:
    return constant.size > _INLINE_ELEMENTS and constant.dtype.kind in "fiub" and constant.dtype.isbuiltin == 1


def to_proto(graph: Graph, large_constants: Literal["inline", "external", "inputs"] = "inline") -> onnx.ModelProto:
    """The graph as a model, in which a node's name is its position. Outputs are untyped.

    Large constants are copied in, or only declared: as `external` data that the caller supplies, or as `inputs`.
    """
    opsets = [helper.make_opsetid(domain, version) for domain, version in graph.opsets.items()]
    ir_version = max(10, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    model = onnx.ModelProto(ir_version=ir_version, opset_import=opsets, producer_name="quantscope")
    proto = model.graph
    proto.name = "model"
    for position, node in enumerate(graph.nodes):
        made = proto.node.add(op_type=node.op, domain=node.domain, input=node.inputs, output=node.outputs)
        made.name = f"{node.name}#{position}"
        made.attribute.extend(node.attributes.values())
    proto.input.extend(_value_info(spec) for spec in graph.inputs)
    proto.output.extend(onnx.ValueInfoProto(name=name) for name in graph.outputs)
    for name, value in graph.constants.items():
        if large_constants == "inline" or not is_large(value):
            proto.initializer.append(numpy_helper.from_array(value, name))
        elif large_constants == "inputs":
            proto.input.append(_value_info(InputSpec(name, value.dtype, value.shape)))
        else:
            stub = proto.initializer.add(name=name, dims=value.shape, data_location=onnx.TensorProto.EXTERNAL)
            stub.data_type = helper.np_dtype_to_tensor_dtype(value.dtype)
            stub.external_data.add(key="location", value="memory")
    return model


def from_proto(
    model: onnx.ModelProto,
    read_tensor: Callable[[onnx.TensorProto], Array] = numpy_helper.to_array,
    large_constants: Mapping[str, Array] | None = None,
) -> Graph:
    """The graph of a model, with its Constant nodes as constants. Each node is its own source."""
    nodes, constants = read_body(model.graph, read_tensor)
    constants = dict(large_constants or {}) | constants
    inputs = tuple(_input_spec(value) for value in model.graph.input if value.name not in constants)
    outputs = tuple(dict.fromkeys(value.name for value in model.graph.output))
    opsets = {_domain(opset.domain): opset.version for opset in model.opset_import}
    ordered = _execution_order(nodes, {*constants, *(spec.name for spec in inputs)}, outputs)
    return Graph(ordered, inputs, outputs, constants, opsets, read_module_paths(model.graph.node))


def read_body(
    graph: onnx.GraphProto, read_tensor: Callable[[onnx.TensorProto], Array] = numpy_helper.to_array
) -> tuple[list[Node], dict[str, Array]]:
    """The nodes and constants of a model's graph, or of an If's or a Loop's."""
    constants = {tensor.name: read_tensor(tensor) for tensor in graph.initializer}
    constants |= {sparse.values.name: _densify(sparse, read_tensor) for sparse in graph.sparse_initializer}
    nodes = []
    for node in graph.node:
        domain = _domain(node.domain)
        if node.op_type == "Constant" and not domain and node.attribute and node.attribute[0].name == "value":
            constants[node.output[0]] = read_tensor(node.attribute[0].t)
        elif any(node.output):
            # A copy, so that the node does not keep the whole message with its weights alive.
            attributes = {
                item.name: onnx.AttributeProto.FromString(item.SerializeToString()) for item in node.attribute
            }
            sources = ((node.name, node.op_type),)
            nodes.append(Node(node.op_type, tuple(node.input), tuple(node.output), attributes, domain, sources))
    return nodes, constants


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _densify(sparse: onnx.SparseTensorProto, read_tensor: Callable[[onnx.TensorProto], Array]) -> Array:
    values, indices = read_tensor(sparse.values), read_tensor(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)] = values
    return dense


def _value_info(spec: InputSpec) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(spec.name, helper.np_dtype_to_tensor_dtype(spec.dtype), spec.shape)


def _input_spec(value: onnx.ValueInfoProto) -> InputSpec:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        raise InputError(f"input {value.name!r} is not a tensor. Export the model with one tensor for each input.")
    shape = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param or None for dim in tensor.shape.dim)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return InputSpec(value.name, dtype, shape if tensor.HasField("shape") else None)


def _execution_order(nodes: Sequence[Node], given: set[str], outputs: Sequence[str]) -> tuple[Node, ...]:
    """The file's order, changed only where a node comes before what it reads."""
    written = set(given)
    for name in (name for node in nodes for name in node.writes):
        if name in written:
            raise InputError(f"tensor {name!r} is written twice. Export the model again.")
        written.add(name)
    for name in (*outputs, *(name for node in nodes for name in node.reads)):
        if name not in written:
            raise InputError(f"tensor {name!r} is used, but nothing computes it. Export the model again.")

    waiting = [sum(name not in given for name in node.reads) for node in nodes]
    readers = defaultdict(list)
    for position, node in enumerate(nodes):
        for name in node.reads:
            readers[name].append(position)
    ready, ordered = [position for position, count in enumerate(waiting) if not count], []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for position in (position for name in ordered[-1].writes for position in readers[name]):
            waiting[position] -= 1
            if not waiting[position]:
                heapq.heappush(ready, position)
    if len(ordered) < len(nodes):
        raise InputError("the graph has a cycle. Export the model again.")
    return tuple(ordered)
