"""Runs a config's live devices: the whole evaluation set for outputs and metrics, the compared samples as a trace."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from quantscope.commands.experiment import Experiment
from quantscope.commands.export import export_request
from quantscope.commands.traces import describe_run, measure_with_expected
from quantscope.compare.along_time import time_rows
from quantscope.compare.baseline import Baseline
from quantscope.compare.baseline_outputs import BaselineOutputs
from quantscope.compare.measure import Measurer
from quantscope.config.devices import DeviceSource
from quantscope.core import Array, InputError
from quantscope.device.diagnosis.diagnosis import diagnose
from quantscope.device.live.files import device_files
from quantscope.device.live.journal import Journal
from quantscope.device.live.process import RunnerChannel, RunnerProcess, RunnerThread
from quantscope.device.live.recording import Recording
from quantscope.device.live.run import as_device_run
from quantscope.device.live.taps import TracedSteps, as_trace, changed_outputs, trace_map
from quantscope.device.matching.matched import MatchedTrace
from quantscope.device.traces import OpenedTrace, trace_details
from quantscope.metrics import Scorer
from quantscope.quant import Plan
from quantscope.results import Run
from quantscope.results.trace import DeviceSummary
from quantscope.runtime.cache import Cache
from quantscope.runtime.cache_entry import code_version, fingerprint
from quantscope.runtime.in_memory import InMemory
from quantscope.vendors.exporters import exporters


def run_device(
    experiment: Experiment,
    name: str,
    scorer: Scorer,
    plans: Mapping[str, Plan],
    runs: Mapping[str, Run],
    folder: Path | None,
    resume: bool,
    progress: bool,
) -> tuple[Run, dict[str, Array]]:
    """Its run, and its part of `details.npz`. `runs` are the schemes'."""
    config, source, dataset = experiment.config, experiment.config.devices[name], experiment.splits.eval
    sampling, samples = experiment.sampling, experiment.prepared(dataset)
    counted = int(sampling.counted.sum())
    compared, plan = config.compare.samples_of(counted), plans.get(source.expected or "")
    with _recording(experiment, name, plans, compared, resume, progress) as (recording, process, baseline, notes):
        first = dataset.take(compared)
        steps = TracedSteps(recording, experiment.prepared(first), bool(experiment.network.state))
        trace = as_trace(recording, steps, _runner_name(source), process.opened.in_order)
        matched = MatchedTrace(experiment.network, trace, steps.samples, trace_map(recording, source.map))
        if experiment.network.state:
            notes.append("One step of each compared sequence was checked for faults. The figures cover all steps.")
        no_metrics = Scorer((), None, first, experiment.network.graph.outputs)
        opened = OpenedTrace(
            first, matched, no_metrics, notes, sampling, source.expected, position_of=steps.position_of
        )
        diagnosis = diagnose(matched, range(compared), experiment.target, plan)
        layers = measure_with_expected(experiment, name, opened, diagnosis, None, plans, progress=False)
        changed = changed_outputs(recording, baseline)

        measurer = Measurer(baseline, {name: recording}, scorer, config.compare, counted=counted)
        # The schemes' pass may have kept the baseline's outputs. Keeping them here would only slow the device down.
        kept = BaselineOutputs(experiment.cache_keys.baseline_outputs, total_bytes=sys.maxsize)
        measured = measurer.measure(samples, progress=False, outputs=kept)
        own, tapped = measured.statistics[name], layers.statistics[name]
        own = replace(own, layers=tapped.layers, local=tapped.local, plots=tapped.plots, profiles=tapped.profiles)
        measured.statistics = layers.statistics | {name: own}
        opened = replace(opened, dataset=dataset, scorer=scorer)
        traced = describe_run(
            experiment, name, opened, diagnosis, None, measured, folder, runs.get(source.expected or "")
        )
    summary = DeviceSummary(
        runner=_runner_name(source),
        runtime=process.opened.runtime,
        samples=len(dataset),
        reused=len(recording.reused),
        cpu_nodes=list(recording.cpu_nodes),
        changed_by_taps=changed,
    )
    run = as_device_run(traced, summary, recording.matches, recording.closing_fault)
    run = run.model_copy(update={"along_time": time_rows(own.along_time, experiment.network.state)})
    return run, trace_details(name, opened, measured)


def _runner_name(source: DeviceSource) -> str:
    return Path(source.runner).name


@contextmanager
def _recording(
    experiment: Experiment, name: str, plans: Mapping[str, Plan], compared: int, resume: bool, progress: bool
) -> Iterator[tuple[Recording, RunnerChannel, Baseline, list[str]]]:
    """With the warnings of the export, where the device runs one. A failure says how to go on."""
    source, recording, path = experiment.config.devices[name], None, None
    try:
        with ExitStack() as stack:
            model, warnings = source.model, []
            if source.scheme:
                folder = Path(stack.enter_context(TemporaryDirectory(prefix="quantscope-")))
                experiment.scheme_without_passes(source.scheme, f"devices.{name}")
                written = exporters()["qdq"](
                    export_request(experiment, source.scheme, plans[source.scheme], False, folder)
                )
                model, warnings = folder / written.files[0], written.warnings
            elif isinstance(model, InMemory):  # a runner takes a file
                file = Path(stack.enter_context(TemporaryDirectory(prefix="quantscope-"))) / "model.onnx"
                file.write_bytes(model.model_bytes())
                model = file
            assert isinstance(model, Path)
            process = (RunnerThread if isinstance(source.runner, InMemory) else RunnerProcess)(source, model)
            stack.callback(process.release)
            path = _journal_path(experiment, name, plans, process)
            journal = stack.enter_context(closing(Journal(path, resume)))
            if resume and not journal.earlier:
                logging.getLogger("quantscope").warning(
                    "Note: device %s has no earlier results with these settings, so it starts anew.",
                    name,
                )
            baseline = stack.enter_context(closing(experiment.loaded.baseline()))
            samples = experiment.prepared(experiment.splits.eval)
            recording = Recording(source, process, journal, baseline, samples, compared if source.layers else 0)
            with recording.running(f"device {name}" if progress else None):
                yield recording, process, baseline, warnings
    except InputError as error:
        kept = recording.count if recording and path else 0
        advice = f" Its results on {kept:,} sample(s) are kept: to go on from there, pass --resume." if kept else ""
        raise InputError(f"Device {name}: {error}{advice}") from error


def _journal_path(experiment: Experiment, name: str, plans: Mapping[str, Plan], process: RunnerChannel) -> Path | None:
    """Named by all that is known to decide the answers. Firmware is not, which is why none is reused unasked."""
    source, cache, hashes = experiment.config.devices[name], Cache.named("devices"), experiment.cache_keys.hashes
    held = [hashes.of_object(one) for one in (source.runner, source.model) if isinstance(one, InMemory)]
    if not experiment.config.cache or None in held:
        return None
    model = plans[source.scheme].hash if source.scheme else [*held, *(hashes[file] for file in device_files(source))]
    settings = source.model_dump_json(include={"runner", "options", "map"})
    cache.drop_unused()
    opened = process.opened
    return cache.folder / fingerprint(code_version(), name, settings, model, opened.runtime, opened.imported)
