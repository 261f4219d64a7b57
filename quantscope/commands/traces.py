"""Runs a config's traces: each is diagnosed, then measured as any run is."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from quantscope.commands.experiment import Experiment
from quantscope.compare.measure import Measurements
from quantscope.config.root import BASELINE
from quantscope.core import Array
from quantscope.device.diagnosis.diagnosis import Diagnosis, diagnose
from quantscope.device.run import describe_trace
from quantscope.device.traces import OpenedTrace, measure_trace, naming, trace_details
from quantscope.findings.uneven import uneven_findings
from quantscope.metrics.paired import Paired
from quantscope.quant import Plan
from quantscope.results import Run


def run_traces(
    experiment: Experiment,
    traces: Mapping[str, OpenedTrace],
    plans: Mapping[str, Plan],
    folder: Path | None,
    progress: bool,
) -> Iterator[tuple[str, Run, dict[str, Array]]]:
    """Each one's name, its run, and its part of `details.npz`."""
    config, diagnoses = experiment.config, {}
    for name, trace in traces.items():
        with naming(name):
            compared, plan = range(config.compare.samples_of(len(trace.dataset))), plans.get(trace.expect or "")
            diagnoses[name] = diagnose(trace.matched, compared, experiment.target, plan)
    for name, trace in traces.items():
        diagnosis, reference = diagnoses[name], diagnoses.get(trace.reference or "")
        with naming(name):
            measured = measure_with_expected(experiment, name, trace, diagnosis, reference, plans, progress)
            run = describe_run(experiment, name, trace, diagnosis, reference, measured, folder)
        yield name, run, trace_details(name, trace, measured)


def measure_with_expected(
    experiment: Experiment,
    name: str,
    trace: OpenedTrace,
    diagnosis: Diagnosis,
    reference: Diagnosis | None,
    plans: Mapping[str, Plan],
    progress: bool,
) -> Measurements:
    """The trace, and beside it the scheme that it should be running."""
    with ExitStack() as stack:
        expected, compare = None, experiment.config.compare
        if scheme := trace.expect:
            expected = plans[scheme], stack.enter_context(closing(experiment.open_engine(scheme, plans[scheme])))
        return measure_trace(name, trace, diagnosis, reference, expected, experiment.loaded, compare, progress)


def describe_run(
    experiment: Experiment,
    name: str,
    trace: OpenedTrace,
    diagnosis: Diagnosis,
    reference: Diagnosis | None,
    measured: Measurements,
    folder: Path | None,
    predicted: Run | None = None,
) -> Run:
    seed, statistics = experiment.config.seed, measured.statistics[name]
    paired = Paired(measured.records[name], measured.records[BASELINE], trace.sampling)
    uneven = uneven_findings(experiment.network, statistics, trace.scorer, paired, trace.dataset, seed)
    return describe_trace(name, trace, diagnosis, reference, measured, seed, folder, uneven, predicted)
