"""Moves a graph to an opset that has 16-bit QuantizeLinear and that onnxruntime runs."""

from dataclasses import replace

import numpy as np
import onnx
import onnx.version_converter

from quantscope.core.errors import InputError
from quantscope.model.graph import Graph, Node
from quantscope.model.proto import from_proto, is_large, to_proto
from quantscope.model.runner import runs_opset

WORKING_OPSET = 21


def upgrade_opset(graph: Graph) -> Graph:
    if graph.opsets[""] >= WORKING_OPSET:
        return graph
    return _convert(graph, WORKING_OPSET)


def fit_opset_to_runtime(graph: Graph) -> Graph:
    """Step down from an opset that is newer than onnxruntime."""
    version = graph.opsets[""]
    if version > onnx.defs.onnx_opset_version():
        raise InputError(f"opset {version} is newer than the onnx package. Upgrade it, or export with opset 21.")
    while version > WORKING_OPSET and not runs_opset(version):
        version -= 1
    return graph if version == graph.opsets[""] else _convert(graph, version)


def _convert(graph: Graph, version: int) -> Graph:
    skeleton = to_proto(graph, "inputs")
    originals = {proto.name: node for proto, node in zip(skeleton.graph.node, graph.nodes, strict=True)}
    try:
        model = onnx.version_converter.convert_version(skeleton, version)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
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
        named = replace(node, sources=original.sources if original else ())
        nodes.append(_keep_nearest_rounding(named, converted) if graph.opsets[""] == 10 else named)
    return replace(converted, nodes=tuple(nodes), inputs=graph.inputs).pruned()


def _keep_nearest_rounding(node: Node, graph: Graph) -> Node:
    """Opset 10's Resize rounds up when it shrinks; the converter always rounds down."""
    scales = graph.constants.get(node.input(2)) if node.kind == "Resize" else None
    if scales is not None and node.attribute("mode", "nearest") == "nearest" and np.all(scales <= 1):
        return node.with_attributes(nearest_mode="ceil")
    return node
