"""Measures what a fix does to the model's outputs, by simulating the changed scheme on the first samples."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np

from quantscope.core import Array, EngineError, Feed, Sample, left_out
from quantscope.core.state import Values
from quantscope.findings.coordinates import box_sides
from quantscope.findings.scheme_evidence import Fix, MeasuredScheme
from quantscope.model import OrtSession
from quantscope.model.stepping import SampleSession, spread
from quantscope.quant import Plan, lower_to_qdq
from quantscope.runtime.shards import map_shards

# For each view of an output: the SQNR under which it counts as damaged, and the gain that counts as a fix.
# A single slice or the median value is noisier than the whole tensor, so more is asked of them.
THRESHOLDS_DB = {"whole": (25.0, 3.0), "slice": (12.0, 10.0), "median": (15.0, 6.0), "sides": (15.0, 6.0)}
# Figures are held within these, so that NaN is merely the worst, and gains far past "good" do not count.
_WORST_DB, _BEST_DB = -20.0, 100.0
# A slice is measured on this many values, or on fewer where a small run gives it one a sample.
_SLICE_VALUES, _FEWEST_SLICE_VALUES = 16, 4
_MOST_SLICES = 1024
_MEDIAN_VALUES = 4096
# However few were compared: on one sample, a few logits gain or lose 10 dB by chance.
_FEWEST_SAMPLES = 16
# A sequence is run whole, and measured on so many of its steps. A few long ones are evidence enough.
_KEPT_STEPS, _RUN_STEPS = 64, 1024


@dataclass(frozen=True)
class View:
    """One way to measure an output: as a whole, by its slices along an axis, by its median value or box side."""

    kind: Literal["whole", "slice", "median", "sides"]
    tensor: str
    axis: int = 0
    size: int = 1


@dataclass(frozen=True)
class FixMeasurement:
    """The outputs' SQNR under one set of fixes. `failed` are the watched tensors that are not finite."""

    figures: Mapping[View, Array]
    failed: frozenset[str]


@dataclass(frozen=True)
class FixGain:
    """The SQNR of one entry of a view, before and after a fix."""

    view: View
    index: int
    before: float
    after: float

    @property
    def subject(self) -> str:
        return {
            "whole": repr(self.view.tensor),
            "slice": f"index {self.index} along axis {self.view.axis} of {self.view.tensor!r}",
            "median": f"the median value of {self.view.tensor!r}",
            "sides": f"the median side of the boxes in {self.view.tensor!r}",
        }[self.view.kind]

    def describe(self) -> str:
        before = "no signal" if self.before <= _WORST_DB else f"{self.before:.1f} dB"
        return f"{self.subject} from {before} to {self.after:.1f} dB"


def gains(before: FixMeasurement, after: FixMeasurement) -> list[FixGain]:
    """For each damaged view that got clearly better, its largest gain. Whole outputs come first."""
    found = []
    for view, old in before.figures.items():
        damaged, least = THRESHOLDS_DB[view.kind]
        new = after.figures.get(view, old)
        change = np.where((old < damaged) & (np.maximum(old, 0) + least <= new), new - old, 0)
        if change.any():
            index = int(np.argmax(change))
            found.append(FixGain(view, index, float(old[index]), float(new[index])))
    return sorted(found, key=lambda gain: (list(THRESHOLDS_DB).index(gain.view.kind), gain.before - gain.after))


