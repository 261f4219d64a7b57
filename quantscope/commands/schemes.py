"""Runs a config's schemes, or takes their results from the cache."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from quantscope.commands.experiment import Experiment
from quantscope.compare.along_time import time_rows
from quantscope.compare.baseline import Baseline
from quantscope.compare.baseline_outputs import BaselineOutputs
from quantscope.compare.batches import is_tiny
from quantscope.compare.measure import Measurer
from quantscope.compare.plots import plot_arrays
from quantscope.compare.scheme_run import EngineFacts, describe_scheme
from quantscope.config.root import BASELINE
from quantscope.config.scheme import Scheme
from quantscope.core import Array, Sample
from quantscope.engines.base import SchemeRunner
from quantscope.findings.diagnose import find_faults
from quantscope.findings.evaluation import Evaluation
from quantscope.findings.scheme_evidence import MeasuredScheme
from quantscope.findings.uneven import uneven_findings
from quantscope.metrics import Scorer
from quantscope.metrics.paired import Paired
from quantscope.quant import Plan, SchemePlanner, plan_schemes
from quantscope.quant.encodings_file import describe_plan
from quantscope.report.save import RunLog
from quantscope.results import Finding, Run
from quantscope.runtime.cache import Cache
from quantscope.runtime.cache_entry import CacheEntry
from quantscope.runtime.plugins import OWN_ENGINES
from quantscope.vendors.native.writer import save_inputs

_MOST_WEIGHT_BYTES = 10**9


@dataclass(frozen=True)
class BaselineResult:
    """The baseline's own figures. On the `undefined` samples its outputs hold NaN. `details` are for `details.npz`."""

    metrics: dict[str, float | None]
    near_chance: str | None
    undefined: list[str]
    details: dict[str, Array]


@dataclass(frozen=True)
class SchemeResult:
    """All that is cached of a scheme's run. `encodings` is its part of `encodings.json`."""

    run: Run
    details: dict[str, Array]
    encodings: dict[str, Any]


def run_schemes(
    experiment: Experiment, scorer: Scorer, traces: Path | None, log: RunLog, progress: bool
) -> tuple[BaselineResult, dict[str, SchemeResult], dict[str, Plan]]:
    """The plans are those that had to be made: of schemes that were not in the cache, or that a device needs."""
    config, keys = experiment.config, experiment.cache_keys
    places = {name: keys.scheme(scheme).given(name) for name, scheme in config.schemes.items()}
    for name, scheme in config.schemes.items():
        if (scheme.engine or config.engine) not in ("auto", *OWN_ENGINES):  # what a plugin depends on is not known
            places[name] = CacheEntry()
    results = {name: None if traces else place.load() for name, place in places.items()}
    missing = [name for name, result in results.items() if result is None]
    if progress and len(missing) < len(results):
        print(f"From the cache: {', '.join(name for name in results if name not in missing)}", file=sys.stderr)
    wanted = {*missing, *(trace.expect for trace in config.traces.values())}
    wanted.update(name for device in config.devices.values() for name in (device.scheme, device.expect))
    schemes = {name: scheme for name, scheme in config.schemes.items() if name in wanted}
    plans, planner = experiment.planned(schemes, progress)
    log.lap("calibrate")

    baseline = keys.baseline.load()
    passes = _passes(experiment, missing, traces) if missing or traces or baseline is None else []
    with _place_for_outputs(experiment, passes) as outputs:
        for group in passes:
            checkpoints = keys.baseline.given("unfinished", [places[name].key for name in group])
            for name in group:
                checkpoints = checkpoints.requiring(*places[name].conditions) if places[name] else CacheEntry()
            due = {name: plans[name] for name in group}
            baseline, measured = measure_schemes(
                experiment, due, planner, scorer, traces, checkpoints, outputs, progress
            )
            if missing or scorer.metrics:  # otherwise there was no pass
                keys.baseline.save(baseline)
            for name, result in measured.items():
                places[name].save(result)
            results |= measured
    keys.tidy()
    return baseline, {name: result for name, result in results.items() if result}, plans


def _passes(experiment: Experiment, names: list[str], traces: Path | None) -> list[list[str]]:
    """The schemes of each pass over the data. Each engine holds the weights, so a large model's take turns."""
    weights = experiment.network.graph.constant_bytes
    return [[name] for name in names] if weights * len(names) > _MOST_WEIGHT_BYTES and not traces else [names]


