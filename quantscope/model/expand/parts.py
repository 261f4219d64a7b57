"""The plain nodes that take one node's place."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from quantscope.core import Array
from quantscope.model.graph import Graph, Namer, Node

# A tensor's name, or a constant. Python's floats become float32, and its integers int64.
Operand: TypeAlias = str | Array | float | Sequence[int]


class Inexpandable(Exception):
    """Why a node stays as it is, as the end of a sentence."""


@dataclass
class Parts:
    """The replacement of `node`, in the making.

    `roles` say what each new tensor is, whatever its step. The steps of a recurrence run on one kernel with one set of
    scales, so tensors of one role share a range.
    """

    node: Node
    graph: Graph
    namer: Namer
    # How many more nodes unrolling may add to the model.
    room: int
    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    # Goes between the node's name and a label: the direction, which is part of a role, and the step, which is not.
    scope: str = ""
    step: str = ""

    def add(self, op: str, label: str, *inputs: Operand, **attributes: Any) -> str:
        return self.add_many(op, [label], *inputs, **attributes)[0]

    def add_many(self, op: str, labels: Sequence[str], *inputs: Operand, **attributes: Any) -> list[str]:
        names = [self.tensor(label) for label in labels]
        reads = [
            one if isinstance(one, str) else self.constant(f"{labels[0]}#{n}", one) for n, one in enumerate(inputs)
        ]
        self.nodes.append(replace(Node.make(op, reads, names, **attributes), sources=self.node.sources))
        return names

    def tensor(self, label: str) -> str:
        name = self.namer(f"{self.node.name}/{self.scope}{self.step}{label}")
        self.roles[name] = self.scope + label
        return name

    def constant(self, label: str, value: Array | float | Sequence[int]) -> str:
        name = self.namer(f"{self.node.name}/{self.scope}{self.step}{label}")
        self.constants[name] = np.asarray(value, np.float32 if isinstance(value, float) else None, order="C")
        return name

    def weights(self, position: int) -> Array:
        if self.node.input(position) not in self.graph.constants:
            raise Inexpandable("its weights are not constants")
        return self.graph.constants[self.node.inputs[position]]

    def is_used(self, position: int) -> bool:
        name = self.node.outputs[position] if position < len(self.node.outputs) else ""
        return bool(name) and (name in self.graph.outputs or bool(self.graph.consumers(name)))

    def allow(self, inputs: int, attributes: str = "") -> None:
        """Refuse further inputs, and other attributes unless they are 0."""
        if any(self.node.inputs[inputs:]):
            raise Inexpandable(f"it has more than {inputs} inputs")
        if other := [
            name for name in self.node.attributes if name not in attributes.split() and self.node.attribute(name)
        ]:
            raise Inexpandable(f"it has the attribute `{other[0]}`")

    def allow_unrolling(self, steps: int, nodes_a_step: int) -> None:
        if steps * nodes_a_step > self.room:
            raise Inexpandable(f"its {steps:,} steps are too many to unroll. Export one step, and set `model.state`")

    def finish(self, *results: str | None) -> None:
        """The tensors that are the node's outputs, in their order."""
        names: dict[str, str] = {}
        for position, output in enumerate(self.node.outputs):
            if not self.is_used(position):
                continue
            if (result := results[position] if position < len(results) else None) is None:
                raise Inexpandable(f"its output {output!r} is used")
            if result not in self.roles or result in names:
                result = self.add("Identity", f"output{position}", result)
            names[result] = output
        self.nodes = [node.renamed(names, names) for node in self.nodes]
        self.roles = {name: role for name, role in self.roles.items() if name not in names}
