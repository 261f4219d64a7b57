"""Accumulates one run's differences from the baseline, a batch of samples at a time."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from quantscope.compare.along_time import TimeCurve
from quantscope.compare.baseline import Baseline
from quantscope.compare.plots import TensorPlot
from quantscope.compare.profile import Profile
from quantscope.compare.statistics import ErrorStatistics, SampleSums, Tolerance
from quantscope.compare.variety import SKETCHED_SAMPLES, sketch
from quantscope.core import Array, Feed, Frame, Powers, Sample, Tensor, left_out, merge_by_key
from quantscope.core.stacks import stack_arrays, stack_tensors
from quantscope.core.sums import BLOCK, MOST_STACKED
from quantscope.metrics.records import Column
from quantscope.model import Segment

# Plots and typical sizes need no more samples than these. Every figure and extreme covers all of them.
_DRAWN_SAMPLES = 32


@dataclass
class RunStatistics:
    """One run's sums, by tensor. `layers` and `local` cover the compared samples, and `outputs` all.

    `nonfinite` counts NaN and infinite values that a layer computed but did not hand over, by tensor.
    `overflows` counts accumulator overflows by layer name. `by_sample` has a row of signal and noise power for each
    sample of an output, and `sketches` one for each of the first. A shard leaves its outputs' float sums in
    `unadded`, and `merge` adds them a sample at a time: so the size of shards and batches changes no bit.
    """

    layers: dict[str, ErrorStatistics] = field(default_factory=lambda: defaultdict(ErrorStatistics))
    outputs: dict[str, ErrorStatistics] = field(default_factory=lambda: defaultdict(ErrorStatistics))
    local: dict[str, Powers] = field(default_factory=lambda: defaultdict(Powers))
    plots: dict[str, TensorPlot] = field(default_factory=lambda: defaultdict(TensorPlot))
    profiles: dict[str, Profile] = field(default_factory=lambda: defaultdict(Profile))
    by_sample: dict[str, Column] = field(default_factory=lambda: defaultdict(Column))
    sketches: dict[str, Column] = field(default_factory=lambda: defaultdict(Column))
    along_time: dict[str, TimeCurve] = field(default_factory=lambda: defaultdict(TimeCurve))
    nonfinite: Counter[str] = field(default_factory=Counter)
    overflows: Counter[str] = field(default_factory=Counter)
    unadded: list[tuple[str, SampleSums]] = field(default_factory=list)

    def merge(self, other: "RunStatistics") -> None:
        for name in ("layers", "outputs", "local", "plots", "profiles", "by_sample", "sketches", "along_time"):
            merge_by_key(getattr(self, name), getattr(other, name))
        for name, sums in other.unadded:
            self.outputs[name].add(sums)
        self.nonfinite.update(other.nonfinite)
        self.overflows.update(other.overflows)


class Comparer:
    """A comparison of frames with the baseline's tensors, whether an engine or a device made them.

    Each of `cuts` is also compared with the fp32 nodes since the previous ones, applied to the run's own values.
    A streaming model's tensors come in blocks, with steps on a further first axis.
    """

    def __init__(self, baseline: Baseline, layers: Sequence[str], cuts: Sequence[str], tolerance: Tolerance) -> None:
        self.baseline = baseline
        self._layers, self._tolerance = layers, tolerance
        network, names = baseline.network, baseline.names
        # A run's data-dependent tensors may differ in size from what its inputs give in fp32.
        self._cuts = {name: names[name] for name in cuts if names[name] not in network.data_dependent}
        computed = [name for name in self._cuts.values() if name in network.graph.producers]
        self._replay = Segment(network, computed, {*self._cuts.values()}, optimize=True) if cuts else None

    def add_outputs(
        self,
        statistics: RunStatistics,
        frames: Sequence[Frame],
        references: Sequence[Mapping[str, Array]],
        samples: Sequence[Sample],
        position: int,
        counts: bool,
    ) -> None:
        """For every batch, which starts at `position`. One that is no evidence adds only its faults and `by_sample`."""
        for name in self.baseline.model.graph.outputs:
            if name not in frames[0].tensors:
                continue
            expected, tensors = [one[name] for one in references], [one.tensors[name] for one in frames]
            total = statistics.outputs[name] if counts else ErrorStatistics()
            step, indices = self._at_once(name, expected, tensors), [sample.index for sample in samples]
            for part in (slice(start, start + step) for start in range(0, len(samples), step)):
                reference, tensor = stack_arrays(expected[part]), stack_tensors(tensors[part])
                sums = total.count(reference, tensor, indices[part], self._tolerance, *self._layout(name))
                statistics.by_sample[name].extend(sums.powers)
                if counts:
                    statistics.unadded.append((name, sums))
            for at in range(min(len(samples), SKETCHED_SAMPLES - position) if counts else 0):
                statistics.sketches[name].extend(sketch(expected[at], tensors[at].as_operand()))
        for frame, sample in zip(frames, samples, strict=True):
            self.add_faults(statistics, frame, sample.inputs, counts)

    def _at_once(self, name: str, expected: Sequence[Array], tensors: Sequence[Tensor]) -> int:
        """How many of these samples `ErrorStatistics.count` can take as one stack."""
        kinds = [
            (one.shape, tensor.codes.shape, tensor.encoding) for one, tensor in zip(expected, tensors, strict=True)
        ]
        size, is_alike = expected[0].size, kinds.count(kinds[0]) == len(kinds)
        return (
            BLOCK // size
            if is_alike and 0 < size <= MOST_STACKED and name not in self.baseline.model.mask_levels
            else 1
        )

    def add_faults(self, statistics: RunStatistics, frame: Frame, inputs: Feed, counts: bool) -> None:
        if not (frame.nonfinite or frame.overflows):
            return
        # Floats that are handed over are counted as they are compared.
        floats = {name for name, tensor in frame.tensors.items() if counts and tensor.codes.dtype.kind == "f"}
        hidden = {name: count for name, count in frame.nonfinite.items() if name not in floats}
        statistics.nonfinite.update(self.baseline.unexpected_nonfinite(hidden, inputs))
        statistics.overflows.update(frame.overflows)

    def add_layers(
        self, statistics: RunStatistics, frame: Frame, reference: Mapping[str, Array], sample: Sample, position: int
    ) -> None:
        """For the compared samples, of which this is number `position`."""
        draws = position < _DRAWN_SAMPLES
        for name in self._layers:
            self.add_tensor(statistics.layers[name], name, frame, reference, sample)
            axis, mask_level, _ = self._layout(name)
            statistics.plots[name].update(reference[name], frame.tensors[name], mask_level, draws)
            statistics.profiles[name].update(reference[name], frame.tensors[name].encoding, axis, mask_level, draws)
        if self._replay:
            self._add_local(statistics, self._replay, frame, reference, sample.inputs)

    def release(self) -> None:
        """Free what `add_layers` needs, once the compared samples are done."""
        self._replay = None

    def add_tensor(
        self, statistics: ErrorStatistics, name: str, frame: Frame, reference: Mapping[str, Array], sample: Sample
    ) -> None:
        statistics.update(reference[name], frame.tensors[name], self._tolerance, *self._layout(name), sample.index)

    def _layout(self, name: str) -> tuple[int | None, float | None, int | None]:
        """A tensor's channel axis, its mask's level, and its second axis."""
        network = self.baseline.model
        axis, second = (
            network.state.stacked_axis(axes.get(name)) for axes in (network.channel_axes, network.second_axes)
        )
        return axis, network.mask_levels.get(name), second

    def _add_local(
        self, statistics: RunStatistics, replay: Segment, frame: Frame, reference: Mapping[str, Array], inputs: Feed
    ) -> None:
        cuts, mask_levels, feed = self._cuts, self.baseline.model.mask_levels, self.baseline.feed(inputs)
        values = {name: frame.tensors[name].as_operand() for name in cuts}
        if any(values[name].shape != reference[name].shape for name in values):
            for name in values:  # no layer can be replayed from a tensor of the wrong shape
                statistics.local[name].noise = float("nan")
            return
        expected = feed | self.baseline.model.state.each_step(
            replay.run, feed | {cuts[name]: value for name, value in values.items()}
        )
        for name, value in values.items():
            excluded = left_out(reference[name], mask_levels.get(name))
            statistics.local[name].update(expected[cuts[name]], value, excluded)
