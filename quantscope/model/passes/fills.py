"""Gives a mask's value a constant of its own, where ConstantOfShape holds it in an attribute."""

from dataclasses import replace

from onnx import numpy_helper

from quantscope.model.graph import Graph, Namer, Node
from quantscope.model.masks import MASK_MAGNITUDE


def expose_mask_fills(graph: Graph) -> Graph:
    """Plans can then round or clamp it like any other mask constant."""
    constants, namer, nodes = dict(graph.constants), Namer(graph), []
    for node in graph.nodes:
        if node.kind == "ConstantOfShape" and "value" in node.attributes:
            value = numpy_helper.to_array(node.attributes["value"].t).reshape(())
            if value.dtype.kind == "f" and value <= -MASK_MAGNITUDE:
                constants[name := namer(f"{node.outputs[0]}#value")] = value
                node = Node("Expand", (name, node.inputs[0]), node.outputs, sources=node.sources)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), constants=constants)
