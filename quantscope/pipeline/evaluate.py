"""`quantscope eval`: every scheme against the baseline."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from quantscope.analysis.details import plot_arrays
from quantscope.analysis.rows import scheme_rows
from quantscope.core.arrays import Array
from quantscope.core.config.root import BASELINE, Config
from quantscope.core.results import Baseline, FloatNode, Report, Run, SampleCounts
from quantscope.engines.base import Engine
from quantscope.engines.choose import open_engine
from quantscope.formats.native_writer import save_inputs
from quantscope.metrics import Scorer
from quantscope.pipeline.dossier import open_dossier
from quantscope.pipeline.measure import Measurements, Measurer, compared_count, first_item
from quantscope.pipeline.study import Study, open_study
from quantscope.quant import cost
from quantscope.quant.encodings_file import encodings_json
from quantscope.quant.plan import Plan
from quantscope.report.folder import staged
from quantscope.report.save import RunLog


def run_evaluation(config: Config, output: Path | None, progress: bool, config_file: Path | None = None) -> Report:
    log = RunLog()
    folders = [f"traces/{name}" for name in (BASELINE, *config.schemes)] if config.save_traces else []
    folders += [f"reproducers/{name}" for name in config.traces]
    with staged(output, folders) as folder:
        study = open_study(config)
        if config.traces:
            from quantscope.pipeline.device import open_devices, run_devices

            devices = open_devices(study)
        scorer = Scorer(config.metrics, config.postprocess, study.splits.eval, study.network.graph.outputs)
        _try_metrics(study, scorer)
        dossier = open_dossier(config, study.target, study.subject, study.splits, scorer, output, config_file)
        log.lap("load")
        plans = study.plans(config.schemes, progress)
        log.lap("calibrate")
        traces = folder / "traces" if folder and config.save_traces else None
        runs, measured = _run_schemes(study, plans, scorer, traces, progress)
        details, datasets = _details(study, measured, scorer), dict.fromkeys(plans, study.splits.eval)
        if config.traces:
            traced = run_devices(study, devices, plans, folder, progress)
            runs, details, datasets = runs | traced.runs, details | traced.details, datasets | traced.datasets
        log.lap("measure")
        encodings = encodings_json(plans) if plans else None
        result = dossier.conclude(_assemble(study, runs, measured, scorer), details, datasets, encodings)
        if folder:
            dossier.save(folder, result, encodings, log)
    return result.report


def _try_metrics(study: Study, scorer: Scorer) -> None:
    """Score one sample, so that a wrong hook or label shows before the long work."""
    if study.config.metrics or study.config.postprocess:
        sample = study.prepared(study.splits.eval)[0]
        with closing(study.subject.baseline()) as baseline:
            scorer.check(first_item(baseline.run(sample, traced=False), sample), sample)


def _run_schemes(
    study: Study, plans: Mapping[str, Plan], scorer: Scorer, traces: Path | None, progress: bool
) -> tuple[dict[str, Run], Measurements]:
    config, samples = study.config, study.splits.eval
    with ExitStack() as stack:
        baseline = stack.enter_context(closing(study.subject.baseline()))
        engines = {
            name: stack.enter_context(closing(open_engine(study.engine_for(config.schemes[name])[0], plan)))
            for name, plan in plans.items()
        }
        measured = Measurer(baseline, plans, engines, scorer, config.compare, traces).measure(
            study.prepared(samples), progress
        )
        runs = {name: _describe(study, name, plans[name], engines[name], measured, scorer) for name in plans}
    if traces:
        for position in range(compared_count(config.compare, len(samples))):
            save_inputs(traces / BASELINE / "inputs", samples[position])
    return runs, measured


def _describe(study: Study, name: str, plan: Plan, engine: Engine, measured: Measurements, scorer: Scorer) -> Run:
    statistics = measured.statistics[name]
    layers, outputs = scheme_rows(plan, statistics, engine.arithmetic)
    return Run(
        source="scheme",
        engine=engine.name,
        engine_reason=study.engine_for(study.config.schemes[name])[1],
        plan_hash=plan.hash,
        cost=cost.relative_cost(plan),
        int8_mac_share=cost.int8_mac_share(plan),
        weight_bytes=cost.weight_bytes(plan),
        layers=layers,
        outputs=outputs,
        metrics=scorer.summarize(measured.records[name], measured.records[BASELINE], seed=study.config.seed),
        float_nodes=[FloatNode(name=node.name, op=node.kind) for node in plan.network.float_nodes],
        uncompared_layers=[layer.name for layer in plan.network.layers if layer.tensor not in statistics.layers],
        notes=list(plan.notes),
    )


def _assemble(study: Study, runs: dict[str, Run], measured: Measurements, scorer: Scorer) -> Report:
    records, evaluated = measured.records[BASELINE], len(study.splits.eval)
    near_chance = scorer.near_chance(records)
    warnings = [*filter(None, [near_chance]), *study.subject.warnings, *study.splits.warnings]
    if measured.undefined:
        warnings.append(
            f"The baseline's own outputs hold NaN on {len(measured.undefined)} sample(s), first on "
            f"{measured.undefined[0]}. Those values are left out of every figure; check the model and the data."
        )
    return Report(
        warnings=warnings,
        samples=SampleCounts(
            calibration=len(study.calibration),
            compared=compared_count(study.config.compare, evaluated),
            evaluated=evaluated,
        ),
        baseline=Baseline(
            metrics=scorer.values(records), is_fp32=study.subject.baseline_is_fp32, near_chance=bool(near_chance)
        ),
        runs=runs,
        config=study.config.model_dump(mode="json", exclude={"output"}),
    )


def _details(study: Study, measured: Measurements, scorer: Scorer) -> dict[str, Array]:
    details = {"samples": np.asarray(study.splits.eval.indices)}
    for run, records in measured.records.items():
        details |= {f"{run}/metrics/{key}": values for key, values in scorer.to_arrays(records).items()}
    for run, statistics in measured.statistics.items():
        details |= plot_arrays(run, statistics.plots, statistics.layers)
    return details
