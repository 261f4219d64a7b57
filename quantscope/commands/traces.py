"""Runs a config's traces: each is diagnosed, then measured as any run is."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from quantscope.commands.experiment import Experiment
from quantscope.config.root import BASELINE
from quantscope.core import Array
from quantscope.device.diagnosis.diagnosis import diagnose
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
        diagnosis, reference, expected = diagnoses[name], diagnoses.get(trace.reference or ""), None
        with naming(name), ExitStack() as stack:
            if scheme := trace.expect:
                expected = plans[scheme], stack.enter_context(closing(experiment.open_engine(scheme, plans[scheme])))
            measured = measure_trace(
                name, trace, diagnosis, reference, expected, experiment.loaded, config.compare, progress
            )
            paired = Paired(measured.records[name], measured.records[BASELINE], trace.sampling)
            statistics = measured.statistics[name]
            uneven = uneven_findings(experiment.network, statistics, trace.scorer, paired, trace.dataset, config.seed)
            run = describe_trace(name, trace, diagnosis, reference, measured, config.seed, folder, uneven)
        yield name, run, trace_details(name, trace, measured)
