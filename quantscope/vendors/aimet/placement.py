"""Where AIMET has quantizers, and which of them it ties together. Its strict loading refuses any other encoding.

The rules are those of aimet-onnx 2.42 in its default configuration.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

from quantscope.core import FP32, Encoding
from quantscope.model import operators
from quantscope.model.node_facts import is_depthwise
from quantscope.quant import LayerPlan, Plan
from quantscope.quant.grid import Grid

# Their outputs stay on their input's grid, so they have no quantizer.
KEEPS_GRID = (operators.MOVES_DATA - {"GlobalMaxPool", "ReverseSequence"}) | {"Pad", "ReduceMax", "ReduceMin", "Cast"}
# One quantizer serves their inputs and their output. So it does for a Concat, which the exporter unties.
_TIED = frozenset({"AveragePool", "Relu", "Resize", "ScatterElements", "ScatterND"})
_FUSED = {("Conv", "Relu"), ("Conv", "Clip"), ("ConvTranspose", "Relu"), ("Add", "Relu"), ("Gemm", "Relu")}


@dataclass(frozen=True)
class Placement:
    """The activations that get an encoding. AIMET wants those in `symmetric` marked so, and no others.

    `changed` names the layers whose encoding is not the plan's, or has no place.
    """

    encodings: dict[str, Encoding]
    symmetric: set[str]
    changed: list[str]
    # For each tensor, the one whose quantizer rounded it.
    holders: dict[str, str]


def place_activations(plan: Plan) -> Placement:
    holders: dict[str, str] = {}
    for planned in plan.layers:
        for name in planned.outputs:
            holders[name] = _holder(planned, holders) or name
    groups = {name: {name} for name in holders.values() if name in plan.encodings}
    planned_as = {**plan.encodings, **_rounded_by_readers(plan)}
    symmetric = set()
    for planned in plan.layers:
        layer = planned.layer
        if layer.op in _TIED and planned.precision.is_integer:
            members = [holders[name] for name in (*layer.inputs, *layer.outputs)]
            integers = (name for name in members if name in groups and plan.encodings[name].is_integer)
            group = set[str]().union(*(groups[name] for name in integers))
            groups |= dict.fromkeys(group, group)
        if layer.op in operators.WEIGHTED and layer.nodes[0].inputs[1] in holders:
            symmetric |= {holders[layer.nodes[0].inputs[1]]}
    symmetric = {name for name, group in groups.items() if not symmetric.isdisjoint(group)}
    encodings = {
        name: _covering([planned_as[member] for member in group], name in symmetric) for name, group in groups.items()
    }
    changed = [
        planned.layer.name
        for planned in plan.layers
        if any(encodings.get(holders[name], planned_as[name]) != planned_as[name] for name in planned.outputs)
    ]
    for planned in plan.layers:
        # Rounding to the output's grid before a rectifier gives the same codes after it.
        for name in _before_unfused_rectifiers(planned, plan):
            encodings[name] = encodings[planned.layer.tensor]
        if planned.layer.op in operators.GATED and planned.precision.is_integer and len(planned.layer.nodes) > 1:
            # The gate lies in [0, 1]. The exporter writes a HardSwish as one node, which has none.
            gates = [node.outputs[0] for node in planned.layer.nodes if node.kind == "Sigmoid"]
            gate = Grid(encodings[planned.layer.tensor].format, symmetric=False).encode(0, 1)
            encodings |= dict.fromkeys(gates, gate)
            changed += [planned.layer.name] * len(gates)
    return Placement(encodings, symmetric, changed, holders)


def _rounded_by_readers(plan: Plan) -> dict[str, Encoding]:
    """Float tensors that all their readers round alike. That rounding can be the tensor's own."""
    reads: dict[str, set[Encoding]] = {name: {plan.encodings.get(name, FP32)} for name in plan.network.graph.outputs}
    for planned in plan.layers:
        for name, encoding in planned.inputs.items():
            reads.setdefault(name, set()).add(encoding)
    return {
        name: next(iter(read)) for name, read in reads.items() if len(read) == 1 and plan.encodings.get(name) == FP32
    }


def _before_unfused_rectifiers(planned: LayerPlan, plan: Plan) -> list[str]:
    """Tensors inside a layer at which AIMET has a quantizer. It fuses nothing with a depthwise or 3-D convolution."""
    nodes, names = planned.layer.nodes, []
    for node, follower in pairwise(nodes if planned.precision.is_integer else ()):
        is_fused = (node.kind, follower.kind) in _FUSED
        if node.kind in operators.CONVOLUTIONS:
            is_fused &= not is_depthwise(node, plan.network) and len(plan.network.shapes[node.inputs[1]]) < 5
        if (
            follower.kind in operators.RECTIFIERS
            and not is_fused
            and planned.layer.op not in operators.NORMS | operators.GATED
        ):
            names.append(node.outputs[0])
    return names


def _holder(planned: LayerPlan, holders: dict[str, str]) -> str | None:
    layer = planned.layer
    if layer.op not in KEEPS_GRID or len(layer.nodes) != 1:
        return None
    source = layer.nodes[0].inputs[0]
    if source not in planned.inputs:
        return source if planned.shares_encoding else None
    # A change of width is deliberate. It needs a quantizer of its own, for which the exporter makes a place.
    is_as_wide = planned.inputs[source].format.nominal == planned.outputs[layer.tensor].format.nominal
    return holders[source] if is_as_wide else None


def _covering(encodings: list[Encoding], symmetric: bool) -> Encoding:
    """One encoding for all of their ranges."""
    widest = max(encodings, key=lambda encoding: (encoding.bits, encoding.format.signed))
    if not widest.is_integer or (len(set(encodings)) == 1 and (not symmetric or is_centred(widest))):
        return widest
    low, high = zip(*(encoding.real_range for encoding in encodings), strict=True)
    return Grid(replace(widest.format, signed=True), symmetric).encode(min(low, key=float), max(high, key=float))


def is_centred(encoding: Encoding) -> bool:
    """Whether zero is the middle code, as in AIMET's symmetric encodings."""
    return bool((encoding.zero_point == encoding.code_range[0] + 2 ** (encoding.bits - 1)).all())
