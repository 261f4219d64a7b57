"""`quantscope eval`: every scheme against the baseline."""

import logging
from contextlib import closing
from pathlib import Path

import numpy as np

from quantscope.core.config.root import BASELINE, Config
from quantscope.core.results.report import Baseline, Report, Run, SampleCounts
from quantscope.metrics import Scorer
from quantscope.pipeline.dossier import open_dossier
from quantscope.pipeline.importer_check import with_importer_check
from quantscope.pipeline.schemes import BaselineResult, run_schemes
from quantscope.pipeline.study import Study, open_study
from quantscope.quant.encodings_file import encodings_json
from quantscope.report.folder import is_saved_trace, staged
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
        dossier = open_dossier(study, scorer, output, config_file)
        log.lap("load")
        traces = folder / "traces" if folder and config.save_traces else None
        baseline, schemes, plans = run_schemes(study, scorer, traces, log, progress)
        runs = {name: scheme.run for name, scheme in schemes.items()}
        datasets = dict.fromkeys(schemes, study.splits.eval)
        details = {"samples": np.asarray(study.splits.eval.indices), **baseline.details}
        for scheme in schemes.values():
            details |= scheme.details
        if config.traces:
            traced = run_devices(study, devices, plans, folder, progress)
            runs, details, datasets = runs | traced.runs, details | traced.details, datasets | traced.datasets
        runs = with_importer_check(study, runs)
        log.lap("measure")
        encodings = encodings_json({name: scheme.encodings for name, scheme in schemes.items()}) if schemes else None
        result = dossier.conclude(_assemble(study, runs, baseline), details, datasets, encodings)
        if folder:
            dossier.save(folder, result, encodings, log)
    if output and (stale := [path.name for path in sorted(output.glob("traces/*")) if _is_left_over(path, folders)]):
        logging.getLogger("quantscope").warning("Note: traces/ still holds %s from an earlier run.", ", ".join(stale))
    return result.report


def _is_left_over(folder: Path, written: list[str]) -> bool:
    return f"traces/{folder.name}" not in written and is_saved_trace(folder)


def _try_metrics(study: Study, scorer: Scorer) -> None:
    """Score one sample, so that a wrong hook or label shows before the long work."""
    if study.config.metrics or study.config.postprocess:
        sample = study.prepared(study.splits.eval)[0]
        with closing(study.subject.baseline()) as baseline:
            scorer.check(sample.without_repeats(baseline.run(sample, traced=False)), sample)


def _assemble(study: Study, runs: dict[str, Run], baseline: BaselineResult) -> Report:
    evaluated, near_chance = len(study.splits.eval), baseline.near_chance
    warnings = [*filter(None, [near_chance]), *study.subject.warnings, *study.splits.warnings]
    if baseline.undefined:
        warnings.append(
            f"The baseline's own outputs hold NaN on {len(baseline.undefined)} sample(s), first on "
            f"{baseline.undefined[0]}. Those values are left out of every figure; check the model and the data."
        )
    return Report(
        warnings=warnings,
        samples=SampleCounts(
            calibration=len(study.calibration),
            compared=len(study.compared),
            evaluated=evaluated,
        ),
        baseline=Baseline(
            metrics=baseline.metrics, is_fp32=study.subject.baseline_is_fp32, near_chance=bool(near_chance)
        ),
        runs=runs,
        config=study.config.model_dump(mode="json", exclude={"output", "cache"}),
    )
