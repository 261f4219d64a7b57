"""Puts one scheme's rows, metrics and findings together as a run."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self

from quantscope.compare.comparison import RunStatistics
from quantscope.compare.mac_split import estimate_note, split_macs
from quantscope.compare.rows import scheme_rows
from quantscope.core import Feed, Precision
from quantscope.engines.base import SchemeRunner
from quantscope.engines.tvm.engine import TvmEngine
from quantscope.engines.tvm.tools.builds import removed_layers, rows_as_built, scheme_notes
from quantscope.quant import Plan, cost
from quantscope.quant.fallback import steps_on_cpu
from quantscope.results import BuildSummary, MetricResult
from quantscope.results.inspection import PlacedLayer
from quantscope.results.report import Finding, FloatNode, LayerArithmetic, Run
from quantscope.results.signoff import Basis


@dataclass(frozen=True)
class EngineFacts:
    """What only an open engine can tell. `build` says what the scheme's own passes did, where it has any."""

    name: str
    reason: str
    arithmetic: Mapping[str, LayerArithmetic]
    build: BuildSummary | None

    @classmethod
    def of(cls, runner: SchemeRunner, name: str, reason: str, inputs: Feed) -> Self:
        engine, plan, build = runner.engine, runner.plan, None
        if isinstance(engine, TvmEngine) and (summary := engine.summary(inputs)).passes:
            build = summary.model_copy(update={"removed_layers": removed_layers(summary, plan.network)})
        return cls(name, reason, {layer: engine.arithmetic(layer) for layer in plan.by_name}, build)


def describe_scheme(
    plan: Plan,
    engine: EngineFacts,
    statistics: RunStatistics,
    metrics: dict[str, MetricResult],
    findings: list[Finding],
    basis: Basis,
) -> Run:
    layers, outputs = scheme_rows(plan, statistics, engine.arithmetic)
    notes = [*plan.notes, *_folding_note(plan), *estimate_note(plan)]
    if engine.build:
        layers, outputs = rows_as_built(engine.build, plan.network, layers, outputs)
        notes += scheme_notes(engine.build, plan.network)
    stepped = {name for names in plan.network.tied_ranges for name in names}
    return Run(
        source="scheme",
        engine=engine.name,
        engine_reason=engine.reason,
        plan_hash=plan.hash,
        cost=cost.relative_cost(plan),
        int8_mac_share=cost.int8_mac_share(plan),
        macs=split_macs(plan),
        weight_bytes=cost.weight_bytes(plan),
        layers=layers,
        outputs=outputs,
        metrics=metrics,
        float_nodes=[FloatNode(name=node.name, op=node.kind) for node in plan.network.float_nodes],
        is_unrolled=any(row.scale is not None and row.tensor in stepped for row in layers),
        cpu_layers=[
            PlacedLayer(name=step.name, op=step.op, placement="cpu", macs=step.macs, **asdict(off))
            for step, off in steps_on_cpu(plan.network, plan.target).items()
        ],
        uncompared_layers=[layer.name for layer in plan.network.layers if layer.tensor not in statistics.layers],
        compile=engine.build,
        notes=notes,
        findings=findings,
        basis=basis,
    )


def _folding_note(plan: Plan) -> list[str]:
    naive = (planned.layer for planned in plan.layers if planned.precision == Precision.named("fp16"))
    folded = [source for layer in naive for node in layer.nodes for source in node.sources[1:]]
    if not folded:
        return []
    return [
        f"fp16 is measured with {len(folded)} node(s) folded into the weights before them, first {folded[0][1]} "
        f"{folded[0][0]!r}. If your converter keeps them, the values before them can overflow, which is not checked."
    ]
