"""The measuring loop: each sample is decoded once, and goes through the baseline and every runner."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from quantscope.compare.baseline import Baseline
from quantscope.compare.baseline_outputs import BaselineOutputs, Kept
from quantscope.compare.batches import Turns, batch_size, batches, with_outputs
from quantscope.compare.comparison import Comparer, RunStatistics
from quantscope.compare.sequences import SequenceComparer
from quantscope.compare.statistics import Tolerance
from quantscope.compare.variety import FEWEST_SAMPLES, constant_sqnr_db, is_dead
from quantscope.config.root import BASELINE, Compare
from quantscope.core import Array, Frame, Runner, Sample, Tensor, decibels, merge_by_key
from quantscope.core.runner import run_batch
from quantscope.core.stacks import stack_tensors, stack_values
from quantscope.data.sampling import COPY, SEEN, Sampling
from quantscope.metrics import Scorer
from quantscope.metrics.metric import overflowed
from quantscope.metrics.records import PackedRecords, Records
from quantscope.results.signoff import Basis
from quantscope.runtime.cache_entry import CacheEntry, Checkpoint
from quantscope.runtime.shards import SHARD_SAMPLES, map_shards
from quantscope.vendors.native.writer import Saved, TraceWriter


@dataclass
class Measurements:
    """The sums of one pass, by run. `records` hold each sample's metric results in order, the baseline's too."""

    statistics: dict[str, RunStatistics]
    records: dict[str, PackedRecords]
    # Samples on which the baseline's own outputs hold NaN or have overflowed.
    undefined: list[str] = field(default_factory=list)
    # The samples that entered the tensors' statistics.
    counted: int = 0
    # What went into each run's trace folder.
    saved: dict[str, Saved] = field(default_factory=lambda: defaultdict(Saved))
    # A shard's baseline outputs by position, on their way to the cache. They are not merged.
    baseline_outputs: dict[int, Kept] = field(default_factory=dict)

    @classmethod
    def empty(cls, runs: Collection[str], scorer: Scorer, samples: int) -> "Measurements":
        records = {name: scorer.no_records(samples) for name in (BASELINE, *runs)}
        return cls({name: RunStatistics() for name in runs}, records)

    def merge(self, other: "Measurements") -> None:
        """Takes `other`'s records away, so that a large set's are never held twice."""
        merge_by_key(self.statistics, other.statistics)
        if self.records:
            for name in list(other.records):
                self.records[name].extend(other.records.pop(name))
        else:
            self.records, other.records = other.records, {}
        merge_by_key(self.saved, other.saved)
        self.undefined += other.undefined
        self.counted += other.counted

    def sequel(self) -> "Measurements":
        """A total for the samples after these. It takes the records along, and `merge` brings them back."""
        records, self.records = self.records, {}
        return Measurements({name: RunStatistics() for name in self.statistics}, records)

    def basis(self, run: str, sampling: Sampling) -> Basis:
        counted, statistics = sampling.counted, self.statistics[run]
        sketches = {name: one.values for name, one in statistics.sketches.items() if one.size >= FEWEST_SAMPLES}
        left_out = {} if self.counted == len(counted) else statistics.by_sample
        return Basis(
            samples=len(counted),
            counted=int(np.count_nonzero(counted)),
            copies=sampling.count(COPY),
            seen=sampling.count(SEEN),
            counts_seen=sampling.counts_seen,
            groups=len(np.unique(sampling.groups[counted])) if len(sampling.groups) else None,
            undefined_pct=100 * len(self.undefined) / max(self.counted, 1),
            constant_sqnr_db={name: constant_sqnr_db(values) for name, values in sketches.items()},
            dead_outputs=[name for name, values in sketches.items() if is_dead(values)],
            sqnr_db_of_all={name: decibels(*powers.values.sum(axis=0)) for name, powers in left_out.items()},
        )

    def details(self, run: str, scorer: Scorer, folder: str | None = None) -> dict[str, Array]:
        """A run's metric records, as `details.npz` holds them."""
        prefix = folder or f"{run}/metrics"
        return {f"{prefix}/{key}": values for key, values in scorer.to_arrays(self.records[run]).items()}


