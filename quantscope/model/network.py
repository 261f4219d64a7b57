"""A normalized graph with its layers: what every later stage works on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from quantscope.core import Feed, InputError, Shape
from quantscope.core.state import State
from quantscope.model import operators
from quantscope.model.activations import find_activations, find_data_dependent, value_inputs
from quantscope.model.channels import find_channel_axes, find_second_axes
from quantscope.model.float_macs import MacCounter
from quantscope.model.graph import Graph, Node
from quantscope.model.host import HostPart
from quantscope.model.layers import Grouping, Layer
from quantscope.model.load import Model
from quantscope.model.masks import MaskClues, find_masks
from quantscope.model.passes.norms import split_layer_norms
from quantscope.model.session import OrtSession
from quantscope.targets.profile import Target


@dataclass(frozen=True, eq=False)
class Network:
    """A graph with its layers. `shapes` and `dtypes` cover every tensor on one sample; others may have other sizes.

    `opaque_macs` are those of each opaque layer, by its name, and `loose_macs` those of the nodes in no layer.
    `estimated_macs` names the nodes among them whose count is not exact. `host` is what follows `model.cut`: its
    nodes are in the graph, but in no layer and no count.
    """

    graph: Graph
    layers: tuple[Layer, ...]
    shapes: Mapping[str, Shape]
    dtypes: Mapping[str, np.dtype[Any]]
    aliases: Mapping[str, tuple[str, ...]]
    mask_clues: MaskClues
    opaque_macs: Mapping[str, int]
    loose_macs: Mapping[Node, int]
    estimated_macs: tuple[str, ...]
    host: HostPart | None = None
    state: State = field(default_factory=State)
    # Groups of tensors that are one tensor at each step of an unrolled recurrence, and have one range.
    tied_ranges: tuple[tuple[str, ...], ...] = ()

    @cached_property
    def layer_of(self) -> Mapping[str, Layer]:
        """The layer that writes each activation, in execution order. Its keys are the tensors that runs hand over."""
        return {name: layer for layer in self.layers for name in layer.outputs}

    @cached_property
    def empty_tensors(self) -> frozenset[str]:
        return frozenset(name for name in self.layer_of if 0 in self.shapes[name])

    @cached_property
    def channel_axes(self) -> Mapping[str, int | None]:
        return find_channel_axes(self.graph, self.shapes)

    @cached_property
    def second_axes(self) -> Mapping[str, int]:
        return find_second_axes(self.graph, self.shapes, self.channel_axes)

    @cached_property
    def mask_levels(self) -> Mapping[str, float]:
        """For tensors and constants that carry an additive mask: elements at or below the level are masked."""
        return find_masks(self.graph, self.mask_clues)

    @cached_property
    def data_dependent(self) -> frozenset[str]:
        return find_data_dependent(self.graph)

    @cached_property
    def float_nodes(self) -> tuple[Node, ...]:
        """Nodes that compute on real values in float, whatever the scheme."""
        return tuple(node for node in self.graph.nodes if not self.is_on_host(node) and self._stays_in_float(node))

    def is_on_host(self, node: Node) -> bool:
        return self.host is not None and node.writes[0] in self.host.tensors

    @property
    def handed_over(self) -> tuple[str, ...]:
        """The accelerator's outputs, which are the model's unless it is cut."""
        return self.host.handed_over if self.host else self.graph.outputs

    def before_cut(self) -> "Network":
        """Without the host's nodes."""
        return replace(self, graph=replace(self.graph, outputs=self.handed_over).pruned()) if self.host else self

    def _stays_in_float(self, node: Node) -> bool:
        if any(node.writes == loose.writes for loose in self.loose_macs):
            return True
        if node.kind in operators.UNDERSTOOD:
            is_double = any(self.dtypes.get(name) == np.dtype(np.float64) for name in node.writes)
            # Such as a position encoding that is computed from the input's length.
            is_operand = not self._unquantized_operands.isdisjoint(node.writes)
            is_large = any(math.prod(self.shapes.get(name, ())) > 8 for name in node.writes)
            return (is_double or is_operand) and (is_large or node.kind in operators.WEIGHTED)
        return any(name in self.layer_of for name in (*value_inputs(node), *node.writes))

    @cached_property
    def _unquantized_operands(self) -> frozenset[str]:
        """Float tensors that layers compute with, though they are no activations and no constants."""
        inner = {name for layer in self.layers for node in layer.nodes for name in node.writes}
        read = {name for layer in self.layers for node in layer.nodes for name in value_inputs(node)}
        return frozenset(name for name in read - inner if self.dtypes.get(name) == np.dtype(np.float32))

    @property
    def scored_outputs(self) -> list[str]:
        """The outputs with any state last, since metrics take the first."""
        return sorted(self.graph.outputs, key=lambda name: name in self.state.outputs)

    def moves_data(self, layer: Layer) -> bool:
        """Whether each element of its output is one of its input, or zero."""
        return len(layer.nodes) == 1 and operators.moves_data(layer.nodes[0], self.graph.constants)

    def inner_tensors(self, layer: Layer) -> list[str]:
        return [name for node in layer.nodes[:-1] for name in node.writes if self.dtypes[name].kind == "f"]

    def macs(self, layer: Layer) -> int:
        """Multiply-accumulates for one sample."""
        if layer.is_opaque:
            return self.opaque_macs[layer.name]
        return operators.macs(layer.nodes[0], self.shapes) if layer.op in operators.WEIGHTED else 0

    @cached_property
    def total_macs(self) -> int:
        return sum(map(self.macs, self.layers)) + sum(self.loose_macs.values())

    def summed_axis(self, node: Node) -> int:
        """The axis of the first input that a node's constant weights sum over, or -1 if it is no such node."""
        constants = self.graph.constants
        if node.kind not in operators.WEIGHTED or node.inputs[0] in constants or node.inputs[1] not in constants:
            return -1
        weight = constants[node.inputs[1]]
        if not weight.size or (node.kind in operators.MATRIX_PRODUCTS and weight.ndim != 2):
            return -1
        return operators.summed_axis(node, len(self.shapes[node.inputs[0]]))

    def input_axis(self, layer: Layer) -> int:
        return self.summed_axis(layer.nodes[0]) if layer.nodes else -1


