"""Moves a graph to an opset that has 16-bit QuantizeLinear and that onnxruntime runs."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from onnx import helper

from quantscope.core import EngineError, InputError
from quantscope.model.edit import GraphEdit
from quantscope.model.graph import Graph, Node, nested_graphs, subgraphs
from quantscope.model.proto import CONVERSION_ERRORS, from_proto, is_large, to_proto
from quantscope.model.session import OrtSession, runs_opset

WORKING_OPSET = 21
_HIDDEN = "quantscope.hidden"


class InexpressibleNode(InputError):
    """A node that the opset before `version` cannot compute."""

    def __init__(self, node: str, operator: str, version: int) -> None:
        super().__init__(
            f"node {node!r} ({operator}) needs opset {version}, which onnxruntime does not support, and no older opset "
            f"computes it exactly. Export the model with opset {version - 1}, or upgrade onnxruntime."
        )
        self.node, self.operator = node, operator


def upgrade_opset(graph: Graph) -> Graph:
    if graph.opsets[""] >= WORKING_OPSET:
        return graph
    return convert_opset(graph, WORKING_OPSET)


def fit_opset_to_runtime(graph: Graph) -> Graph:
    """Step down to an opset at which onnxruntime loads the graph. It lags behind onnx, and more so for some kernels."""
    if graph.opsets[""] > onnx.defs.onnx_opset_version():
        raise InputError(
            f"opset {graph.opsets['']} is newer than the onnx package. Upgrade it, or export with opset 21."
        )
    failures = []
    while (version := graph.opsets[""]) > WORKING_OPSET:
        if runs_opset(version):
            try:
                OrtSession(graph, optimize=False)
                break
            except EngineError as error:
                failures.append(error)
        try:
            graph = convert_opset(graph, version - 1)
        except InputError as error:
            raise (failures[0] if failures else error) from None  # the first names what the user has to change
    return graph


def convert_opset(graph: Graph, version: int) -> Graph:
    graph = _without_old_group_norm(graph)
    # The converter passes over other domains, so nodes that it cannot or need not change hide in one.
    hidden = [replace(node, domain=_HIDDEN) if _stays_as_it_is(node, graph) else node for node in graph.nodes]
    skeleton = to_proto(replace(graph, nodes=tuple(hidden), opsets={**graph.opsets, _HIDDEN: 1}), "inputs")
    originals = {proto.name: node for proto, node in zip(skeleton.graph.node, graph.nodes, strict=True)}
    try:
        if version < graph.opsets[""]:
            skeleton = _expand_new_operators(skeleton, graph.opsets[""])
        model = onnx.version_converter.convert_version(skeleton, version)
    except CONVERSION_ERRORS as error:
        raise InputError(
            f"it cannot be converted from opset {graph.opsets['']} to {version} ({str(error).strip()}). "
            f"Export it with opset {version}."
        ) from error
    large = {name: value for name, value in graph.constants.items() if is_large(value)}
    converted = from_proto(model, large_constants=large)
    survivors = {node.sources[0][0] for node in converted.nodes}
    replaced = {node.writes[0]: node for name, node in originals.items() if name not in survivors}
    nodes = []
    for node in converted.nodes:
        original = originals.get(node.sources[0][0]) or replaced.get(node.writes[0])
        named = replace(node, sources=original.sources if original else (), domain=node.domain.removeprefix(_HIDDEN))
        nodes.append(_keep_old_resize(named, converted) if graph.opsets[""] <= 10 else named)
    opsets = {**graph.opsets, "": version}
    return replace(graph, nodes=tuple(nodes), constants=converted.constants, opsets=opsets).pruned()


def _stays_as_it_is(node: Node, graph: Graph) -> bool:
    """onnxruntime's own operators in the standard domain, and a Resize mode that only it still knows."""
    if node.kind == "Resize":
        return bool(node.attribute("coordinate_transformation_mode") == "tf_half_pixel_for_nn")
    return not node.domain and not onnx.defs.has(node.op, graph.opsets[""])


def _without_old_group_norm(graph: Graph) -> Graph:
    """Before opset 21 its gain and offset are per group, which the converter ignores. That is an InstanceNorm."""
    edit = GraphEdit(graph)
    for node in graph.nodes:
        if node.kind != "GroupNormalization" or graph.opsets[""] >= 21:
            continue
        groups = edit.constant(f"{node.outputs[0]}#groups", np.array([0, node.attribute("num_groups"), -1], np.int64))
        shape, grouped, normed = (edit.name(f"{node.outputs[0]}#{part}") for part in ("shape", "in", "out"))
        norm = Node.make(
            "InstanceNormalization", [grouped, *node.inputs[1:]], [normed], epsilon=node.attribute("epsilon", 1e-5)
        )
        edit.replaced[node] = [
            Node.make("Shape", node.inputs[:1], [shape]),
            Node.make("Reshape", [node.inputs[0], groups], [grouped]),
            replace(norm, sources=node.sources),
            Node.make("Reshape", [normed, shape], node.outputs),
        ]
    return edit.finish()


