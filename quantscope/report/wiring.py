"""Which layer feeds which. A result keeps this in `details.npz`, so that its graph is drawn without the model."""

from collections.abc import Iterator, Mapping
from typing import Literal, Self

import numpy as np

from quantscope.core import Array
from quantscope.model import Network
from quantscope.model.activations import value_inputs
from quantscope.model.graph import Node
from quantscope.model.layers import Layer
from quantscope.results.record import Record
from quantscope.targets.profile import Target

WIRING_KEY = "wiring"


class Vertex(Record):
    """A box of the graph. `sources` are the positions of the earlier ones that it reads.

    Only a `layer` has figures. `host` is what follows the model's cut, and `other` works on the data in no layer, as
    ArgMax does. `tensors` are all that its nodes write, and `shape` is that of its result on one sample.
    """

    name: str
    op: str
    kind: Literal["layer", "host", "other", "output"] = "layer"
    module: str | None = None
    nodes: list[str] = []
    tensors: list[str] = []
    sources: list[int] = []
    shape: list[int] | None = None


class Wiring(Record):
    """A model's vertices in execution order. `is_placed` is whether the target lists the operators that it runs."""

    vertices: list[Vertex]
    is_placed: bool = False

    @classmethod
    def of(cls, network: Network, target: Target) -> Self:
        return cls(vertices=list(_vertices(network)), is_placed=target.support is not None)

    def to_arrays(self) -> dict[str, Array]:
        return {WIRING_KEY: np.frombuffer(self.model_dump_json(exclude_defaults=True).encode(), np.uint8)}

    @classmethod
    def from_arrays(cls, details: Mapping[str, Array]) -> Self | None:
        """None for a result from before this was kept."""
        return cls.model_validate_json(details[WIRING_KEY].tobytes()) if WIRING_KEY in details else None


def _vertices(network: Network) -> Iterator[Vertex]:
    """Arithmetic on constants and shapes is left out, as a converter folds it."""
    graph, writers, count = network.graph, dict[str, int](), 0
    whole = network.host.uncut if network.host else network
    on_host = network.host.layers if network.host else ()

    def vertex(layer: Layer, kind: Literal["layer", "host", "other", "output"]) -> Vertex:
        nonlocal count
        reads = [*layer.inputs, *(name for node in layer.nodes for name in value_inputs(node))]
        sources = sorted({writers[name] for name in reads if name in writers})
        tensors = list(dict.fromkeys([*layer.outputs, *(name for node in layer.nodes for name in node.writes)]))
        writers.update(dict.fromkeys(tensors, count))
        count += 1
        shape = whole.shapes.get((layer.outputs or layer.inputs)[0])
        return Vertex(
            name=layer.name,
            op=layer.op,
            kind=kind,
            module=layer.module,
            nodes=layer.node_names,
            tensors=tensors,
            sources=sources,
            shape=None if shape is None else list(shape),
        )

    for name in (spec.name for spec in graph.inputs):
        layer = network.layer_of.get(name)
        yield vertex(layer, "layer") if layer else vertex(Layer(name, "Input", (), (), (name,)), "other")
    owners = {node.writes: layer for layer in (*on_host, *network.layers) for node in layer.nodes}
    for node in graph.nodes:
        kind: Literal["host", "layer"] = "host" if network.is_on_host(node) else "layer"
        if layer := owners.get(node.writes):
            if node.writes == layer.nodes[-1].writes:
                yield vertex(layer, kind)
        elif any(name in writers for name in value_inputs(node)):
            yield vertex(_alone(node, network), "host" if kind == "host" else "other")
    for name in graph.outputs:
        yield vertex(Layer(name, "Output", (), (name,), ()), "output")


def _alone(node: Node, network: Network) -> Layer:
    module = path.module if (path := network.graph.module_paths.get(node.name)) else None
    return Layer(node.name or node.writes[0], node.op, (node,), (), tuple(node.writes), module=module)
