"""Groups nodes into the layers that a target executes as one."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantscope.core import Shape, claim
from quantscope.model import operators
from quantscope.model.activations import value_inputs
from quantscope.model.graph import Graph, Node
from quantscope.model.patterns import Patterns
from quantscope.targets.profile import Fusion, Target


@dataclass(frozen=True, eq=False)
class Layer:
    """Nodes that run as one. No tensor between them is used elsewhere or is a model output.

    `op` is the first node's operator, `Input` for a model input (which has no nodes), or the operator that a
    decomposed norm or activation stands for. `inputs` and `outputs` are the activations that it reads and writes.
    `weight` and `bias` name constants of a Conv, ConvTranspose, Gemm or MatMul; `weight_axis` is the weight's axis
    of output channels. `weight` is also the table that a Gather or the like reads from. `module` is the path of the
    torch module that it came from, where the file says.
    """

    name: str
    op: str
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    weight: str | None = None
    weight_axis: int | None = None
    bias: str | None = None
    module: str | None = None

    @property
    def tensor(self) -> str:
        return self.outputs[0]

    @property
    def node_names(self) -> list[str]:
        """The user's names for its nodes, folded ones included."""
        return [name for node in self.nodes for name, _ in node.sources if name]

    @property
    def node_ops(self) -> list[str]:
        return [op for node in self.nodes for _, op in node.sources]

    def narrow_inputs(self, target: Target) -> list[str]:
        """The activations that the target reads in 8 bits, however wide the layer is."""
        operands = (self.nodes[0].input(position) for position in target.narrow_operands.get(self.op, ()) if self.nodes)
        return [name for name in operands if name in self.inputs]

    @property
    def is_opaque(self) -> bool:
        """Whether it computes in float under every scheme, with only its inputs and outputs quantized."""
        return any(node.kind not in operators.UNDERSTOOD for node in self.nodes)


