"""The samples that a metric's confirmation has beyond those in memory. An interval needs all that there are."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from quantscope.compare.baseline import Baseline
from quantscope.core import Array, Sample
from quantscope.data.sampling import Sampling
from quantscope.engines.base import Engine
from quantscope.quant import Plan
from quantscope.runtime.shards import map_samples
from quantscope.sensitivity.output_noise import engine_frame
from quantscope.tuning.metric_goal import MetricScore, Record


@dataclass(frozen=True, eq=False)
class FurtherSamples:
    """Samples that are read anew for each scheme. `sampling` is of the fold's own samples, followed by these."""

    samples: Sequence[Sample]
    sampling: Sampling
    open_baseline: Callable[[], Baseline]

    def added_to(self, score: MetricScore, engine: Engine, plan: Plan, label: str | None) -> MetricScore:
        names = plan.network.graph.outputs

        def run(position: int) -> tuple[Record, Record]:
            sample = self.samples[position]
            tensors = engine_frame(engine, plan, sample, names).tensors
            outputs = {name: tensors[name].as_operand() for name in names}
            return score.judge.records(sample, outputs, baseline_tensors(baseline, sample, names))

        with closing(self.open_baseline()) as baseline:
            own, theirs = zip(*map_samples(run, range(len(self.samples)), label), strict=True)
        records, baselines = [*score.records, *own], [*score.baseline, *theirs]
        return replace(score, records=records, baseline=baselines, sampling=self.sampling)


def baseline_tensors(baseline: Baseline, sample: Sample, names: Sequence[str]) -> Mapping[str, Array]:
    """Over the whole of a sequence."""
    steps = baseline.steps(sample, all_layers=not set(baseline.model.graph.outputs).issuperset(names))
    return baseline.model.state.whole({name: values[name] for name in names} for _, values in steps)
