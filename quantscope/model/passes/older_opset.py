"""Writes a graph at an older opset, for a tool that reads no newer one. No value changes."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantscope.core import InputError, Shape
from quantscope.model.edit import GraphEdit
from quantscope.model.graph import Graph, Node
from quantscope.model.passes.opset import InexpressibleNode, convert_opset

# It brought Gelu, and gave GridSample any rank and other names for its modes.
_OPSET_20 = 20
_OLD_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic", "nearest": "nearest"}
# The converter passes over other domains.
_LOWERED = "quantscope.lowered"


def downgrade_opset(graph: Graph, highest: int, shapes: Mapping[str, Shape]) -> Graph:
    """One version at a time, since each step writes out the operators that its version brought.

    `shapes` need only have the first input or the grid of each GridSample.
    """
    others = {domain: version for domain, version in graph.opsets.items() if not domain.startswith("quantscope.")}
    while (version := graph.opsets[""]) > highest:
        if version == _OPSET_20:
            graph = _with_old_grid_samples(_without_gelu(graph), shapes)
        try:
            graph = convert_opset(graph, version - 1)
        except InexpressibleNode as error:
            raise InputError(
                f"node {error.node!r} ({error.operator}) needs opset {version}. Replace it in the model."
            ) from error
        nodes = tuple(replace(node, domain=node.domain.removeprefix(_LOWERED)) for node in graph.nodes)
        graph = replace(graph, nodes=nodes, opsets={**others, "": version - 1})
    return graph


def _with_old_grid_samples(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """Those on images, which the converter has no step for."""

    def lowered(node: Node) -> Node:
        # A rounded or narrower copy of a tensor has its name, and a suffix.
        ranks = {len(shapes.get(name.partition("#")[0], ())) for name in node.inputs}
        if node.kind != "GridSample" or 4 not in ranks:
            return node
        return replace(node.with_attributes(mode=_OLD_GRID_MODES[node.attribute("mode", "linear")]), domain=_LOWERED)

    return replace(graph, nodes=tuple(map(lowered, graph.nodes)), opsets={**graph.opsets, _LOWERED: 1})


def _without_gelu(graph: Graph) -> Graph:
    """In the form that torch exports, which converters fuse again. ONNX's own definition has CastLike and Sum."""
    edit = GraphEdit(graph)
    edit.replaced = {node: _gelu(node, edit) for node in graph.nodes if node.kind == "Gelu"}
    return edit.finish()


def _gelu(node: Node, edit: GraphEdit) -> list[Node]:
    steps: list[Node] = []

    def step(op: str, *operands: str | float) -> str:
        stem = node.outputs[0]
        names = [
            one if isinstance(one, str) else edit.constant(f"{stem}#constant", np.array(one, np.float32))
            for one in operands
        ]
        steps.append(Node.make(op, names, [edit.name(f"{stem}#{op.lower()}")]))
        return steps[-1].outputs[0]

    x = node.inputs[0]
    if node.attribute("approximate", "none") == "tanh":
        cubic = step("Add", x, step("Mul", step("Pow", x, 3.0), 0.044715))
        gate = step("Tanh", step("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = step("Erf", step("Div", x, math.sqrt(2)))
    step("Mul", step("Mul", x, step("Add", gate, 1.0)), 0.5)
    return [*steps[:-1], replace(steps[-1], outputs=node.outputs, sources=node.sources)]
