"""Computes one sample's tensors again, from inputs that are shown to be those of a result."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quantscope.commands.experiment import Experiment, open_experiment
from quantscope.compare.baseline import Baseline
from quantscope.config.root import Config, load_config
from quantscope.core import Array, Frame, InputError, Runner, Sample
from quantscope.data import Dataset
from quantscope.data.dataset import content_hash
from quantscope.device.diagnosis.diagnosis import diagnose
from quantscope.device.diagnosis.view import DeviceView
from quantscope.device.traces import TraceRunner, baseline_for, open_traces
from quantscope.engines.base import SchemeRunner
from quantscope.quant import Plan
from quantscope.report.result import SavedResult
from quantscope.results.origin import LayerTensors
from quantscope.runtime.files import FileHashes
from quantscope.runtime.hooks import hook_scope
from quantscope.signoff.checksums import Checksums
from quantscope.signoff.provenance import object_digests

_AGAIN = "so its tensors would not be those behind this report. Evaluate again."


class _BothSides(NamedTuple):
    """The baseline's tensors and a run's, on a sample or on one step of a sequence."""

    baseline: dict[str, Array]
    run: Frame


class TensorReader:
    """The tensors of a result's runs. It keeps the opened inputs, the plans, and the last sample's tensors."""

    def __init__(self, result: SavedResult, config: Config | None) -> None:
        self._result, self._given = result, config
        self._hashes = FileHashes()
        self._experiment: Experiment | None = None
        self._plans: dict[str, Plan] = {}
        self._traces: dict[str, tuple[Dataset, DeviceView]] = {}
        self._last: tuple[tuple[str, int], list[_BothSides]] | None = None

    @hook_scope()
    def tensors(self, run: str, tensor: str, index: int) -> LayerTensors:
        own = self._result.report.runs[run]
        if own.source == "device":
            raise InputError(
                f"{run} is a live device, whose tensors are not kept. Ask for a scheme's, or give its dump as a trace."
            )
        if own.trace and own.trace.reference:
            raise InputError(
                f"{run} is compared with the trace {own.trace.reference}, not with the baseline. "
                "Evaluate it without `reference` to get its tensors."
            )
        experiment = self._opened()
        dataset, prefix = (self._trace(experiment, run)[0], f"{run}/") if own.trace else (experiment.splits.eval, "")
        sample = self._sample(dataset, prefix, index)
        if self._last is None or self._last[0] != (run, index):
            sample = replace(sample, inputs=experiment.loaded.model.prepare(sample.inputs))
            self._last = (run, index), self._steps(experiment, run, sample)
        steps = self._last[1]
        sides = [one.baseline[tensor] for one in steps], [one.run.tensors[tensor].dequantize() for one in steps]
        return LayerTensors(*(np.stack(side) if sample.steps else np.array(side[0]) for side in sides))

    @cached_property
    def _config(self) -> Config:
        report = self._result.report
        if self._given is None and report.evidence and (held := report.evidence.in_memory):
            raise InputError(
                f"{held[0].role} was {held[0].name}, which a saved result does not keep. "
                "Ask the report that `evaluate` returns for its tensors."
            )
        return self._given or load_config(report.config)

    def _opened(self) -> Experiment:
        """The hashes come first, so that no hook runs that has changed."""
        config = self._config
        if self._experiment is None or not self._hashes.unchanged():
            self._hashes, self._experiment, self._last = FileHashes(), None, None
            if changed := next(self._changed_inputs(config), None):
                raise InputError(f"{changed} has changed since the evaluation, {_AGAIN}")
            self._experiment = open_experiment(config, as_evidence=True, hashes=self._hashes)
        return self._experiment

    def _changed_inputs(self, config: Config) -> Iterator[str]:
        evidence, checksums = self._result.report.evidence, self._result.checksums or Checksums()
        if evidence is None:
            raise InputError("This result records no hashes of its inputs. Evaluate again.")
        for digest in (*evidence.inputs, *checksums.indirect_inputs):
            listing = {"": digest.sha256} if digest.files is None else checksums.listings.get(digest.sha256)
            if listing is None:
                raise InputError("The result's checksums.json, which lists its files, is missing. Evaluate again.")
            for name, sha256 in listing.items():
                if not (path := Path(digest.path) / name).is_file() or self._hashes[path] != sha256:
                    yield f"{path} ({digest.role})"
        now = object_digests(config, self._hashes)
        yield from (f"{one.name} ({one.role})" for one in evidence.in_memory if one not in now)

    def _sample(self, dataset: Dataset, prefix: str, index: int) -> Sample:
        details = self._result.details
        if not np.array_equal(details.get(f"{prefix}samples", ()), dataset.indices):
            raise InputError(f"{dataset.reader.origin} has other samples than in the evaluation, {_AGAIN}")
        if not 0 <= index < len(dataset.reader):
            raise InputError(f"There is no sample {index}. {dataset.reader.origin} has 0 to {len(dataset.reader) - 1}.")
        sample = replace(dataset, indices=(index,))[0]
        if (fed := details.get(f"{prefix}fed")) is not None:
            # One that was not evaluated has no hash, but the first shows whether the code has changed.
            position = dataset.indices.index(index) if index in dataset.indices else 0
            now = sample if dataset.indices[position] == index else dataset[position]
            if np.array(content_hash(now), fed.dtype) != fed[position]:
                raise InputError(f"Sample {now.id} has changed since the evaluation, or differs at each read, {_AGAIN}")
        elif dataset.source.hooks and content_hash(replace(dataset, indices=(index,))[0]) != content_hash(sample):
            raise InputError(f"A hook gives another sample {sample.id} at each read. Take its randomness out.")
        return sample

    def _plan(self, experiment: Experiment, scheme: str) -> Plan:
        if scheme not in self._plans:
            plan = experiment.plans({scheme: experiment.config.schemes[scheme]})[scheme]
            if plan.hash != self._result.report.runs[scheme].plan_hash:
                raise InputError(
                    f"Scheme {scheme} now gives another plan. The calibration data, a hook or quantscope's version has "
                    f"changed, {_AGAIN}"
                )
            self._plans[scheme] = plan
        return self._plans[scheme]

    def _trace(self, experiment: Experiment, name: str) -> tuple[Dataset, DeviceView]:
        if name not in self._traces:
            config, plan_of = experiment.config, partial(self._plan, experiment)
            sources = {name: config.traces[name]}
            trace = open_traces(sources, experiment.loaded, config.metrics, config.postprocess, lambda _: [], plan_of)[
                name
            ]
            compared = range(config.compare.samples_of(len(trace.dataset)))
            plan = plan_of(trace.expect) if trace.expect else None
            self._traces[name] = trace.dataset, diagnose(trace.matched, compared, experiment.target, plan).view
        return self._traces[name]

    def _steps(self, experiment: Experiment, run: str, sample: Sample) -> list[_BothSides]:
        if run in self._traces:
            view = self._traces[run][1]
            with closing(baseline_for(view.matched, experiment.loaded)) as baseline:
                return _side_by_side(baseline, TraceRunner(view, baseline, lambda one: one.index), sample)
        plan = self._plan(experiment, run)
        with closing(experiment.loaded.baseline()) as baseline:
            layers = tuple(name for name in experiment.network.layer_of if name in baseline.names)
            with closing(SchemeRunner(run, plan, experiment.open_engine(run, plan), layers, ())) as runner:
                return _side_by_side(baseline, runner, sample)


def _side_by_side(baseline: Baseline, runner: Runner, sample: Sample) -> list[_BothSides]:
    frames = baseline.model.state.frames(sample, partial(runner.run, all_layers=True))
    steps = zip(baseline.steps(sample, all_layers=True), frames, strict=True)
    return [_BothSides(values, frame) for (_, values), (_, frame) in steps]
