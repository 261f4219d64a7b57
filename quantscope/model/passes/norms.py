"""Spells out LayerNormalization for a target that has no such operator, and so rounds after each of its steps."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantscope.core import Array
from quantscope.model.edit import GraphEdit
from quantscope.model.graph import Graph, Node


def split_layer_norms(graph: Graph, values: Mapping[str, Array]) -> tuple[Graph, frozenset[str]]:
    """The new graph, and those of its new tensors that end a layer. `values` are one sample's, for ranks and types.

    The steps are Keras's: with g = gain / sqrt(variance + epsilon), y = x g + (offset - mean g).
    The squared difference and the reciprocal root are one operator each.
    """
    edit = GraphEdit(graph)
    steps: list[Node] = []
    held: set[str] = set()

    def step(norm: Node, op: str, label: str, *inputs: str, is_held: bool = True) -> str:
        name = edit.name(f"{norm.outputs[0]}/{label}")
        steps.append(replace(Node.make(op, inputs, [name]), sources=norm.sources))
        held.update([name] * is_held)
        return name

    for node in graph.nodes:
        if node.kind != "LayerNormalization" or len(node.writes) > 1 or values[node.inputs[0]].dtype != np.float32:
            continue
        x, rank, stem = node.inputs[0], values[node.inputs[0]].ndim, node.outputs[0]
        axes = edit.constant(f"{stem}/axes", np.arange(node.attribute("axis", -1) % rank, rank))
        epsilon = edit.constant(f"{stem}/epsilon", np.array(node.attribute("epsilon", 1e-5), np.float32))
        bias = node.input(2) or edit.constant(f"{stem}/zero", np.zeros((), np.float32))
        mean = step(node, "ReduceMean", "mean", x, axes)
        centred = step(node, "Sub", "centred", x, mean, is_held=False)
        variance = step(node, "ReduceMean", "variance", step(node, "Mul", "squared", centred, centred), axes)
        root = step(node, "Sqrt", "root", step(node, "Add", "padded", variance, epsilon), is_held=False)
        gain = step(node, "Mul", "gain", step(node, "Reciprocal", "inverse", root), node.inputs[1])
        scaled = step(node, "Mul", "scaled", x, gain)
        offset = step(node, "Sub", "offset", bias, step(node, "Mul", "shift", mean, gain))
        edit.replaced[node] = [*steps, replace(Node.make("Add", [scaled, offset], node.writes), sources=node.sources)]
        steps.clear()
    return (edit.finish() if held else graph), frozenset(held)
