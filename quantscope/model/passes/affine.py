"""Folds BatchNorm, and per-channel Mul and Add, into the weights and bias of the node before them."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from quantscope.core import Array
from quantscope.model.edit import GraphEdit
from quantscope.model.graph import Graph, Node
from quantscope.model.operators import grouped, ungrouped


def fold_affine(graph: Graph, frozen: Collection[str] = ()) -> Graph:
    """Constants in `frozen` were quantized by the model's maker, and stay as they are."""
    edit = GraphEdit(graph)
    for node in graph.nodes:
        parameters = [name for name in node.inputs[1:] if name]
        foldable = node.kind in ("Conv", "ConvTranspose", "Gemm") and all(one in graph.constants for one in parameters)
        if not foldable or any(name in frozen for name in parameters):
            continue
        followers = _followers(node, graph, frozen)
        if followers or node.attribute("alpha", 1.0) != 1 or node.attribute("beta", 1.0) != 1:
            weight, bias = _folded_parameters(node, followers, graph)
            names = edit.constant(f"{node.inputs[1]}#folded", weight), edit.constant(f"{node.inputs[1]}#bias", bias)
            folded = replace(
                node,
                inputs=(node.inputs[0], *names),
                outputs=list(followers)[-1].writes if followers else node.outputs,
                attributes={key: value for key, value in node.attributes.items() if key not in ("alpha", "beta")},
                sources=tuple(source for part in (node, *followers) for source in part.sources),
            )
            edit.replaced |= dict.fromkeys(followers, ()) | {node: [folded]}
    return edit.finish().pruned()


def _output_channels(node: Node, weight: Array) -> int:
    groups, outputs = grouped(node, weight).shape[:2]
    return int(groups * outputs)


def _followers(node: Node, graph: Graph, frozen: Collection[str]) -> dict[Node, tuple[Array, Array]]:
    """The chain of per-channel `gain * x + offset` nodes after `node`."""
    weight = graph.constants[node.inputs[1]]
    tensor, followers = node.outputs[0], {}
    while (follower := graph.sole_consumer(tensor)) and not any(name in frozen for name in follower.inputs):
        affine = _as_affine(follower, tensor, graph, _output_channels(node, weight), weight.ndim)
        if affine is None or not all(np.isfinite(part).all() for part in affine):
            break
        followers[follower] = affine
        tensor = follower.outputs[0]
    return followers


def _as_affine(node: Node, tensor: str, graph: Graph, channels: int, rank: int) -> tuple[Array, Array] | None:
    others = [name for name in node.inputs if name != tensor]
    if not others or len(node.writes) > 1 or not all(name in graph.constants for name in others):
        return None
    values = [graph.constants[name].astype(np.float64) for name in others]
    if node.kind == "BatchNormalization" and node.inputs[0] == tensor and values[0].shape == (channels,):
        gamma, beta, mean, variance = values
        gain = gamma / np.sqrt(variance + node.attribute("epsilon", 1e-5))
        return gain, beta - mean * gain
    if node.kind in ("Add", "Mul") and values[0].ndim <= rank:
        shape = (1,) * (rank - values[0].ndim) + values[0].shape
        if values[0].size == shape[1] and shape[1] in (1, channels):
            vector = np.broadcast_to(values[0].ravel(), channels)
            return (np.ones(channels), vector) if node.kind == "Add" else (vector, np.zeros(channels))
    return None


def _folded_parameters(node: Node, followers: dict[Node, tuple[Array, Array]], graph: Graph) -> tuple[Array, Array]:
    weight = graph.constants[node.inputs[1]]
    channels = _output_channels(node, weight)
    gain = np.full(channels, node.attribute("alpha", 1.0))
    bias = np.zeros(channels)
    if node.input(2):
        bias = bias + graph.constants[node.inputs[2]].astype(np.float64) * node.attribute("beta", 1.0)
    for factor, offset in followers.values():
        gain, bias = gain * factor, bias * factor + offset
    kernel = grouped(node, weight)
    scaled = ungrouped(node, kernel * gain.reshape(len(kernel), -1, 1, 1), weight.shape)
    return scaled.astype(weight.dtype), bias.astype(weight.dtype)
