"""An immutable ONNX graph whose weights are numpy arrays, so that no step meets protobuf's 2 GB limit."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import onnx

from quantscope.core import Array, InputSpec
from quantscope.model.module_paths import ModulePath


@dataclass(frozen=True, eq=False)
class Node:
    """An ONNX node. An empty name among `inputs` or `outputs` is an optional one that was left out.

    `sources` are the user's nodes that it stands for, as (name, operator): several after folding, none if a
    rewrite added it.
    """

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    domain: str = ""
    sources: tuple[tuple[str, str], ...] = ()

    @classmethod
    def make(cls, op: str, inputs: Iterable[str], outputs: Iterable[str], **attributes: Any) -> Self:
        return cls(op, tuple(inputs), tuple(outputs)).with_attributes(**attributes)

    @property
    def kind(self) -> str:
        """The operator, with its domain unless it is a standard one. Compare this, not `op`."""
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def name(self) -> str:
        """How messages name this node."""
        return next((name for name, _ in self.sources if name), self.writes[0])

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(name for name in self.outputs if name)

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Every tensor that it uses, once each, those that its If and Loop bodies capture included."""
        captured = [name for body in self.bodies for name in _captured(body)]
        return tuple(dict.fromkeys(name for name in (*self.inputs, *captured) if name))

    @property
    def bodies(self) -> list[onnx.GraphProto]:
        return list(subgraphs(self.attributes.values()))

    def input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        if name not in self.attributes:
            return default
        value = onnx.helper.get_attribute_value(self.attributes[name])
        return value.decode() if isinstance(value, bytes) else value

    def with_attributes(self, **values: Any) -> Self:
        made = {name: onnx.helper.make_attribute(name, value) for name, value in values.items()}
        return replace(self, attributes={**self.attributes, **made})

    def renamed(self, reads: Mapping[str, str], writes: Mapping[str, str] | None = None) -> Self:
        """This node with other tensors in place of some that it reads and writes."""
        attributes = dict(self.attributes)
        if self.bodies and any(name in reads for name in self.reads):
            for name, attribute in self.attributes.items():
                attributes[name] = onnx.AttributeProto()
                attributes[name].CopyFrom(attribute)
            for body in subgraphs(attributes.values()):
                _rename_captured(body, reads)
        inputs = tuple(reads.get(name, name) for name in self.inputs)
        outputs = tuple((writes or {}).get(name, name) for name in self.outputs)
        return replace(self, inputs=inputs, outputs=outputs, attributes=attributes)


@dataclass(frozen=True, eq=False)
class Graph:
    """An ONNX graph, with `nodes` in execution order. `opsets` has each domain's version; "" is the standard one.

    `module_paths` go by the names in the nodes' `sources`.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[InputSpec, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Array]
    opsets: Mapping[str, int]
    module_paths: Mapping[str, ModulePath] = field(default_factory=dict)

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.writes}

    @cached_property
    def _consumers(self) -> Mapping[str, list[Node]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                consumers[name].append(node)
        return dict(consumers)

    @cached_property
    def positions(self) -> Mapping[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    @cached_property
    def tensor_names(self) -> frozenset[str]:
        return frozenset((*self.producers, *self.constants, *(spec.name for spec in self.inputs)))

    @property
    def constant_bytes(self) -> int:
        return sum(values.nbytes for values in self.constants.values())

    def consumers(self, tensor: str) -> list[Node]:
        return self._consumers.get(tensor, [])

    def sole_consumer(self, tensor: str) -> Node | None:
        """The one node that reads `tensor`, if nothing else does and it is no graph output."""
        consumers = self.consumers(tensor)
        return consumers[0] if len(consumers) == 1 and tensor not in self.outputs else None

    def extract(self, outputs: Iterable[str], inputs: Iterable[InputSpec] = ()) -> Self:
        """The part that computes `outputs`. It starts at `inputs`, and at the graph's own inputs where it must."""
        outputs = tuple(dict.fromkeys(outputs))
        given = {spec.name: spec for spec in inputs}
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if any(name in needed and name not in given for name in node.writes):
                shadowed = {name: f"{name}#replaced" for name in node.writes if name in given}
                nodes.append(node.renamed({}, shadowed) if shadowed else node)
                needed.update(node.reads)
        specs = {spec.name: spec for spec in self.inputs} | given
        return replace(
            self,
            nodes=tuple(reversed(nodes)),
            inputs=tuple(spec for name, spec in specs.items() if name in needed),
            outputs=outputs,
            constants={name: value for name, value in self.constants.items() if name in needed and name not in given},
        )

    def pruned(self) -> Self:
        """Without the nodes and constants that no output depends on."""
        return replace(self.extract(self.outputs), inputs=self.inputs)


class Namer:
    """A source of tensor names that a graph does not use."""

    def __init__(self, graph: Graph) -> None:
        self._taken = set(graph.tensor_names)

    def __call__(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._taken:
            number += 1
            name = f"{wanted}{number}"
        self._taken.add(name)
        return name


def permutation(transpose: Node, rank: int) -> list[int]:
    return list(transpose.attribute("perm") or reversed(range(rank)))


def subgraphs(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """`graph` and every body inside it, at any depth."""
    yield graph
    for node in graph.node:
        for body in subgraphs(node.attribute):
            yield from nested_graphs(body)


def _defined(body: onnx.GraphProto) -> set[str]:
    names = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
    return names | {name for node in body.node for name in node.output}


def _captured(body: onnx.GraphProto) -> list[str]:
    used = [value.name for value in body.output]
    for node in body.node:
        used += node.input
        used += [name for inner in subgraphs(node.attribute) for name in _captured(inner)]
    defined = _defined(body)
    return [name for name in used if name not in defined]


def _rename_captured(body: onnx.GraphProto, names: Mapping[str, str]) -> None:
    defined = _defined(body)
    outer = {old: new for old, new in names.items() if old not in defined}
    for node in body.node:
        node.input[:] = [outer.get(name, name) for name in node.input]
        for inner in subgraphs(node.attribute):
            _rename_captured(inner, outer)
    for value in body.output:
        value.name = outer.get(value.name, value.name)
