"""How much of a network a plan quantizes."""

from quantscope.core import FP32, Precision
from quantscope.quant import LayerPlan, Plan
from quantscope.results.mac_split import FloatWork, MacSplit


def split_macs(plan: Plan) -> MacSplit:
    network = plan.network
    computing = [planned for planned in plan.layers if planned.layer.nodes]
    quantized = [planned for planned in computing if _is_quantized(planned)]
    in_float = {planned: _work(planned, plan) for planned in computing if not _is_quantized(planned)}
    loose = [
        FloatWork(name=node.name, op=node.kind, layer=None, macs=macs, is_forced=True)
        for node, macs in network.loose_macs.items()
    ]
    undeclared = [work for planned, work in in_float.items() if work.is_forced and not _is_declared_fp32(planned)]
    if not all(map(_is_declared_fp32, plan.layers)):
        undeclared += loose
    return MacSplit(
        total=network.total_macs,
        quantized=sum(network.macs(planned.layer) for planned in quantized),
        undeclared_float=sum(work.macs for work in undeclared),
        asks_integers=plan.asks_integers,
        # Passing on the codes of a quantized input computes nothing, unless nothing else does either.
        quantized_layers=sum(not (planned.shares_encoding and in_float) for planned in quantized),
        largest_unquantized=max([*in_float.values(), *loose], key=lambda work: work.macs, default=None),
        largest_undeclared=max(undeclared, key=lambda work: work.macs, default=None),
        on_host=network.host.macs if network.host else 0,
        learned_on_host=list(network.host.learned) if network.host else [],
    )


def estimate_note(plan: Plan) -> list[str]:
    if not (names := plan.network.estimated_macs):
        return []
    return [
        f"The MACs of {len(names)} node(s) in float, first {names[0]!r}, are estimated from their weights, "
        "and so are the cost and the share of MACs at 8 bits."
    ]


def _work(planned: LayerPlan, plan: Plan) -> FloatWork:
    layer = planned.layer
    return FloatWork(
        name=layer.name, op=layer.op, layer=layer.name, macs=plan.network.macs(layer), is_forced=layer.is_opaque
    )


def _is_declared_fp32(planned: LayerPlan) -> bool:
    return not planned.is_recorded and planned.precision == Precision.named("fp32")


def _is_quantized(planned: LayerPlan) -> bool:
    if planned.layer.is_opaque:
        return False
    if not planned.is_recorded:
        return planned.precision.is_integer
    # A file may round only the weights, or round to fp16.
    if planned.layer.weight:
        return planned.weight is not None and planned.weight.encoding not in (None, FP32)
    return bool(planned.integer_factors) or FP32 not in planned.outputs.values()