def _keep_old_resize(node: Node, graph: Graph) -> Node:
    """Until opset 10 a Resize is asymmetric, which onnx before 1.24 forgets. It rounds up when it shrinks."""
    if node.kind != "Resize":
        return node
    scales = graph.constants.get(node.input(2))
    rounding = "ceil" if scales is not None and np.all(scales <= 1) else "floor"
    return node.with_attributes(coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


def _expand_new_operators(model: onnx.ModelProto, version: int) -> onnx.ModelProto:
    """Writes each operator that the opset before `version` cannot express as the function that ONNX defines it by.

    Parts have their node's name.
    """
    called: dict[str, str] = {}  # the user's operator, by node name
    while True:
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        graphs = list(nested_graphs(model.graph))
        types = {one.name: one.type for graph in graphs for one in (*graph.input, *graph.value_info, *graph.output)}
        for tensor in (tensor for graph in graphs for tensor in graph.initializer):
            types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        for node in (node for graph in graphs for node in graph.node):
            inputs = [types.get(name, onnx.TypeProto()) for name in node.input]
            if _converts(node, inputs, version):
                continue
            name = node.doc_string if node.doc_string in called else node.name or node.output[0]
            operator = called.setdefault(name, node.op_type)
            function = _definition(node, inputs, onnx.defs.get_schema(node.op_type, version))
            if not function.node:
                raise InexpressibleNode(name.rpartition("#")[0] or name, operator, version)
            bodies = [
                inner for part in function.node for body in subgraphs(part.attribute) for inner in nested_graphs(body)
            ]
            for part in (*function.node, *(part for body in bodies for part in body.node)):
                part.doc_string = "" if part.name else name  # the inliner would add to a name
            function.domain = node.domain = _HIDDEN
            function.name = node.op_type = f"{node.op_type}{len(model.functions)}"
            model.functions.append(function)
        if not model.functions:
            break
        model = onnx.inliner.inline_local_functions(model)
    for node in model.graph.node:
        node.name = node.doc_string or node.name
    return model


def _converts(node: onnx.NodeProto, types: list[onnx.TypeProto], version: int) -> bool:
    if node.domain or not onnx.defs.has(node.op_type, version) or any(subgraphs(node.attribute)):
        return True
    if onnx.defs.get_schema(node.op_type, version).since_version < version:
        return True
    inputs = {name: helper.make_value_info(name, one) for name, one in zip(node.input, types, strict=True) if name}
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([node], "alone", list(inputs.values()), outputs)
    try:
        alone = helper.make_model(graph, opset_imports=[helper.make_opsetid("", version)])
        onnx.version_converter.convert_version(alone, version - 1)
    except CONVERSION_ERRORS:
        return False
    return True


def _definition(node: onnx.NodeProto, types: list[onnx.TypeProto], schema: Any) -> onnx.FunctionProto:
    """Empty if there is none. The function reads its attributes from `node`, which gets the defaults for that."""
    version, given = schema.since_version, {one.name: helper.get_attribute_value(one) for one in node.attribute}
    if node.op_type == "Gemm" and given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA"):
        # ONNX's own multiplies by 1, which would part the bias from its layer. Only the MatMul takes the node's name.
        weights = "Transpose" if given.get("transB") else "Identity"
        result = "P = MatMul(A, W) [bias] Y = Add(P, C)" if any(node.input[2:]) else "Y = MatMul(A, W)"
        return _function(f"W = {weights}(B) {result}", version)
    if node.op_type == "Mod" and not given.get("fmod"):  # on floats, with the divisor's sign
        opposite = "S = Sign(B) T = Mul(R, S) N = Neg(T) O = Less(T, N)"
        return _function(f"R = Mod<fmod = 1>(A, B) {opposite} P = Add(R, B) Y = Where(O, P, R)", version)
    defaults = (attribute.default_value for name, attribute in schema.attributes.items() if name not in given)
    node.attribute.extend(default for default in defaults if default.name)
    if version in schema.context_dependent_function_opset_versions:
        context = node.SerializeToString(), [one.SerializeToString() for one in types]
        return onnx.FunctionProto.FromString(
            schema.get_context_dependent_function_with_opset_version(version, *context)
        )
    return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))


def _function(nodes: str, version: int) -> onnx.FunctionProto:
    return onnx.parser.parse_function(f'<opset_import: ["": {version}]> F (A, B, C) => (Y) {{ {nodes} }}')
