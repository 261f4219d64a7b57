"""Compares runs of a streaming model with the baseline, step by step. Only a block of steps is held at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from quantscope.compare.baseline import Baseline
from quantscope.compare.comparison import Comparer, RunStatistics
from quantscope.compare.statistics import ErrorStatistics
from quantscope.compare.variety import SKETCHED_SAMPLES, sketch
from quantscope.core import EXACT_DB, Array, Frame, Runner, Sample, decibels
from quantscope.core.stacks import stack_frames, stack_values
from quantscope.core.state import Values, gathered
from quantscope.metrics.metric import overflowed
from quantscope.model import Network

# From the reference runner's frame, a run's frame and the baseline's tensors, what the run is compared with.
Referencing: TypeAlias = Callable[[Frame, Frame, Values], Values]


@dataclass(frozen=True)
class _TimeStep:
    """One step of the baseline and of every run, each with what it was fed. `other` is the reference runner's."""

    fed: Sample
    fp32: Values
    runs: Mapping[str, tuple[Sample, Frame]]
    other: Frame | None

    def arrays(self) -> Iterator[Array]:
        yield from self.fp32.values()
        for frame in filter(None, (self.other, *(frame for _, frame in self.runs.values()))):
            yield from (tensor.codes for tensor in frame.tensors.values())


class KeptOutputs:
    """A run's outputs over a sequence, as hooks and metrics get them. Of the state, only the last step is kept."""

    def __init__(self, network: Network, is_wanted: bool = True) -> None:
        self._results = network.state.results(network.graph.outputs)
        self._names = network.graph.outputs if is_wanted else ()
        self._blocks: dict[str, list[Array]] = defaultdict(list)

    def add(self, block: Values) -> None:
        for name in (name for name in self._names if name in block):
            if name in self._results:
                self._blocks[name].append(block[name])
            else:
                self._blocks[name] = [block[name][-1:]]

    def whole(self) -> dict[str, Array]:
        return {name: _joined(blocks) for name, blocks in self._blocks.items()}


def _joined(blocks: Sequence[Array]) -> Array:
    if len({block.shape[1:] for block in blocks}) == 1:
        return np.concatenate(blocks)
    return np.fromiter((step for block in blocks for step in block), object)


def baseline_outputs(baseline: Baseline, sample: Sample) -> dict[str, Array]:
    """As hooks and metrics get them, for any model."""
    if not (state := baseline.model.state):
        return baseline.run(sample, all_layers=False)
    kept = KeptOutputs(baseline.model)
    for block in state.blocks(values for _, values in baseline.steps(sample, all_layers=False)):
        kept.add(block)
    return kept.whole()


@dataclass
class _RunSums:
    """One run's sums over one sequence."""

    comparer: Comparer
    kept: KeptOutputs
    statistics: RunStatistics = field(default_factory=RunStatistics)
    sketches: dict[str, Array] = field(default_factory=dict)

    def add_outputs(self, frame: Frame, reference: Values, sample: Sample, done: int) -> None:
        network = self.comparer.baseline.model
        outputs = {name: frame.tensors[name].as_operand() for name in network.graph.outputs if name in frame.tensors}
        for name, values in outputs.items():
            self.comparer.add_tensor(self.statistics.outputs[name], name, frame, reference, sample)
            self.statistics.along_time[name].update(reference[name], values, done, network.mask_levels.get(name))
            self.sketches[name] = self.sketches.get(name, 0) + sketch(reference[name], values)
        self.kept.add(outputs)

    def finish(self, total: RunStatistics, index: int, position: int, counts: bool) -> None:
        own = self.statistics
        for name, sums in own.outputs.items():
            total.by_sample[name].extend(np.array([(sums.signal, sums.noise)]))
            if counts and position < SKETCHED_SAMPLES:
                total.sketches[name].extend(self.sketches[name])
        for sums in (*own.outputs.values(), *own.layers.values()):
            _as_one_sample(sums, index)
        total.merge(own if counts else RunStatistics(nonfinite=own.nonfinite, overflows=own.overflows))


def _as_one_sample(sums: ErrorStatistics, index: int) -> None:
    """They were summed with each block as a sample, and with an axis of steps."""
    sums.samples, sums.misshapen, sums.worst_sample = 1, min(sums.misshapen, 1), None
    sums.axis = None if sums.axis is None else sums.axis - 1
    if sums.signal or sums.noise:
        figure = decibels(sums.signal, sums.noise)
        sums.worst_sample = -EXACT_DB if figure is None else figure, index
    if sums.across:
        _as_one_sample(sums.across, index)


@dataclass(frozen=True, eq=False)
class SequenceComparer:
    """Takes a sequence through the baseline and any runners side by side, each with its own state."""

    baseline: Baseline
    runners: Mapping[str, Runner]
    comparers: Mapping[str, Comparer]
    reference: Runner | None
    referencing: Referencing
    keeps_outputs: bool

    def add(
        self, totals: Mapping[str, RunStatistics], sample: Sample, position: int, all_layers: bool, counts: bool
    ) -> tuple[Values, dict[str, Values], bool]:
        """Returns the baseline's outputs, each run's, and whether the baseline's hold NaN or have overflowed."""
        network, done, is_undefined = self.baseline.model, 0, False
        kept = KeptOutputs(network, self.keeps_outputs)
        sums = {run: _RunSums(self.comparers[run], KeptOutputs(network, self.keeps_outputs)) for run in self.runners}
        for block in gathered(self._steps(sample, all_layers), _TimeStep.arrays):
            fp32 = stack_values([step.fp32 for step in block])
            other = stack_frames([step.other for step in block if step.other]) if self.reference else None
            is_undefined |= any(overflowed(fp32[name]) for name in network.graph.outputs)
            kept.add(fp32)
            for run, own in sums.items():
                fed, frames = zip(*(step.runs[run] for step in block), strict=True)
                frame = stack_frames(frames)
                reference = self.referencing(other, frame, fp32) if other else fp32
                own.add_outputs(frame, reference, sample, done)
                for step, one in zip(block, frames, strict=True):
                    own.comparer.add_faults(own.statistics, one, step.fed.inputs, counts)
                if counts and all_layers:
                    steps = replace(sample, inputs=stack_values([one.inputs for one in fed]), steps=len(block))
                    own.comparer.add_layers(own.statistics, frame, reference, steps, position)
            done += len(block)
        for run, own in sums.items():
            own.finish(totals[run], sample.index, position, counts)
        return kept.whole(), {run: own.kept.whole() for run, own in sums.items()}, is_undefined

    def _steps(self, sample: Sample, all_layers: bool) -> Iterator[_TimeStep]:
        def frames(runner: Runner) -> Iterator[tuple[Sample, Frame]]:
            return self.baseline.model.state.frames(sample, partial(runner.run, all_layers=all_layers))

        runs = {name: frames(runner) for name, runner in self.runners.items()}
        other = frames(self.reference) if self.reference else None
        for fed, fp32 in self.baseline.steps(sample, all_layers):
            yield _TimeStep(
                fed, fp32, {name: next(run) for name, run in runs.items()}, next(other)[1] if other else None
            )
