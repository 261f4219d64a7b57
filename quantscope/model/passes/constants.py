"""Computes once whatever depends on constants alone, and gives a mask's fill a constant of its own."""

from dataclasses import replace

import numpy as np
from onnx import numpy_helper

from quantscope.model.edit import GraphEdit
from quantscope.model.graph import Graph, Node
from quantscope.model.masks import MASK_MAGNITUDE
from quantscope.model.operators import QDQ, RANDOM
from quantscope.model.session import OrtSession


def fold_constants(graph: Graph, keep_qdq: bool = False) -> Graph:
    known = set(graph.constants)
    foldable: set[Node] = set()
    for node in graph.nodes:
        # Sequences and optionals are not arrays, so they cannot become constants.
        excluded = node.kind in RANDOM or "Sequence" in node.op or "Optional" in node.op
        if not excluded and not (keep_qdq and node.op in QDQ) and known.issuperset(node.reads):
            foldable.add(node)
            known.update(node.writes)
    if not foldable:
        return graph
    remaining = tuple(node for node in graph.nodes if node not in foldable)
    used = {*graph.outputs, *(name for node in remaining for name in node.reads)}
    wanted = [name for node in graph.nodes if node in foldable for name in node.writes if name in used]
    values = {
        name: np.asarray(value) for name, value in OrtSession(graph.extract(wanted), optimize=False).run({}).items()
    }
    return replace(graph, nodes=remaining, constants={**graph.constants, **values}).pruned()


def expose_mask_fills(graph: Graph) -> Graph:
    """Plans can then round or clamp it like any other mask constant."""
    edit = GraphEdit(graph)
    for node in graph.nodes:
        if node.kind == "ConstantOfShape" and "value" in node.attributes:
            value = numpy_helper.to_array(node.attributes["value"].t).reshape(())
            if value.dtype.kind == "f" and value <= -MASK_MAGNITUDE:
                fill = edit.constant(f"{node.outputs[0]}#value", value)
                edit.replaced[node] = [Node("Expand", (fill, node.inputs[0]), node.outputs, sources=node.sources)]
    return edit.finish()
