"""`quantscope eval`: every scheme against the baseline."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from quantscope.commands.experiment import Experiment, open_experiment
from quantscope.commands.origin import ResultOrigin
from quantscope.commands.schemes import BaselineResult, run_schemes
from quantscope.compare.sequences import baseline_outputs
from quantscope.config.overrides import SettingChange
from quantscope.config.root import BASELINE, Config
from quantscope.core import Array
from quantscope.data import Dataset
from quantscope.device.live.files import device_files
from quantscope.engines.choice import start_early
from quantscope.findings.importer import with_importer_check
from quantscope.metrics import Scorer
from quantscope.quant.encodings_file import encodings_json
from quantscope.report.flips import with_shifts
from quantscope.report.folder import is_saved_trace, staged
from quantscope.report.result import SavedResult
from quantscope.report.save import RunLog, write_result, write_text
from quantscope.report.wiring import Wiring
from quantscope.results.files import ENCODINGS_FILE
from quantscope.results.report import BaselineSummary, Report, Run, SampleCounts
from quantscope.signoff.outline import Outline
from quantscope.signoff.provenance import Provenance
from quantscope.signoff.verdict import check_signoff, sign_off


def run_evaluation(
    config: Config,
    output: Path | None,
    progress: bool,
    config_file: Path | None = None,
    overrides: Sequence[SettingChange] = (),
    resume: bool = False,
) -> Report:
    log = RunLog()
    folders = [f"traces/{name}" for name in (BASELINE, *config.schemes)] if config.save_traces else []
    folders += [f"reproducers/{name}" for name in (*config.traces, *config.devices)]
    if config.save_traces and output is None:
        logging.getLogger("quantscope").warning("Note: `save_traces` saves nothing without a folder. Pass `output`.")
    with staged(output, folders) as folder:
        start_early(config.engine, config.schemes.values())
        experiment = open_experiment(config, as_evidence=True)
        if config.traces:
            from quantscope.commands.traces import run_traces
            from quantscope.device.traces import open_traces

            opened = open_traces(
                config.traces,
                experiment.loaded,
                config.metrics,
                config.postprocess,
                experiment.used_for,
                lambda name: experiment.plan_for_no_engine(name, config.schemes[name], progress),
            )
        scorer = Scorer(config.metrics, config.postprocess, experiment.splits.eval, experiment.network.scored_outputs)
        _try_metrics(experiment, scorer)
        outline = Outline.of(experiment.network)
        if config.signoff:
            samplings = [experiment.sampling, *(opened[name].sampling for name in config.traces)]
            grouped = any(len(one.groups) for one in samplings)
            check_signoff(config.signoff, [*config.schemes, *config.traces, *config.devices], outline, scorer, grouped)
        provenance = Provenance(
            config, _opened_files(experiment), experiment.cache_keys.hashes, output, config_file, overrides
        )
        log.lap("load")
        traces = folder / "traces" if folder and config.save_traces else None
        baseline, schemes, plans = run_schemes(experiment, scorer, traces, log, progress)
        runs = {name: scheme.run for name, scheme in schemes.items()}
        datasets = dict.fromkeys(schemes, experiment.splits.eval)
        details = {
            "samples": np.asarray(experiment.splits.eval.indices),
            **experiment.sampling.to_arrays(),
            **_fed(experiment.splits.eval, "fed"),
            **baseline.details,
        }
        for scheme in schemes.values():
            details |= scheme.details
        for name, run, arrays in run_traces(experiment, opened, plans, folder, progress) if config.traces else ():
            runs[name], datasets[name] = run, opened[name].dataset
            details |= arrays | _fed(datasets[name], f"{name}/fed")
        for name in config.devices:
            from quantscope.commands.devices import run_device

            runs[name], arrays = run_device(experiment, name, scorer, plans, runs, folder, resume, progress)
            datasets[name] = experiment.splits.eval
            details |= arrays
        runs = with_importer_check(runs, config.schemes, experiment.network, experiment.target, experiment.compared)
        log.lap("measure")
        encodings = encodings_json({name: scheme.encodings for name, scheme in schemes.items()}) if schemes else None
        details |= Wiring.of(experiment.network, experiment.target).to_arrays()
        runs, details = with_shifts(runs, details | outline.to_arrays(), datasets, scorer, config.thumbnails)
        report = provenance.added_to(_assemble(experiment, runs, baseline, scorer), experiment.target, encodings)
        if config.signoff:
            report = sign_off(report, details, config.signoff, scorer, config.seed)
        checksums = provenance.checksums()
        log.lap("judge")
        result = SavedResult(report, details, checksums, log.facts())
        if folder:
            if encodings is not None:
                write_text(folder / ENCODINGS_FILE, encodings)
            result = result.with_sensitivity_and_tuning(output or folder)
            write_result(folder, result)
    if output and (stale := [path.name for path in sorted(output.glob("traces/*")) if _is_left_over(path, folders)]):
        logging.getLogger("quantscope").warning("Note: traces/ still holds %s from an earlier run.", ", ".join(stale))
    return ResultOrigin(result, None if encodings is None else encodings.encode(), config).report()


def _opened_files(experiment: Experiment) -> dict[str, Sequence[Path]]:
    """The files behind the models, the data and the encodings, by role."""
    calibration, schemes = experiment.splits.calibration, experiment.config.schemes
    return {
        "model": experiment.loaded.model.files,
        "baseline": experiment.loaded.reference_files,
        "data.eval": experiment.splits.eval.files(),
        "data.calibration": [] if calibration is None else calibration.files(),
        **{f"schemes.{name}.encodings": experiment.cache_keys.encodings_files(one) for name, one in schemes.items()},
        **{f"devices.{name}.model": device_files(one) for name, one in experiment.config.devices.items()},
    }


def _fed(dataset: Dataset, key: str) -> dict[str, Array]:
    """Code in memory has no hash, so only its results can tell later whether a sample is the same."""
    hashes = dataset.fed_hashes()
    return {} if hashes is None else {key: np.array(hashes, "S16")}


def _is_left_over(folder: Path, written: list[str]) -> bool:
    return f"traces/{folder.name}" not in written and is_saved_trace(folder)


def _try_metrics(experiment: Experiment, scorer: Scorer) -> None:
    """Score one sample, so that a wrong hook or label shows before the long work."""
    if experiment.config.metrics or experiment.config.postprocess:
        sample = experiment.prepared(experiment.splits.eval)[0]
        with closing(experiment.loaded.baseline()) as baseline:
            scorer.check(sample.without_repeats(baseline_outputs(baseline, sample)), sample)


def _assemble(experiment: Experiment, runs: dict[str, Run], baseline: BaselineResult, scorer: Scorer) -> Report:
    evaluated, near_chance = len(experiment.splits.eval), baseline.near_chance
    warnings = [*filter(None, [near_chance]), *experiment.loaded.warnings, *experiment.splits.warnings]
    warnings += experiment.loaded.cut_warnings
    warnings += [
        f"The metric {name} has no `direction`, and is shown as if higher were better."
        for name, metric in scorer.metrics.items()
        if not metric.states_direction
    ]
    if baseline.undefined:
        warnings.append(
            f"The baseline's own outputs hold NaN or infinity on {len(baseline.undefined)} sample(s), first on "
            f"{baseline.undefined[0]}. Those values are left out of every figure; check the model and the data."
        )
    if experiment.config.signoff is None and "signoff" in experiment.config.model_fields_set:
        warnings.append("The `signoff` section is empty, so nothing was judged. Add `rules` to it, or remove it.")
    return Report(
        warnings=warnings,
        samples=SampleCounts(
            calibration=len(experiment.calibration),
            compared=min(len(experiment.compared), int(experiment.sampling.counted.sum())),
            evaluated=evaluated,
        ),
        baseline=BaselineSummary(
            metrics=baseline.metrics,
            is_fp32=experiment.loaded.baseline_is_fp32,
            near_chance=bool(near_chance),
            is_quantized=bool(experiment.loaded.model.recorded) and experiment.loaded.reference is None,
        ),
        runs=runs,
        config=experiment.config.model_dump(mode="json", exclude={"output", "cache"}),
    )
