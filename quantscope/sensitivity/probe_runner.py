"""Runs probes on samples, and stops early on those that need no more."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from quantscope.core import Array, EngineError, Sample
from quantscope.model import blaming
from quantscope.quant import Plan
from quantscope.runtime.shards import map_samples
from quantscope.sensitivity.output_noise import OutputNoise
from quantscope.sensitivity.probers import FedBackProber, ProbeRun, StepwiseProber
from quantscope.sensitivity.probes import Probe

# A sample with this many times the mean error is hard.
_HARD = 3.0


@dataclass(frozen=True)
class Strata:
    """The order in which probes meet samples.

    A few samples often hold most of the error, as when they alone clip. Every probe runs on those `hard` ones, and
    each counts once. The `ordinary` ones are in random order, so that the first few stand for them all without bias.
    `spread` is the standard deviation of their errors over the mean.
    """

    hard: tuple[int, ...]
    ordinary: tuple[int, ...]
    spread: float

    @classmethod
    def of(cls, errors: Array) -> Self:
        """`errors` has each sample's error with the whole model quantized."""
        finite = errors[np.isfinite(errors)]
        limit = _HARD * finite.mean() if finite.size else 0
        worst = np.argsort(-errors, kind="stable")[: len(errors) // 8]
        hard = tuple(int(position) for position in worst if errors[position] > limit)
        ordinary = tuple(position for position in range(len(errors)) if position not in hard)
        rest = errors[list(ordinary)]
        return cls(hard, ordinary, float(rest.std() / rest.mean()) if 0 < rest.sum() < np.inf else 0.0)

    def first(self, count: int) -> tuple[int, ...]:
        return self.hard + self.ordinary[:count]


@dataclass(frozen=True)
class Estimate:
    """A probe's noise vectors, one row for each sample that it ran on, in the order of `Strata.first`."""

    rows: Array
    strata: Strata

    @property
    def samples(self) -> int:
        return len(self.rows)

    @property
    def is_broken(self) -> bool:
        return not np.isfinite(self.rows).all()

    @property
    def noise(self) -> Array:
        """Summed over all samples, those that did not run included."""
        hard, ordinary = np.split(self.rows, [len(self.strata.hard)])
        return np.asarray(hard.sum(axis=0) + ordinary.mean(axis=0) * len(self.strata.ordinary))

    def error(self, weights: Array) -> float:
        """The noise as one number."""
        return np.inf if self.is_broken else float(self.noise @ weights)

    def doubt(self, weights: Array) -> float:
        """The standard error of `error` that comes from the samples that did not run."""
        if self.is_broken:
            return 0.0
        errors = self.rows[len(self.strata.hard) :] @ weights
        count, total = len(errors), len(self.strata.ordinary)
        # A few samples understate a heavy tail, which the whole model's errors show.
        deviation = max(float(errors.std(ddof=1)) if count > 1 else errors[0], self.strata.spread * errors.mean())
        return float(total * deviation * np.sqrt((1 - count / total) / count))


class ProbeRunner:
    """A runner of probes, of any plan that has this plan's network. It remembers their results."""

    def __init__(self, plan: Plan, output_noise: OutputNoise, samples: Sequence[Sample], progress: bool) -> None:
        self.network = plan.network
        self._prober = (FedBackProber if plan.network.state else StepwiseProber)(plan, output_noise.tensors)
        self._output_noise = output_noise
        self._samples = samples
        self._progress = progress
        self._results: dict[Probe, dict[int, Array]] = defaultdict(dict)

    def race(
        self,
        probes: Collection[Probe],
        strata: Strata,
        counts: Iterable[int],
        undecided: Callable[[dict[Probe, Estimate]], Collection[Probe]],
    ) -> dict[Probe, Estimate]:
        """Run on more and more ordinary samples, as `counts` says. After each round, only `undecided` probes go on."""
        loaded: dict[Probe, ProbeRun] = {}
        estimates: dict[Probe, Estimate] = {}
        running = list(probes)
        for count in sorted({min(count, len(strata.ordinary)) for count in counts}):
            positions = strata.first(count)
            due = [probe for probe in running if not self._results[probe].keys() >= set(positions)]
            loaded = {probe: loaded.get(probe) or self._prober.load(probe) for probe in due}
            self._run(loaded, positions)
            for probe in running:
                estimates[probe] = Estimate(np.array([self._results[probe][one] for one in positions]), strata)
            going_on = undecided(estimates) if estimates else ()
            running = [probe for probe in running if probe in going_on and not estimates[probe].is_broken]
        return estimates

    def _run(self, loaded: dict[Probe, ProbeRun], positions: Sequence[int]) -> None:
        due = {one: [probe for probe in loaded if one not in self._results[probe]] for one in positions}
        positions = [one for one in positions if due[one]]

        def run_sample(position: int) -> list[Array]:
            sample = self._samples[position]
            with blaming(sample):
                values = self._prober.reference(sample)
            return [self._noise(loaded[probe], sample, values) for probe in due[position]]

        label = f"running {len(loaded)} probes" if self._progress else None
        for position, noises in zip(positions, map_samples(run_sample, positions, label, portable=True), strict=True):
            for probe, noise in zip(due[position], noises, strict=True):
                self._results[probe][position] = noise

    def _noise(self, probe: ProbeRun, sample: Sample, values: dict[str, Array]) -> Array:
        try:
            return self._output_noise.noise(values, probe(sample, values))
        except EngineError as error:
            raise EngineError(f"The float model no longer runs once a layer is quantized: {error}") from error


def doubling(first: int, last: int) -> list[int]:
    return [min(first << power, last) for power in range(max(last // first, 1).bit_length() + 1)]