def build_network(model: Model, target: Target, feed: Feed) -> Network:
    """`feed` is any one prepared sample. It shows types and ranks that shape inference misses."""
    graph = model.graph
    values = {**graph.constants, **feed, **OrtSession(graph.extract(graph.producers), optimize=False).run(feed)}
    optionals = {node.outputs[0] for node in graph.nodes if node.kind == "Optional"}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray) and name not in optionals}
    if target.splits_layer_norm and not model.recorded:
        split, held = split_layer_norms(graph, arrays)
        if held:
            return build_network(
                replace(model, graph=split, original_tensors=model.original_tensors | held), target, feed
            )
    shapes = {name: value.shape for name, value in arrays.items()}
    dtypes = {name: value.dtype for name, value in arrays.items()}
    quantized = model.recorded.activations if model.recorded else {}
    activations = find_activations(graph, dtypes) | {name for name in quantized if name in shapes}
    layers = Grouping(graph, activations, shapes, target.fusions, quantized, model.original_tensors).layers()
    if not layers:
        raise InputError(f"{model.path} has no float activations, so there is nothing to quantize. Use the fp32 model.")
    aliases = model.recorded.aliases if model.recorded else {}
    return Network(
        graph,
        layers,
        shapes,
        dtypes,
        aliases,
        MaskClues.of(graph, arrays),
        *_float_macs(graph, layers, values),
        tied_ranges=model.tied_ranges,
    )


def _float_macs(
    graph: Graph, layers: tuple[Layer, ...], values: Mapping[str, Any]
) -> tuple[dict[str, int], dict[Node, int], tuple[str, ...]]:
    owners = {node: layer for layer in layers for node in layer.nodes}
    counter, counts, estimated = MacCounter(graph), {}, []
    for node in graph.nodes:
        if node not in owners or owners[node].is_opaque:
            before = counter.estimates
            counts[node] = counter.count(node, values)
            if counter.estimates > before:
                estimated.append(node.name)
    opaque = {layer.name: sum(counts[node] for node in layer.nodes) for layer in layers if layer.is_opaque}
    return opaque, {node: count for node, count in counts.items() if count and node not in owners}, tuple(estimated)