@dataclass(frozen=True)
class Grouping:
    """The facts that decide where one layer ends and the next begins.

    `quantized` tensors have a QuantizeLinear in the file, so each ends a layer. Tensors that are not in `named`
    were added by a rewrite, and never do.
    """

    graph: Graph
    activations: Collection[str]
    shapes: Mapping[str, Shape]
    fusions: Collection[Fusion]
    quantized: Collection[str]
    named: Collection[str]

    def layers(self) -> tuple[Layer, ...]:
        """In execution order, with unique names."""
        graph = self.graph
        groups = self._decomposed()
        taken = {node for _, nodes in groups for node in nodes}
        for node in graph.nodes:
            if node not in taken and any(name in self.activations for name in node.writes):
                nodes = self._extended([node], taken)
                taken.update(nodes)
                groups.append((next((part.op for part in nodes if part.sources), node.op), nodes))
        groups.sort(key=lambda group: graph.positions[group[1][-1]])
        inputs = [
            Layer(spec.name, "Input", (), (), (spec.name,)) for spec in graph.inputs if spec.name in self.activations
        ]
        return _with_unique_names([*inputs, *(self._layer(op, nodes) for op, nodes in groups)], graph)

    def _decomposed(self) -> list[tuple[str, list[Node]]]:
        patterns = Patterns(self.graph, self.quantized)
        known = {"norm": patterns.norm, "gelu": patterns.gelu, "silu": patterns.silu, "hard_swish": patterns.hard_swish}
        finders = [find for name, find in known.items() if name in self.fusions]
        groups = []
        taken: set[Node] = set()
        for tensor in (*(spec.name for spec in self.graph.inputs), *self.graph.producers):
            for find in finders if tensor in self.activations else ():
                found = find(tensor)
                if found and taken.isdisjoint(found[1]) and found[1][-1].outputs[0] in self.activations:
                    op, nodes = found
                    nodes = self._extended(nodes, taken)
                    groups.append((op, nodes))
                    taken.update(nodes)
        return groups

    def _extended(self, nodes: list[Node], taken: Collection[Node]) -> list[Node]:
        while len(nodes[-1].writes) == 1 and (tensor := nodes[-1].writes[0]) not in self.quantized:
            follower = self.graph.sole_consumer(tensor)
            if not follower or follower in taken or follower.writes[0] not in self.activations:
                break
            if not self._fuses(nodes, tensor, follower):
                break
            nodes = [*nodes, follower]
        return nodes

    def _fuses(self, nodes: list[Node], tensor: str, follower: Node) -> bool:
        if tensor not in self.named:
            return True
        others = [name for name in follower.inputs if name and name != tensor]
        if not all(name in self.graph.constants for name in others):
            return False
        if follower.kind == "Clip" and follower.outputs[0] in self.quantized:
            return True
        if follower.kind in operators.RECTIFIERS:
            if nodes[0].kind in operators.WEIGHTED:
                return "weighted_activation" in self.fusions
            is_add = nodes[0].kind == "Add" and all(node.kind in operators.RECTIFIERS for node in nodes[1:])
            return is_add and "add_activation" in self.fusions
        if follower.kind == "Add" and others and len(nodes) == 1 and nodes[0].kind == "MatMul":
            is_bias = self._is_row(others[0], tensor) and self.shapes[tensor] == self.shapes[follower.outputs[0]]
            return is_bias and nodes[0].inputs[1] in self.graph.constants and "matmul_bias" in self.fusions
        return False

    def _is_row(self, constant: str, tensor: str) -> bool:
        """Whether a constant has one value for each position along a tensor's last axis."""
        values = self.graph.constants[constant]
        width = self.shapes[tensor][-1:]
        return (values.size,) == width == (values.shape[-1:] or (1,)) and bool(np.isfinite(values).all())

    def _layer(self, op: str, nodes: list[Node]) -> Layer:
        inner = {name for node in nodes for name in node.writes}
        read = (name for node in nodes for name in value_inputs(node))
        inputs = tuple(dict.fromkeys(name for name in read if name in self.activations and name not in inner))
        outputs = tuple(name for name in nodes[-1].writes if name in self.activations)
        # Under other targets, the gate's name is that of a layer with another range.
        named = nodes[::-1] if op in operators.GATED else nodes
        name = next((name for node in named for name, _ in node.sources), "")
        path = self.graph.module_paths.get(name)
        layer = Layer(name, op, tuple(nodes), inputs, outputs, module=path.module if path else None)
        return self._with_parameters(layer)

    def _with_parameters(self, layer: Layer) -> Layer:
        first, constants = layer.nodes[0], self.graph.constants
        if first.kind in operators.MOVES_DATA and first.inputs[0] in constants:
            return replace(layer, weight=first.inputs[0])
        if first.kind not in operators.WEIGHTED:
            return layer
        bias = first.input(2)
        if first.kind == "MatMul" and layer.nodes[1:] and layer.nodes[1].kind == "Add":
            bias = next(name for name in layer.nodes[1].inputs if name in constants)
        layer = replace(layer, bias=bias if bias in constants else None)
        for position in (1, 0):
            if (weight := first.inputs[position]) in constants and constants[weight].size:
                axis = operators.weight_axis(first, position, constants[weight].ndim)
                return replace(layer, weight=weight, weight_axis=axis)
        return layer


def _with_unique_names(layers: Iterable[Layer], graph: Graph) -> tuple[Layer, ...]:
    """A layer whose first node has no name of its own is named after its tensor."""
    layers = list(layers)
    uses = Counter(name for node in graph.nodes for name, _ in node.sources)
    uses.update(layer.name for layer in layers if not layer.nodes)
    unique = [not layer.nodes or (bool(layer.name) and uses[layer.name] == 1) for layer in layers]
    taken = {layer.name for layer, keeps in zip(layers, unique, strict=True) if keeps}
    pairs = zip(layers, unique, strict=True)
    return tuple(layer if keeps else replace(layer, name=claim(layer.tensor, taken)) for layer, keeps in pairs)
