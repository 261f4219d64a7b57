"""`quantscope tune`: the cheapest settings that reach the goal, found without the evaluation set."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from quantscope.commands.experiment import Experiment, open_experiment
from quantscope.commands.schemes import measure_schemes
from quantscope.config.data import Source
from quantscope.config.root import Compare, Config, TuneGoal
from quantscope.config.scheme import Scheme
from quantscope.core import InputError, Precision
from quantscope.data import Dataset, Splits, open_splits
from quantscope.data.sampling import Sampling
from quantscope.metrics import Scorer
from quantscope.metrics.scoreboard import Scoreboard
from quantscope.quant import SchemePlanner
from quantscope.report.folder import staged
from quantscope.report.save import write_json
from quantscope.report.wording import tuning_verdict
from quantscope.results import Finding
from quantscope.results.tuning import TUNED_CONFIG_FILE, TUNING_FILE, Tuning
from quantscope.runtime.cache_entry import CacheEntry
from quantscope.signoff.metric_rules import check_metric_limit
from quantscope.tuning.config_text import config_notes, config_text
from quantscope.tuning.metric_goal import metric_named
from quantscope.tuning.search import tune
from quantscope.tuning.task import TuningTask

# For findings, the layers are compared on at most so many samples.
_MOST_COMPARED = 16


def run_tuning(config: Config, scheme_name: str | None, output: Path | None, progress: bool) -> Tuning:
    goal = config.tune
    if goal is None or goal == TuneGoal():
        raise InputError(
            "The config has no goal. Add `tune: {min_sqnr_db: 30}`, or pass --set tune.min_sqnr_db=30. Other goals "
            "are metric with max_drop or min_relative, min_channel_sqnr_db, min_agreement, max_cost and "
            "max_weight_bytes."
        )
    metric = _checked_metric(goal, config)
    with staged(output) as folder:
        experiment = open_experiment(config)
        name, scheme = experiment.scheme(scheme_name)
        _require_integers(name, experiment.resolve(name, scheme).scheme)
        experiment.engines.check(scheme)
        planner = SchemePlanner(experiment.network, experiment.target, experiment.calibration, progress)
        task = TuningTask(
            name=name,
            scheme=scheme,
            goal=goal,
            loaded=experiment.loaded,
            target=experiment.target,
            splits=_with_labels(experiment) if metric else experiment.splits,
            whole_planner=lambda one: planner.plan(experiment.resolve(name, one)),
            errors=partial(_errors, experiment, planner, name, progress),
            metric=metric,
            seed=config.seed,
            postprocess=config.postprocess,
            resolve=partial(experiment.resolve, name),
            open_engine=partial(experiment.engines.open, scheme),
            progress=progress,
        )
        result, trail = tune(task, experiment.engines.chosen(scheme)[0])
        result = result.model_copy(update={"warnings": [*result.warnings, *config_notes(config)]})
        if folder:
            text = config_text(config, name, trail, [tuning_verdict(result), result.method])
            (folder / TUNED_CONFIG_FILE).write_text(text, encoding="utf-8", newline="\n")
            write_json(folder / TUNING_FILE, result.model_dump(mode="json"))
    return result


def _require_integers(name: str, scheme: Scheme) -> None:
    if scheme.precision is None:
        raise InputError(
            f"schemes.{name} has fixed encodings, and `tune` chooses its own for a float model. Make the fp32 model "
            "the config's `model`, and start from a scheme with `precision: int8` and no `encodings`."
        )
    if not Precision.named(scheme.precision).is_integer:
        raise InputError(
            f"schemes.{name} has precision {scheme.precision}, and `tune` chooses integer settings. "
            "Start from `precision: int8`."
        )


def _checked_metric(goal: TuneGoal, config: Config) -> str | None:
    """The goal's metric, as a scorer takes it."""
    if goal.metric is None:
        return None
    entry, metric = metric_named(goal.metric, config.metrics)
    if goal.max_drop is not None:
        check_metric_limit(Scoreboard([entry]), metric.name, "max_drop", goal.max_drop, "tune")
    return entry


def _with_labels(experiment: Experiment) -> Splits:
    """Calibration data is opened without its labels, which a metric needs if that data also tunes."""
    config, splits = experiment.config, experiment.splits
    if splits.tune or not isinstance(config.data.calibration, Source):
        return splits
    data = config.data.model_copy(update={"calibration": "none", "tune": config.data.calibration})
    return replace(splits, calibration=open_splits(data, splits.eval.inputs, config.seed).tune)


def _errors(
    experiment: Experiment,
    planner: SchemePlanner,
    name: str,
    progress: bool,
    scheme: Scheme,
    samples: Dataset,
    in_own_engine: bool,
) -> list[Finding]:
    """Those that `eval` would report, if `samples` were the evaluation set."""
    config = experiment.config
    engine = experiment.engines.chosen(scheme)[0] if in_own_engine else "onnxruntime"
    scheme = scheme.model_copy(update={"engine": engine, "compile": scheme.compile if in_own_engine else None})
    compare = Compare(samples=min(config.compare.samples_of(len(samples)), _MOST_COMPARED), local=False)
    sampling = Sampling.of(samples)
    order = np.argsort(~sampling.counted, kind="stable")
    splits = replace(experiment.splits, eval=samples.select(order.tolist()), sampling=sampling.reordered(order))
    trial = replace(experiment, config=config.model_copy(update={"schemes": {name: scheme}, "compare": compare}))
    metrics = config.metrics if samples.labelled else ()
    scorer = Scorer(metrics, config.postprocess if metrics else None, samples, experiment.network.scored_outputs)
    plans = {name: planner.plan(experiment.resolve(name, scheme))}
    _, results = measure_schemes(
        replace(trial, splits=splits), plans, planner, scorer, None, CacheEntry(), CacheEntry(), progress
    )
    return [finding for finding in results[name].run.findings if finding.severity == "error"]
