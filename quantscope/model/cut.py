"""`model.cut`: the tensors after which a model runs on the host, in float. Nodes there are in no layer."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from quantscope.core import Array, InputError, listing, nearest
from quantscope.model import operators
from quantscope.model.activations import value_inputs
from quantscope.model.graph import Graph, Node
from quantscope.model.host import HostPart
from quantscope.model.layers import Layer
from quantscope.model.network import Network

# Decoders use these two: a max pool finds peaks, and embeddings are scaled to length 1.
_NEVER_DECODES = (operators.NORMS | operators.POOLS) - {"MaxPool", "LpNormalization"}
_FIXED_WEIGHTS = range(4, 65)


def cut_network(network: Network, wanted: Sequence[str] | Literal["auto"], key: str = "model.cut") -> Network:
    """The network without the layers after the cut. Its graph stays whole. Messages call the setting `key`."""
    if not wanted:
        return network
    graph = network.graph
    tensors = find_cut(network) if wanted == "auto" else _named(wanted, network, key)
    if not tensors:
        raise InputError(
            f"{key}: `auto` finds nothing to leave on the host, since no decoding follows the last layers with "
            "weights. Remove it, or list the tensors."
        )
    later = _dependent(graph, tensors)
    outputs = tuple(dict.fromkeys((*tensors, *(name for name in graph.outputs if name not in later))))
    kept = set(graph.extract(outputs).nodes)
    host = [node for node in graph.nodes if node not in kept]
    if not host:
        raise InputError(f"{key}: nothing follows {listing(tensors)}. Name earlier tensors, or remove it.")
    if missing := [name for name in _crossing(network, host) if name not in outputs]:
        place = f" `auto` cuts at {listing(found)}." if (found := find_cut(network)) else ""
        raise InputError(
            f"{key}: what follows the cut also needs {listing(missing)}. List a tensor on each path to the outputs."
            + place
        )
    return _without(network, host, tensors, outputs)


def find_cut(network: Network) -> tuple[str, ...]:
    """The tensors that leave the last layers with learned weights, if anything follows them."""
    learned = [name for node in _learned(network) for name in node.writes]
    learned += [name for layer in network.layers if _is_statistic(layer) for name in layer.outputs]
    kept = set(network.graph.extract(learned).nodes)
    kept.update(node for layer in network.layers if not kept.isdisjoint(layer.nodes) for node in layer.nodes)
    return tuple(_crossing(network, [node for node in network.graph.nodes if node not in kept]))


def _learned(network: Network) -> dict[Node, int]:
    """The nodes that multiply and accumulate, with their MACs, apart from a decoder's own."""
    layers = (layer for layer in network.layers if not _has_fixed_weights(layer, network.graph.constants))
    counts = {layer.nodes[0]: network.macs(layer) for layer in layers if layer.nodes} | dict(network.loose_macs)
    return {node: count for node, count in counts.items() if count}


def _is_statistic(layer: Layer) -> bool:
    return not _NEVER_DECODES.isdisjoint((layer.op, *layer.node_ops))


def _has_fixed_weights(layer: Layer, constants: Mapping[str, Array]) -> bool:
    """Such as 0, 1, ... 15, which average the bins of a box's side, or the halves that turn sizes into corners."""
    if layer.weight is None or layer.bias or (weights := constants[layer.weight]).size not in _FIXED_WEIGHTS:
        return False
    # A quantized file has them to within half a step.
    return bool(np.abs(weights - np.rint(2 * weights) / 2).max() <= np.abs(weights).max() / 250)


def _named(names: Sequence[str], network: Network, key: str) -> tuple[str, ...]:
    """Vendors' tools take a node's name for its outputs, so that serves too."""
    known = {name: layer.outputs for layer in network.layers for name in layer.node_names}
    known |= {alias: (name,) for name in network.layer_of for alias in network.aliases.get(name, ())}
    known |= {name: (name,) for name in network.layer_of}
    tensors: list[str] = []
    for name in names:
        if name not in known:
            owner = next((layer for layer in network.layers if name in network.inner_tensors(layer)), None)
            if owner:
                raise InputError(f"{key}: {name!r} is inside the layer {owner.name!r}. Cut at {owner.tensor!r}.")
            problem = "is no float activation" if name in network.shapes else "is no tensor or node of the model"
            raise InputError(f"{key}: {name!r} {problem}. The nearest is {nearest(name, known)!r}.")
        if not network.layer_of[known[name][0]].nodes:
            raise InputError(f"{key}: {name!r} is an input, so nothing would be quantized. Name a later tensor.")
        tensors += known[name]
    return tuple(dict.fromkeys(tensors))


def _dependent(graph: Graph, tensors: Iterable[str]) -> set[str]:
    reached = set(tensors)
    for node in graph.nodes:
        if not reached.isdisjoint(node.reads):
            reached.update(node.writes)
    return reached


def _crossing(network: Network, host: Collection[Node]) -> list[str]:
    """The activations whose values the host reads. It has the model's inputs anyway."""
    read = {name for node in host for name in value_inputs(node)} - {name for node in host for name in node.writes}
    return [name for name, layer in network.layer_of.items() if name in read and layer.nodes]


def _without(network: Network, host: Sequence[Node], tensors: tuple[str, ...], outputs: tuple[str, ...]) -> Network:
    written = frozenset(name for node in host for name in node.writes)
    used = {*outputs, *(name for node in network.graph.nodes if node.writes[0] not in written for name in node.reads)}
    layers = tuple(
        layer for layer in network.layers if layer.tensor not in written and (layer.nodes or layer.tensor in used)
    )
    loose_macs = {node: count for node, count in network.loose_macs.items() if node.writes[0] not in written}
    rest = replace(network, layers=layers, loose_macs=loose_macs)
    learned = tuple(node.name for node in _learned(network) if node.writes[0] in written)
    dropped = tuple(layer for layer in network.layers if layer.tensor in written)
    macs = network.total_macs - rest.total_macs
    share = macs / (network.total_macs or 1)
    return replace(
        rest,
        host=HostPart(tensors, outputs, written, dropped, macs, share, learned, network),
    )
