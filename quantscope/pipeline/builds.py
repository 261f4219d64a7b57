"""What a report says about a TVM build: what the scheme's passes did, and whether the compiler is at fault."""

from collections.abc import Iterator, Mapping, Sequence

from quantscope.core.compile_results import BuildSummary, PassEffect, RemovedLayer
from quantscope.core.results import Finding, Row, Run
from quantscope.engines.base import Engine
from quantscope.engines.tvm.engine import TvmEngine
from quantscope.engines.tvm.program import Recipe
from quantscope.engines.tvm.tools.trial import Bench, describe, in_fp32
from quantscope.model.network import Network
from quantscope.pipeline.measure import compared_count
from quantscope.pipeline.study import Study
from quantscope.quant.plan import Plan

_NAMED_LAYERS = 5


def with_build(study: Study, run: Run, engine: Engine, plan: Plan) -> Run:
    """A scheme's run, with its rows as the scheme's own passes left them. The engine must still be open."""
    if not isinstance(engine, TvmEngine):
        return run
    summary = engine.summary(study.prepared(study.splits.eval)[0].inputs)
    if not summary.passes:
        return run
    network = plan.network
    summary = summary.model_copy(update={"removed_layers": removed_layers(summary, network)})
    bypassed = {layer.name for layer in summary.removed_layers if layer.how == "bypassed"}
    owners = {tensor: layer.name for tensor, layer in network.layer_of.items()}

    def retyped(row: Row) -> Row:
        if owners.get(row.tensor) not in summary.fp16_layers:
            return row
        dtype = "float16" if row.tensor in summary.fp16_tensors else row.dtype
        precision = "fp16" if row.arithmetic == "float" else row.precision
        return row.model_copy(update={"precision": precision, "dtype": dtype, "weight_sqnr_db": None})

    notes = [*run.notes, *build_notes(summary)]
    if summary.fp16_layers:
        notes.append(
            f"The passes moved {len(summary.fp16_layers)} of {len(network.layers)} layers to fp16. "
            "Cost and weight bytes are still those of the scheme's own precisions."
        )
    if changed := [effect.name for effect in summary.passes if effect.changed and effect.origin == "scheme"]:
        notes.append(
            f"These figures include the effect of {', '.join(changed)}. "
            "`quantscope bisect` tells that apart from quantization."
        )
    # A bypassed layer is computed only to be reported, so its row would say nothing about the model.
    layers = [retyped(row) for row in run.layers if owners[row.tensor] not in bypassed]
    outputs = [retyped(row) for row in run.outputs]
    return run.model_copy(update={"layers": layers, "outputs": outputs, "notes": notes, "compile": summary})


def removed_layers(summary: BuildSummary, network: Network) -> list[RemovedLayer]:
    """With their nodes, and in execution order."""
    removed = {layer.name: layer for layer in summary.removed_layers}
    return [
        removed[layer.name].model_copy(update={"nodes": layer.node_names})
        for layer in network.layers
        if layer.name in removed
    ]


def build_notes(summary: BuildSummary) -> Iterator[str]:
    for effect in summary.passes:
        if effect.origin == "scheme" and not effect.changed:
            yield f"Pass {effect.number}, {effect.name}, changed nothing.{_hint(effect, summary)}"
    for name in dict.fromkeys(layer.by for layer in summary.removed_layers):
        layers = [layer.name for layer in summary.removed_layers if layer.by == name]
        yield f"After {name}, these layers no longer exist: {_some(layers)}."


def _some(layers: Sequence[str]) -> str:
    rest = f" and {len(layers) - _NAMED_LAYERS} more" if len(layers) > _NAMED_LAYERS else ""
    return f"{', '.join(layers[:_NAMED_LAYERS])}{rest}"


def _hint(effect: PassEffect, summary: BuildSummary) -> str:
    earlier = summary.passes[: effect.number - 1]
    if effect.name != "LegalizeOps" and any(one.name == "LegalizeOps" and one.changed for one in earlier):
        return " It runs after LegalizeOps, which leaves no operators for a high-level pass to match."
    return ""


def with_importer_check(study: Study, runs: Mapping[str, Run]) -> dict[str, Run]:
    """Before an error of a TVM run is put down to quantization, see that TVM computes the model rightly in fp32."""
    suspects = [
        name
        for name, run in runs.items()
        if run.engine == "tvm" and any(finding.severity == "error" for finding in run.findings)
    ]
    if not suspects:
        return dict(runs)
    count = compared_count(study.config.compare, len(study.splits.eval))
    bench = Bench(in_fp32(study.network, study.target))
    result = bench.run(Recipe(), study.prepared(study.splits.eval.take(count)))
    gaps = result.gaps
    note = f"TVM's fp32 build agrees with onnxruntime on {count} samples, so the importer is not at fault."
    if result.unchecked:
        note = (
            f"TVM's fp32 build agrees with onnxruntime on {count} samples, where it can be checked. "
            f"These layers follow a TopK or read NaN or infinity, and cannot: {_some(result.unchecked)}."
        )

    def checked(name: str, run: Run) -> Run:
        if not gaps and name in suspects:
            return run.model_copy(update={"notes": [*run.notes, note]})
        if not gaps or run.engine != "tvm":
            return run
        message = (
            f"TVM's fp32 build differs from onnxruntime at {gaps[0].layer}, before any quantization: "
            f"{describe(gaps[0])}. This run's figures include that fault. `quantscope bisect` finds its cause."
        )
        fix = None if study.config.schemes[name].compile else {"engine": "onnxruntime"}
        finding = Finding(kind="compiler_mismatch", severity="error", layer=gaps[0].layer, message=message, fix=fix)
        return run.model_copy(update={"findings": [finding, *run.findings]})

    return {name: checked(name, run) for name, run in runs.items()}
