"""Replacing some of a graph's nodes, with new tensors and constants."""

from collections.abc import Sequence
from dataclasses import replace

from quantscope.core import Array
from quantscope.model.graph import Graph, Namer, Node


class GraphEdit:
    """Pending changes to `graph`. `replaced` has the nodes that take a node's place, and `name` gives unused names."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.name, self.constants = graph, Namer(graph), dict(graph.constants)
        self.replaced: dict[Node, Sequence[Node]] = {}

    def constant(self, wanted: str, value: Array) -> str:
        self.constants[name := self.name(wanted)] = value
        return name

    def finish(self) -> Graph:
        nodes = tuple(part for node in self.graph.nodes for part in self.replaced.get(node, [node]))
        return replace(self.graph, nodes=nodes, constants=self.constants)