class FixMeasurer:
    """A simulator of sets of fixes. The unchanged scheme is simulated too, so that like is compared with like."""

    def __init__(self, measured: MeasuredScheme, count: int, watched: Sequence[str]) -> None:
        self._measured = measured
        self._watched = watched
        positions = range(min(count, max(measured.compared, _FEWEST_SAMPLES), len(measured.samples)))
        if steps := measured.samples[0].steps:
            positions = positions[: max(2, _RUN_STEPS // steps)]
        self.samples = [measured.samples[position] for position in dict.fromkeys((*measured.failing, *positions))]
        baseline = measured.baseline
        state = measured.network.state
        names = {name: baseline.names[name] for name in (*measured.ends, *state.outputs)}
        session = OrtSession(baseline.network.graph.extract(names.values()))

        def run(feed: Feed) -> dict[str, Array]:
            values = session.run(baseline.feed(feed))
            return {ours: values[theirs] for ours, theirs in names.items()}

        outputs = [one for sample in self.samples for one in _kept(sample, state.values(sample, run, measured.ends))]
        self._expected = {name: [values[name] for values in outputs] for name in measured.ends}
        self._outcomes: dict[str, FixMeasurement | None] = {}

    def outcome(self, fixes: Sequence[Fix]) -> FixMeasurement | None:
        """None if the scheme with these fixes is refused, or does not run, as when a rounded index is out of range."""
        key = json.dumps(fixes)
        if key not in self._outcomes:
            plan = self._measured.planned(fixes)
            try:
                self._outcomes[key] = self.simulate(plan) if plan else None
            except EngineError:
                self._outcomes[key] = None
        return self._outcomes[key]

    def simulate(self, plan: Plan) -> FixMeasurement:
        measured = self._measured
        lowered = lower_to_qdq(plan)
        watched = {name: lowered.computed[name] for name in self._watched if name in lowered.computed}
        session = SampleSession(lowered.graph, measured.network.state, [*measured.ends, *watched.values()])

        failed: set[str] = set()

        def checked(values: Values) -> Values:
            failed.update(name for name, held in watched.items() if not np.isfinite(values[held]).all())
            return {name: values[name] for name in measured.ends}

        def run(positions: range) -> list[Values]:
            samples = (self.samples[position] for position in positions)
            return [one for sample in samples for one in _kept(sample, map(checked, session.steps(sample)))]

        shards = map_shards(run, range(len(self.samples)))
        results = [values for shard in shards for values in shard]
        figures: dict[View, Array] = {}
        for name, expected in self._expected.items():
            actual = [values[name] for values in results]
            figures |= _figures(name, expected, actual, measured.network.mask_levels.get(name))
            for node in measured.network.graph.consumers(name):
                if node.kind == "NonMaxSuppression" and node.inputs[0] == name:
                    true, sides = (
                        np.concatenate([box_sides(one, node).ravel() for one in own]) for own in (expected, actual)
                    )
                    if (true > 0).any():
                        ratios = _decibels(np.square(true[true > 0]), np.square(sides - true)[true > 0])
                        figures[View("sides", name)] = np.median(ratios, keepdims=True)
        return FixMeasurement(figures, frozenset(failed))


def _kept(sample: Sample, steps: Iterable[Values]) -> list[Values]:
    kept = spread(sample, _KEPT_STEPS)
    return list(islice(steps, kept.start, None, kept.step))


def _figures(
    tensor: str, expected: Sequence[Array], actual: Sequence[Array], mask_level: float | None
) -> Iterator[tuple[View, Array]]:
    sums: dict[View, Array] = defaultdict(lambda: np.zeros((3, 1)))
    ratios = []
    for reference, values in zip(expected, actual, strict=True):
        excluded = left_out(reference, mask_level)
        kept = np.ones(reference.shape, bool) if excluded is None else ~excluded
        signal = np.square(np.where(kept, reference, 0), dtype=np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            noise = np.where(kept, np.square(values - reference, dtype=np.float64), 0)
        parts = np.stack([signal, np.where(np.isnan(noise), np.inf, noise), signal > 0])
        views = [
            View("slice", tensor, axis, size) for axis, size in enumerate(reference.shape) if 1 < size <= _MOST_SLICES
        ]
        for view in views:
            others = tuple(axis + 1 for axis in range(reference.ndim) if axis != view.axis)
            sums[view] = sums[view] + parts.sum(axis=others)
        sums[View("whole", tensor)] += parts.reshape(3, 1, -1).sum(axis=2)
        live = parts[:2, signal > 0]
        ratios.append(live[:, :: live.shape[1] // _MEDIAN_VALUES | 1])
    for view, (signal, noise, count) in sums.items():
        enough = count >= (min(_SLICE_VALUES, max(len(expected), _FEWEST_SLICE_VALUES)) if view.kind == "slice" else 1)
        yield view, np.where(enough, _decibels(signal, noise), _BEST_DB)
    if (pooled := np.concatenate(ratios, axis=1)).size:
        yield View("median", tensor), np.median(_decibels(*pooled), keepdims=True)


def _decibels(signal: Array, noise: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.clip(10 * np.log10(signal / noise), _WORST_DB, _BEST_DB))