@contextmanager
def _place_for_outputs(experiment: Experiment, passes: list[list[str]]) -> Iterator[CacheEntry]:
    """Where the baseline's outputs are kept. Schemes that take turns share them even without the cache."""
    if not any(passes) or is_tiny(experiment.network):  # which runs in less time than the cache takes
        yield CacheEntry()
    elif experiment.cache_keys.baseline_outputs or len(passes) == 1:
        yield experiment.cache_keys.baseline_outputs
    else:
        with TemporaryDirectory(prefix="quantscope-") as folder:
            yield CacheEntry(Cache(Path(folder)))


def measure_schemes(
    experiment: Experiment,
    plans: Mapping[str, Plan],
    planner: SchemePlanner,
    scorer: Scorer,
    traces: Path | None,
    checkpoints: CacheEntry,
    kept_outputs: CacheEntry,
    progress: bool,
) -> tuple[BaselineResult, dict[str, SchemeResult]]:
    config, samples, network = experiment.config, experiment.splits.eval, experiment.network
    sampling = experiment.sampling
    counted = int(sampling.counted.sum())
    output_bytes = sum(
        math.prod(network.shapes[name]) * network.dtypes[name].itemsize for name in network.graph.outputs
    )
    outputs, prepared = BaselineOutputs(kept_outputs, output_bytes * len(samples)), experiment.prepared(samples)
    with ExitStack() as stack:
        baseline = stack.enter_context(closing(experiment.loaded.baseline()))
        layers = tuple(name for name in network.layer_of if name in baseline.names)
        runners = {
            name: stack.enter_context(
                closing(SchemeRunner(name, plan, experiment.open_engine(name, plan), layers, layers))
            )
            for name, plan in plans.items()
        }
        measurer = Measurer(
            baseline,
            runners,
            scorer,
            config.compare,
            traces=traces,
            counted=counted,
            portable=True,
            in_turns=is_tiny(network) and samples.reader.cheap,
        )
        measured = measurer.measure(prepared, progress, checkpoints, outputs)
        engines = {
            name: EngineFacts.of(
                runner, *experiment.engines.chosen(config.schemes[name]), network.state.first(prepared[0]).inputs
            )
            for name, runner in runners.items()
        }
    if traces:
        for position in range(len(experiment.compared)):
            save_inputs(traces / BASELINE / "inputs", samples[position])

    results, records = {}, measured.records[BASELINE]
    near_chance = scorer.near_chance(records)
    for name, plan in plans.items():
        statistics = measured.statistics[name]
        metrics = scorer.summarize(measured.records[name], records, seed=config.seed, sampling=sampling)
        evaluation = Evaluation(statistics, metrics, {} if near_chance else scorer.metrics)
        findings = _findings(experiment, name, plan, planner, evaluation, baseline, scorer, progress)
        paired = Paired(measured.records[name], records, sampling)
        findings += uneven_findings(network, statistics, scorer, paired, samples, config.seed)
        details = measured.details(name, scorer) | plot_arrays(name, statistics.plots, statistics.layers)
        run = describe_scheme(plan, engines[name], statistics, metrics, findings, measured.basis(name, sampling))
        run = run.model_copy(update={"along_time": time_rows(statistics.along_time, network.state)})
        results[name] = SchemeResult(run, details, describe_plan(plan))
    details = measured.details(BASELINE, scorer)
    return BaselineResult(scorer.values(records), near_chance, measured.undefined, details), results


def _findings(
    experiment: Experiment,
    name: str,
    plan: Plan,
    planner: SchemePlanner,
    run: Evaluation,
    baseline: Baseline,
    scorer: Scorer,
    progress: bool,
) -> list[Finding]:
    config, own, sampling = experiment.config, experiment.config.schemes[name], experiment.sampling
    samples, compared = experiment.prepared(experiment.splits.eval), len(experiment.compared)

    def replan(scheme: Scheme) -> Plan:
        return planner.plan(experiment.resolve(name, scheme))

    def calibrated_on(others: Sequence[Sample]) -> Plan:
        return plan_schemes(experiment.network, experiment.target, {name: experiment.resolve(name, own)}, others)[name]

    def evaluate(scheme: Scheme, fixed: Plan, layers: Sequence[str]) -> Evaluation:
        with closing(SchemeRunner(name, fixed, experiment.engines.open(scheme, fixed), tuple(layers), ())) as runner:
            counted = int(sampling.counted.sum())
            measurer = Measurer(baseline, {name: runner}, scorer, config.compare, counted=counted, portable=True)
            measured = measurer.measure(samples, progress)
        metrics = scorer.summarize(
            measured.records[name], measured.records[BASELINE], seed=config.seed, sampling=sampling
        )
        return Evaluation(measured.statistics[name], metrics, run.scored)

    with closing(baseline):
        return find_faults(
            MeasuredScheme(
                own, plan, run, baseline, samples, compared, replan, evaluate, experiment.calibration, calibrated_on
            )
        )
