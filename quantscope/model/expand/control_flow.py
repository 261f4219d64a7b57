"""Inlines If, and unrolls Loop and Scan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from quantscope.core import EngineError
from quantscope.model.expand.observed import Observed, Varying
from quantscope.model.expand.parts import Inexpandable, Parts
from quantscope.model.graph import Graph, Node
from quantscope.model.proto import read_body
from quantscope.model.session import OrtSession


class _InlinedBody:
    """A subgraph whose nodes are copied into `parts`, once or at each step. What no step changes is copied once."""

    def __init__(self, parts: Parts, key: str) -> None:
        self._parts, proto = parts, parts.node.attributes[key].g
        self.inputs, self.outputs = ([value.name for value in values] for values in (proto.input, proto.output))
        self.nodes, constants = read_body(proto)
        self._shared = {name: parts.namer(name) for name in constants}
        parts.constants |= {self._shared[name]: value for name, value in constants.items()}
        self._key, self._stepped = key, set(self.inputs)
        for node in self.nodes:
            if not self._stepped.isdisjoint(node.reads):
                self._stepped.update(node.writes)

    def copy(self, arguments: Sequence[str] = (), step: int | None = None) -> list[str]:
        """Returns the names of its outputs."""
        parts, names = self._parts, self._shared | dict(zip(self.inputs, arguments, strict=True))
        for node in self.nodes:
            if node.writes[0] in self._shared:
                continue
            is_stepped = node.writes[0] in self._stepped
            prefix = f"{parts.node.name}/step{step}/" if is_stepped else ""
            writes = {name: parts.namer(prefix + name) for name in node.writes}
            parts.roles |= {new: f"{self._key}/{old}" for old, new in writes.items()}
            parts.nodes.append(replace(node.renamed(names, writes), sources=(*node.sources, *parts.node.sources)))
            names |= writes
            if not is_stepped:
                self._shared |= writes
        return [names.get(name, name) for name in self.outputs]

    def allow_steps(self, counts: set[int]) -> int:
        if len(counts) != 1 or not (steps := min(counts)):
            raise Inexpandable("its number of steps is not the same for all samples, or is 0")
        self._parts.allow_unrolling(steps, len(self.nodes))
        return steps


def inline_if(parts: Parts, seen: Observed) -> None:
    if (condition := seen.value(parts.node.inputs[0])) is None:
        raise Inexpandable("its branch is not the same for all samples")
    parts.finish(*_InlinedBody(parts, "then_branch" if condition.item() else "else_branch").copy())


def select_branch(parts: Parts, seen: Observed) -> None:
    """As hardware without control flow does: it computes both branches, and a Where picks."""
    results = [_InlinedBody(parts, key).copy() for key in ("then_branch", "else_branch")]
    graph = seen.graph
    before = graph.nodes[: graph.positions[parts.node]]
    both = replace(graph, nodes=(*before, *parts.nodes), constants={**graph.constants, **parts.constants})
    names = [name for own in results for name in own]
    # A branch that takes indices from the data may be guarded by the condition, and fail on any later sample.
    integers = {name for name in parts.node.reads[1:] if getattr(seen.first[name], "dtype", np.dtype(bool)).kind != "f"}
    own = Varying(seen.varying.values.copy()).through(parts.nodes)
    if not own.sizes.isdisjoint(names) or not integers.isdisjoint(seen.varying.values):
        raise Inexpandable("the data chooses its branch, and sizes or indices in it")
    try:
        session = OrtSession(both.extract(names), optimize=False)
        for values in map(session.run, seen.cases):
            if any(np.shape(values[one]) != np.shape(values[other]) for one, other in zip(*results, strict=True)):
                raise Inexpandable("the data chooses its branch, and the two give different shapes")
    except EngineError as error:
        raise Inexpandable("the data chooses its branch, and not both run on every sample") from error
    condition = parts.add("Reshape", "condition", parts.node.inputs[0], np.zeros(0, np.int64))
    pairs = enumerate(zip(*results, strict=True))
    parts.finish(*(parts.add("Where", f"chosen{number}", condition, *pair) for number, pair in pairs))


def unroll_loop(parts: Parts, seen: Observed) -> None:
    node, body = parts.node, _InlinedBody(parts, "body")
    carried, steps = list(node.inputs[2:]), body.allow_steps(_trip_counts(node, body, seen))
    # A body may take its counter and its condition as scalars or as vectors.
    ranks = [len(value.type.tensor_type.shape.dim) for value in node.attributes["body"].g.input[:2]]
    goes_on, rows = parts.constant("goes_on", np.array(True, ndmin=ranks[1])), []
    for step in range(steps):
        counter = parts.constant(f"counter{step}", np.array(step, np.int64, ndmin=ranks[0]))
        results = body.copy([counter, goes_on, *carried], step)[1:]
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    stacks = [_stacked(parts, number, row, 0) for number, row in enumerate(zip(*rows, strict=True))]
    parts.finish(*carried, *stacks)


def _trip_counts(node: Node, body: _InlinedBody, seen: Observed) -> set[int]:
    varying = Varying(seen.varying.values.copy(), seen.varying.sizes.copy())
    fed = [*zip(node.inputs[2:], body.inputs[2:], strict=True), *zip(body.outputs[1:], body.inputs[2:], strict=False)]
    for _ in range(len(body.inputs)):  # each round may reach another carried value
        for known in (varying.values, varying.sizes):
            known.update([name for source, name in fed if source in known])
        varying.through(body.nodes)
    if not varying.values.isdisjoint((*node.inputs[:2], body.outputs[0])):
        raise Inexpandable("the data decides when it stops")
    session = OrtSession(_counting(node, seen.graph), optimize=False)
    return {len(next(iter(session.run(case).values()))) for case in seen.cases}


def _counting(loop: Node, graph: Graph) -> Graph:
    """The graph up to a Loop, whose one output has a row for each step."""
    body, name = onnx.GraphProto.FromString(loop.attributes["body"].g.SerializeToString()), f"{loop.writes[0]}#steps"
    body.node.append(helper.make_node("Identity", [body.input[0].name], [f"{name}#row"]))
    body.output.append(helper.make_tensor_value_info(f"{name}#row", onnx.TensorProto.INT64, None))
    outputs = (*loop.outputs, *[""] * (len(body.output) - 2 - len(loop.outputs)), name)
    counting = replace(loop.with_attributes(body=body), outputs=outputs)
    return replace(graph, nodes=(*graph.nodes[: graph.positions[loop]], counting)).extract([name])


def unroll_scan(parts: Parts, seen: Observed) -> None:
    node, body = parts.node, _InlinedBody(parts, "body")
    count = node.attribute("num_scan_inputs")
    carried, scanned = list(node.inputs[:-count]), node.inputs[-count:]
    ins, outs = (_settings(node, side, number) for side, number in (("input", count), ("output", len(body.outputs))))
    steps, rows = body.allow_steps(seen.sizes(scanned[0], ins[0][0])), []
    for step in range(steps):
        parts.step = f"step{step}/"
        taken = [
            parts.add("Gather", f"row{number}", name, np.array(steps - 1 - step if backward else step), axis=axis)
            for number, name in enumerate(scanned)
            for axis, backward in [ins[number]]
        ]
        results = body.copy([*carried, *taken], step)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    stacks = [
        _stacked(parts, number, row[:: -1 if outs[number][1] else 1], outs[number][0])
        for number, row in enumerate(zip(*rows, strict=True))
    ]
    parts.finish(*carried, *stacks)


def _settings(scan: Node, side: str, count: int) -> Mapping[int, tuple[int, int]]:
    """The axis and the direction of each scanned input or output."""
    axes, directions = (scan.attribute(f"scan_{side}_{key}", [0] * count) for key in ("axes", "directions"))
    return dict(enumerate(zip(axes, directions, strict=False)))


def _stacked(parts: Parts, number: int, rows: Sequence[str], axis: int) -> str:
    widened = []
    for step, row in enumerate(rows):
        parts.step = f"step{step}/"
        widened.append(parts.add("Unsqueeze", f"result{number}", row, [axis]))
    parts.step = ""
    return parts.add("Concat", f"results{number}", *widened, axis=axis)
