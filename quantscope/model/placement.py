"""Where a target runs each layer: on its accelerator, or on the CPU. Shapes decide it, and no data."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from quantscope.model import operators
from quantscope.model.activations import value_inputs
from quantscope.model.graph import Graph, Node
from quantscope.model.layers import Layer
from quantscope.model.network import Network
from quantscope.model.node_facts import NodeFacts
from quantscope.model.read import LAYOUT_SUFFIXES
from quantscope.targets.support import Fallback, OperatorLimits, OperatorSupport, spelled

# TopK's order depends on values too, but not its size.
_SIZED_BY_VALUES = operators.DATA_DEPENDENT - {"TopK"}


@dataclass(frozen=True, eq=False)
class Step:
    """A layer that computes, or a node that works on the model's data in no layer, as ArgMax and NMS do.

    `detour` is a part of it that the converter adds, and leaves on the CPU.
    """

    name: str
    op: str
    nodes: tuple[Node, ...]
    macs: int
    layer: Layer | None
    detour: "Step | None" = None


@dataclass(frozen=True)
class OffAccelerator:
    """Why a step leaves the accelerator, and what the runtime then does with it."""

    reason: str
    fallback: Fallback


def find_steps(network: Network) -> list[Step]:
    """In execution order. Arithmetic on shapes alone is left out: a converter folds it once they are fixed.

    So is what follows the model's cut.
    """
    graph = network.graph
    steps = [Step(one.name, one.op, one.nodes, network.macs(one), one) for one in network.layers if one.nodes]
    # By what they write, since a transform gives a graph new nodes.
    owned = {name for step in steps for node in step.nodes for name in node.writes}
    # A quantized file's rounding of its inputs is what an Input layer stands for in any other.
    fed = {spec.name for spec in graph.inputs}
    roundings = [one for one in network.layers if one.node_ops == ["QuantizeLinear"] and fed.issuperset(one.inputs)]
    steps = [step for step in steps if step.layer not in roundings]
    loose_macs = {node.writes: count for node, count in network.loose_macs.items()}
    data = {spec.name for spec in graph.inputs}
    for node in graph.nodes:
        if not data.isdisjoint(value_inputs(node)) or node.writes in loose_macs:
            data.update(node.writes)
            if owned.isdisjoint(node.writes) and not network.is_on_host(node):
                steps.append(Step(node.name, node.op, (node,), loose_macs.get(node.writes, 0), None))
    positions = {node.writes: position for position, node in enumerate(graph.nodes)}
    return sorted(steps, key=lambda step: positions[step.nodes[-1].writes])


def place(network: Network, support: OperatorSupport) -> dict[Step, OffAccelerator | None]:
    """Every step, with None for those that stay on the accelerator."""
    dynamic = set() if support.dynamic_shapes else _sized_by_values(network.graph)
    steps, placed = find_steps(network), dict[Step, OffAccelerator | None]()
    written = {name for step in steps for node in step.nodes for name in node.writes}
    for step in steps:
        off = _placed(step, network, support, dynamic)
        if part := _cpu_part(step, support, written):
            operator, reason = part
            name = f"{step.name}/cpu_part"
            detour = Step(name, operator, (Node.make(operator, step.nodes[0].reads, [name]),), 0, None)
            placed[detour], step = OffAccelerator(reason, "float"), replace(step, detour=detour)
        placed[step] = off
    return placed


def _cpu_part(step: Step, support: OperatorSupport, written: Collection[str]) -> tuple[str, str] | None:
    """The operator and the reason. Of a split norm's steps, which are named after its result, the last has it."""
    for node in step.nodes:
        for operator in (op for _, op in node.sources if op in support.cpu_parts):
            if node.op == operator or node.writes[0].rpartition("/")[0] not in written:
                return operator, support.cpu_parts[operator]
    return None


def meets(limits: OperatorLimits, node: Node, network: Network) -> bool:
    return not any(_broken(limits, OperatorLimits(), NodeFacts(node, network)))


def _placed(step: Step, network: Network, support: OperatorSupport, dynamic: Collection[str]) -> OffAccelerator | None:
    if step.op == "Transpose" and step.name.endswith(LAYOUT_SUFFIXES):
        return None
    # What is fused into a node, such as a Relu, goes where that goes.
    main = next((node for node in step.nodes if node.op == step.op), None)
    if main:
        parts = [(main.kind, main)]
    elif support.alternatives(step.op):  # a decomposed norm or GELU, which the converter puts together
        parts = [(step.op, Node(step.op, step.layer.inputs if step.layer else (), step.nodes[-1].outputs))]
    else:
        parts = [(node.kind, node) for node in step.nodes]
    unsized = next((name for node in step.nodes for name in (*node.reads, *node.writes) if name in dynamic), None)
    for operator, node in parts:
        reason = _objection(operator, NodeFacts(node, network), support)
        if not reason and unsized:
            reason = f"The size of {unsized!r} depends on values, and the accelerator needs fixed shapes."
        if reason:
            return OffAccelerator(reason, support.fallback_of(operator))
    return None


def _objection(operator: str, facts: NodeFacts, support: OperatorSupport) -> str | None:
    if not (alternatives := support.alternatives(operator)):
        return f"The accelerator has no {operator}."
    nearest = min((list(_broken(limits, support.limits, facts)) for limits in alternatives), key=len)
    return f"The accelerator's {operator} needs {'; '.join(nearest)}." if nearest else None


def _broken(own: OperatorLimits, common: OperatorLimits, facts: NodeFacts) -> Iterator[str]:
    limited = [(name, allowed, facts.of(name)) for name, allowed in (common.facts() | own.facts()).items()]
    attributes = common.attributes | own.attributes
    limited += [(name, allowed, facts.attribute(name)) for name, allowed in attributes.items()]
    for name, allowed, values in limited:
        for value in values:
            if wanted := allowed.objection(value):
                yield f"`{name}` to be {wanted}, not {spelled(value)}"
                break


def _sized_by_values(graph: Graph) -> set[str]:
    dynamic: set[str] = set()
    for node in graph.nodes:
        sources = node.inputs[:1] if node.kind.startswith("Scatter") else node.reads
        if node.kind in _SIZED_BY_VALUES or not dynamic.isdisjoint(sources):
            dynamic.update(node.writes)
    return dynamic


def count_hand_overs(steps: Sequence[Step], on_cpu: Collection[Step]) -> int:
    """The fewest changes between accelerator and CPU in any order that runs the steps."""

    def starting_on(cpu_first: bool) -> int:
        # Each step joins the earliest stretch of its side that comes after all that it reads.
        stretch_of: dict[str, int] = {}
        last = 0
        for step in steps:
            reads = [name for node in step.nodes for name in node.reads] + ([step.detour.name] if step.detour else [])
            ready = max((stretch_of.get(name, 0) for name in reads), default=0)
            stretch = ready + (ready + ((step in on_cpu) != cpu_first)) % 2
            stretch_of |= {name: stretch for node in step.nodes for name in node.writes}
            last = max(last, stretch)
        return last

    return min(starting_on(False), starting_on(True))