class Measurer:
    """One pass of some runners over a data set.

    With `traces`, it saves the compared samples' tensors in that folder, one subfolder a run. With `reference`, the
    figures are against that runner's tensors where it has them; task metrics are always against the baseline.
    Only the first `counted` samples enter the tensors' statistics.
    With `portable`, the runners can be sent to a cluster. Runners of a streaming model get one step at a time, with
    their own state among its inputs. `in_turns` suits a tiny model whose samples are quick to read: see `Turns`.
    """

    def __init__(
        self,
        baseline: Baseline,
        runners: Mapping[str, Runner],
        scorer: Scorer,
        compare: Compare,
        *,
        traces: Path | None = None,
        reference: Runner | None = None,
        counted: int | None = None,
        portable: bool = False,
        in_turns: bool = False,
    ) -> None:
        self._baseline, self._runners, self._scorer, self._compare = baseline, runners, scorer, compare
        self._reference, self._counted, self._portable = reference, counted, portable
        self._turns = Turns(in_turns)
        tolerance, outputs = Tolerance(compare.rtol, compare.atol), baseline.model.graph.outputs
        tensors = {name: (one.layers, one.cuts if compare.local else ()) for name, one in runners.items()}
        # Runs with the same tensors share one replay, which holds the model's weights.
        comparers = {kind: Comparer(baseline, *kind, tolerance) for kind in set(tensors.values())}
        self._comparers = {name: comparers[kind] for name, kind in tensors.items()}
        self._sequences = SequenceComparer(
            baseline, runners, self._comparers, reference, _as_reference, bool(scorer.metrics)
        )
        self._writers = {}
        if traces:
            self._writers = {name: TraceWriter(traces / name, (*baseline.model.layer_of, *outputs)) for name in runners}
            self._writers[BASELINE] = TraceWriter(traces / BASELINE, baseline.names)

    def measure(
        self,
        samples: Sequence[Sample],
        progress: bool,
        checkpoints: CacheEntry | None = None,
        outputs: BaselineOutputs | None = None,
    ) -> Measurements:
        """Progress is saved in `checkpoints` now and then, so that a pass that was killed goes on from there."""
        checkpoints, outputs = checkpoints or CacheEntry(), outputs or BaselineOutputs(CacheEntry(), 0)
        compared = self._compare.samples_of(len(samples))
        if not self._runners and not self._writers:  # only the baseline's metrics can be wanted
            compared, samples = 0, samples if self._scorer.metrics else ()
        # Traces do not outlive a killed run, so their samples cannot be skipped.
        layers = Checkpoint(CacheEntry() if self._writers else checkpoints.given("layers"))
        rest = Checkpoint(checkpoints.given("outputs"))

        total = Measurements.empty(self._runners, self._scorer, len(samples))
        total = self._fold(samples, compared, total, layers, "comparing layers" if progress else None, None)
        for comparer in self._comparers.values():
            comparer.release()
        for name, writer in self._writers.items():
            writer.finish(total.saved[name])
        # A total of its own, so that its checkpoints need not hold every layer's statistics.
        total.merge(
            self._fold(samples, len(samples), total.sequel(), rest, "evaluating" if progress else None, outputs)
        )
        outputs.finish(len(samples) - compared)
        layers.discard()
        rest.discard()
        return total

    def _fold(
        self,
        samples: Sequence[Sample],
        stop: int,
        total: Measurements,
        checkpoint: Checkpoint,
        label: str | None,
        outputs: BaselineOutputs | None,
    ) -> Measurements:
        """Add the samples from the end of `total`'s records up to `stop`. A checkpoint replaces `total`."""
        if saved := checkpoint.resume():
            total = Measurements.empty(self._runners, self._scorer, len(samples))
            total.merge(saved)
        # Layers' statistics are merged by shard, so their shards are fixed.
        size = batch_size(self._baseline.model) if outputs else 1
        work, positions = partial(self._shard, samples, outputs, size), range(len(total.records[BASELINE]), stop)
        for shard in map_shards(work, positions, label, portable=self._portable, size=max(size, SHARD_SAMPLES)):
            if outputs:
                outputs.add(shard.baseline_outputs)
            with self._turns.taken():
                total.merge(shard)
            checkpoint.offer(total)
        return total

    def _shard(
        self, samples: Sequence[Sample], outputs: BaselineOutputs | None, size: int, positions: range
    ) -> Measurements:
        """In batches of at most `size`. Without `outputs`, every layer is compared."""
        shard = Measurements.empty(self._runners, self._scorer, len(positions))
        with self._turns.taken():
            for position, batch in batches(samples, positions, size, self._counted):
                counts = self._counted is None or position < self._counted
                shard.counted += counts * len(batch)
                if batch[0].steps:
                    scored = [self._add_sequence(shard, position, batch[0], outputs is None, counts)]
                else:
                    parts = with_outputs(batch, position, partial(self._fp32, shard, outputs))
                    scored = [self._add_batch(shard, *part, outputs is None, counts) for part in parts]
                for by_run in scored:
                    for run, records in by_run.items():
                        shard.records[run].extend(records)
        return shard

    def _fp32(
        self, shard: Measurements, outputs: BaselineOutputs | None, position: int, sample: Sample
    ) -> dict[str, Array]:
        fp32 = outputs.get(position, sample) if outputs else None
        if fp32 is None:
            fp32 = self._baseline.run(sample, all_layers=outputs is None)
        if outputs and outputs.is_collecting:
            shard.baseline_outputs[position] = Kept.of(sample, fp32)
        return fp32

    def _add_sequence(
        self, shard: Measurements, position: int, sample: Sample, all_layers: bool, counts: bool
    ) -> dict[str, Records]:
        fp32, runs, is_undefined = self._sequences.add(shard.statistics, sample, position, all_layers, counts)
        shard.undefined += [sample.id] * (counts and is_undefined)
        outputs = {BASELINE: fp32, **runs}
        predictions = {run: self._scorer.predict(sample.without_repeats(own), sample) for run, own in outputs.items()}
        return {run: [self._scorer.score(own, predictions[BASELINE], sample)] for run, own in predictions.items()}

    def _add_batch(
        self,
        shard: Measurements,
        position: int,
        batch: list[Sample],
        fp32: list[dict[str, Array]],
        all_layers: bool,
        counts: bool,
    ) -> dict[str, Records]:
        """Returns each run's metric records. With `all_layers`, a batch has one sample."""
        names, first = self._baseline.model.graph.outputs, batch[0]
        stacked = stack_values([{name: own[name] for name in names} for own in fp32])
        if counts and not all(one.dtype.kind in "biuf" and np.isfinite(one).all() for one in stacked.values()):
            pairs = zip(batch, fp32, strict=True)
            shard.undefined += [sample.id for sample, own in pairs if any(overflowed(own[name]) for name in names)]
        expected = self._scorer.predict_batch(stacked, batch)
        records = {BASELINE: self._scorer.score_batch(expected, expected, batch)}
        if all_layers and self._writers:
            tensors = {name: Tensor.plain(value) for name, value in fp32[0].items()}
            shard.saved[BASELINE].merge(self._writers[BASELINE].add(first.index, tensors))
        others = run_batch(self._reference, batch, all_layers) if self._reference else None

        for run, runner in self._runners.items():
            with self._turns.given_up():
                frames, comparer = run_batch(runner, batch, all_layers), self._comparers[run]
            references = list(map(_as_reference, others, frames, fp32)) if others else fp32
            comparer.add_outputs(shard.statistics[run], frames, references, batch, position, counts)
            if counts and all_layers:
                comparer.add_layers(shard.statistics[run], frames[0], references[0], first, position)
            if all_layers and self._writers:
                shard.saved[run].merge(self._writers[run].add(first.index, frames[0].tensors))
            outputs = {
                name: stack_tensors([frame.tensors[name] for frame in frames]).as_operand()
                for name in names
                if name in frames[0].tensors
            }
            records[run] = self._scorer.score_batch(self._scorer.predict_batch(outputs, batch), expected, batch)
        return records


def _as_reference(other: Frame, frame: Frame, fp32: Mapping[str, Array]) -> dict[str, Array]:
    """Figures leave out what the reference has as NaN, so two runs that both have it would agree exactly."""
    reference = dict(fp32)
    for name in other.tensors.keys() & frame.tensors.keys():
        values, own = other.tensors[name].dequantize(), frame.tensors[name].codes
        if values.shape == own.shape == fp32[name].shape and not np.isfinite(values).all():
            values = np.where(np.isfinite(values) | np.isfinite(own), values, fp32[name])
        reference[name] = values
    return reference
