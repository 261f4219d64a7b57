"""Rewrites a model until nothing more can be expanded, and holds each replacement against onnxruntime."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from quantscope.core import EngineError, InputSpec, listing
from quantscope.model.expand import attention, control_flow, fused, recurrent
from quantscope.model.expand.cases import Cases
from quantscope.model.expand.observed import Observed
from quantscope.model.expand.parts import Inexpandable, Parts
from quantscope.model.graph import Graph, Namer, Node, nested_graphs
from quantscope.model.load import Model, agree
from quantscope.model.passes.affine import fold_affine
from quantscope.model.passes.constants import expose_mask_fills, fold_constants
from quantscope.model.session import OrtSession
from quantscope.targets.profile import Target

Rule: TypeAlias = Callable[[Parts, Observed], None]

# Each layer costs time in every stage, so a longer recurrence is better run step by step, with `model.state`.
_MOST_UNROLLED_NODES = 12_000
# These hold only for the shapes and the fixed inputs that were seen.
_SPECIALIZING: dict[str, Rule] = {
    "If": control_flow.inline_if,
    "Loop": control_flow.unroll_loop,
    "Scan": control_flow.unroll_scan,
    **dict.fromkeys(("LSTM", "GRU", "RNN"), recurrent.unroll_recurrence),
}
_OF_ONNXRUNTIME: dict[str, Rule] = {
    "Attention": attention.projecting_attention,
    "MultiHeadAttention": attention.multi_head_attention,
    "SkipLayerNormalization SkipSimplifiedLayerNormalization": fused.skip_norm,
    "EmbedLayerNormalization": fused.embedding_norm,
    "Gelu BiasGelu FastGelu": fused.gelu,
    "QuickGelu": fused.quick_gelu,
    "FusedMatMul": fused.fused_product,
    "FusedConv FusedGemm": fused.fused_activation,
}
_RULES: dict[str, Rule] = {
    **_SPECIALIZING,
    "Attention": attention.standard_attention,
    "SimplifiedLayerNormalization": fused.simplified_norm,
    **{f"com.microsoft.{op}": rule for ops, rule in _OF_ONNXRUNTIME.items() for op in ops.split()},
}


def expand_model(model: Model, target: Target | None, cases: Callable[[], Cases]) -> Model:
    """Without a `target`, it only inlines the branches that shapes and fixed inputs decide, as any converter does."""
    rules = {kind: rule for kind, rule in _RULES.items() if kind == "If" or (target and _quantizes(target, kind))}
    if not any(node.kind in rules for node in model.graph.nodes):
        return model
    rewriter, selects = _Expander(model.graph, cases()), bool(target and _quantizes(target, "If"))
    while rewriter.apply(rules) or (selects and rewriter.apply({"If": control_flow.select_branch})):
        pass
    notes = (*model.notes, *rewriter.notes())
    if not rewriter.done:
        return replace(model, notes=notes)
    graph, groups = fold_affine(expose_mask_fills(rewriter.graph), ()), defaultdict(list)
    for name in graph.producers:
        groups[rewriter.roles.get(name, name)].append(name)
    if any(node.kind in _SPECIALIZING for _, node in rewriter.done):
        graph = replace(graph, inputs=tuple(map(rewriter.cases.narrowed, graph.inputs)))
    return replace(
        model,
        graph=graph,
        notes=notes,
        original_tensors=model.original_tensors | (rewriter.graph.tensor_names - model.graph.tensor_names),
        rewrites=(*model.rewrites, (model.graph, graph)),
        fixed_inputs={name: value for name, value in rewriter.cases.fixed.items() if name in rewriter.relied_on},
        tied_ranges=tuple(tuple(names) for names in groups.values() if len(names) > 1),
    )


def _quantizes(target: Target, kind: str) -> bool:
    """An operator that the runtime hands to the CPU in float stays whole."""
    support = target.support
    return not support or bool(support.alternatives(kind)) or support.fallback_of(kind) not in ("float", "refuse")


@dataclass
class _Expander:
    """A graph as the rules so far leave it. `left` says why each node that a rule refused stays, by its outputs."""

    graph: Graph
    cases: Cases
    roles: dict[str, str] = field(default_factory=dict)
    done: list[tuple[Rule, Node]] = field(default_factory=list)
    left: dict[tuple[str, ...], str] = field(default_factory=dict)
    relied_on: set[str] = field(default_factory=set)
    room: int = _MOST_UNROLLED_NODES

    def apply(self, rules: Mapping[str, Rule]) -> bool:
        """One round, which may uncover further nodes. Returns whether it changed any."""
        graph = self.graph
        if not (due := [node for node in graph.nodes if node.kind in rules]):
            return False
        cases = self.cases if any(node.kind in _SPECIALIZING for node in due) else self.cases[:1]
        seen = Observed(graph, [name for node in due for name in (*node.reads, *node.writes)], cases, self.cases.fixed)
        namer, made = _NestedNamer(graph), {}
        for node in due:
            parts = Parts(node, graph, namer.for_parts_of(node), self.room)
            try:
                rules[node.kind](parts, seen)
                _check(parts, seen)
            except Inexpandable as reason:
                self.left[node.writes] = str(reason)
            else:
                made[node] = parts
                self._record(rules[node.kind], parts)
        constants = {name: value for parts in made.values() for name, value in parts.constants.items()}
        nodes = (part for node in graph.nodes for part in (made[node].nodes if node in made else [node]))
        self.graph = fold_constants(
            replace(graph, nodes=tuple(nodes), constants={**graph.constants, **constants}).pruned()
        )
        return bool(made)

    def _record(self, rule: Rule, parts: Parts) -> None:
        node = parts.node
        self.done.append((rule, node))
        own = self.roles.get(node.writes[0], node.writes[0])
        self.roles |= {name: f"{own}#{role}" for name, role in parts.roles.items()}
        if node.kind in _SPECIALIZING:
            self.room -= 0 if node.kind == "If" else len(parts.nodes)
            deciding = node.inputs if node.kind == "If" else node.reads
            self.relied_on.update(spec.name for spec in self.graph.extract(filter(None, deciding)).inputs)

    def notes(self) -> Iterator[str]:
        def names(*rules: Rule) -> list[str]:
            return list(dict.fromkeys(f"{node.op} {node.name!r}" for rule, node in self.done if rule in rules))

        fixed = "".join(
            f", and {name} = {one.tolist()}" for name, one in self.cases.fixed.items() if name in self.relied_on
        )
        if inlined := names(control_flow.inline_if):
            yield f"{len(inlined)} If node(s) were inlined. The results hold only for these input shapes{fixed}."
        if chosen := names(control_flow.select_branch):
            yield f"The data chooses the branch of {listing(chosen)}, so both are calibrated and run on every sample."
        if unrolled := names(control_flow.unroll_loop, control_flow.unroll_scan, recurrent.unroll_recurrence):
            yield (
                f"Unrolled, with one range a tensor for all steps: {listing(unrolled)}. Every result inside is rounded "
                "at each step, the state too. A vendor's fused kernel may keep more bits there."
            )
        if split := names(*(rule for kind, rule in _RULES.items() if kind not in _SPECIALIZING)):
            yield f"Quantized as plain operators, each with its own rounding: {listing(split)}."
        by_reason = defaultdict(list)
        for node in self.graph.nodes:
            if node.writes in self.left and node.kind in _RULES:
                by_reason[self.left[node.writes]].append(f"{node.op} {node.name!r}")
        yield from (f"Left in float: {listing(nodes)}, since {reason}." for reason, nodes in by_reason.items())


class _NestedNamer(Namer):
    """It also avoids the names inside bodies, which may not shadow an outer one."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._owners: dict[str, set[Node]] = defaultdict(set)
        self._node: Node | None = None
        for node in graph.nodes:
            for body in (inner for outer in node.bodies for inner in nested_graphs(outer)):
                written = (name for one in body.node for name in one.output)
                for name in (*written, *(value.name for value in body.input), *(one.name for one in body.initializer)):
                    self._owners[name].add(node)

    def for_parts_of(self, node: Node) -> "_NestedNamer":
        """The names in that node's own bodies are free to keep."""
        self._node = node
        return self

    def __call__(self, wanted: str) -> str:
        while self._owners.get(name := super().__call__(wanted), set()) - {self._node}:
            pass
        return name


def _check(parts: Parts, seen: Observed) -> None:
    """On the node's own inputs, its parts must give what onnxruntime gives for the node."""
    node, graph = parts.node, parts.graph
    outputs = tuple(name for position, name in enumerate(node.outputs) if parts.is_used(position))
    if not all(isinstance(seen.first[name], np.ndarray) for name in (*node.reads, *outputs)):
        return  # a sequence cannot be fed; the check of the whole model covers it
    fed = [name for name in node.reads if name not in graph.constants]
    inputs = tuple(InputSpec(name, seen.first[name].dtype, seen.shape(name)) for name in fed)
    alone = Graph(tuple(parts.nodes), inputs, outputs, {**graph.constants, **parts.constants}, graph.opsets).pruned()
    try:
        values = OrtSession(alone, optimize=False).run(seen.first)
    except EngineError as error:
        raise Inexpandable(f"it does not run as plain nodes ({str(error).rstrip('.')})") from error
    if not all(agree(seen.first[name], values[name]) for name in outputs):
        raise Inexpandable("onnxruntime gives other results for it than for its plain nodes")
