"""What `tune` works on, and how its samples are split between the search and the confirmation."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice, zip_longest

from quantscope.compare.loaded_model import LoadedModel
from quantscope.config.decoders import Postprocess
from quantscope.config.root import TuneGoal
from quantscope.config.scheme import Scheme
from quantscope.core import InputError, Sample
from quantscope.data import Dataset, Splits
from quantscope.data.dataset import content_hash
from quantscope.data.sampling import Sampling
from quantscope.engines.base import Engine
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.metrics import Scorer
from quantscope.model import PreparedSamples
from quantscope.quant import Plan, ResolvedScheme, SchemePlanner
from quantscope.results import Finding
from quantscope.runtime.shards import map_samples
from quantscope.sensitivity.output_noise import judged_tensors
from quantscope.targets.profile import Target
from quantscope.tuning.channels import ChannelStatistics
from quantscope.tuning.folds import AgreementScore, Fold, Tensors, noise_and_goal
from quantscope.tuning.further_samples import FurtherSamples, baseline_tensors
from quantscope.tuning.metric_goal import MetricJudge
from quantscope.tuning.path import Tuner
from quantscope.tuning.self_labels import SelfLabelled

# The search and the confirmation each score on at most this many samples, which are held in memory.
# Only a metric's confirmation goes on to the rest.
_MOST_SCORED = 128


@dataclass(frozen=True, eq=False)
class TuningTask:
    """A scheme to tune, with its goal, model and data.

    `open_engine` opens the scheme's own engine, which confirms.
    `whole_planner` calibrates on all calibration samples, as `eval` does. `errors` gives the error findings that `eval`
    would have on some samples: in the scheme's own engine, or else simulated. `metric` is the goal's, for a scorer.
    """

    name: str
    scheme: Scheme
    goal: TuneGoal
    loaded: LoadedModel
    target: Target
    splits: Splits
    whole_planner: Callable[[Scheme], Plan]
    errors: Callable[[Scheme, Dataset, bool], list[Finding]]
    metric: str | None
    seed: int
    postprocess: Postprocess | None
    resolve: Callable[[Scheme], ResolvedScheme]
    open_engine: Callable[[Plan], Engine]
    progress: bool

    def prepared(self, dataset: Dataset) -> PreparedSamples:
        return PreparedSamples(dataset, self.loaded.model)

    def planner(self, samples: Sequence[Sample]) -> Callable[[Scheme], Plan]:
        planner = SchemePlanner(self.loaded.network, self.target, samples, self.progress)
        return lambda scheme: planner.plan(self.resolve(scheme))


@dataclass(frozen=True)
class Halves:
    """The samples that the search chooses on, those that confirm its result, and the `method` in words."""

    searched: Dataset
    confirming: Dataset
    method: str

    @property
    def both(self) -> Dataset:
        """In turns, so that any front part has some of each."""
        turns = zip_longest(self.confirming.indices, self.searched.indices)
        return replace(self.searched, indices=tuple(index for pair in turns for index in pair if index is not None))


def open_tuner(task: TuningTask) -> tuple[Tuner, Halves]:
    calibration, own = task.splits.calibration, task.splits.tune
    if calibration is None:
        raise InputError("`tune` needs calibration data. Remove `calibration: none`, or name a data set there.")
    scored = calibration if own is None else _unseen(own, calibration, None if task.metric else 2 * _MOST_SCORED)
    if len(scored) < 2:
        raise InputError(
            f"`tune` needs two samples that do not set the ranges together, one to search and one to confirm, and has "
            f"{len(scored)}. Add samples to data.calibration, or give data.tune samples that are not among them."
        )
    middle = len(scored) // 2 if own is None else min(len(scored) // 2, _MOST_SCORED)
    end = len(scored) if own is None else middle + _MOST_SCORED
    second = range(len(scored))[middle:end]
    halves = [scored.select(second), scored.select([*range(middle), *range(end, len(scored))])]
    datasets = [half.take(_MOST_SCORED) for half in halves]
    judged = [datasets[0], halves[1] if task.metric else datasets[1]]
    samples = [task.prepared(dataset)[:] for dataset in datasets]
    searched, confirmed = map(len, samples)
    if own is None:
        planners = [task.planner(task.prepared(half)) for half in reversed(halves)]
        method = (
            f"The search scored on {searched} calibration samples, with ranges from the other {len(halves[1])}. "
            f"The result is from {confirmed} of those others, with ranges from the first {len(halves[0])}. "
            f"`eval` and `export` calibrate on all {len(calibration)}."
        )
    else:
        planners = [task.whole_planner] * 2
        method = (
            f"The search scored on {searched} samples of data.tune, and the result is from {confirmed} others. "
            f"Ranges are from the {len(calibration)} calibration samples."
        )
    further = None
    if len(judged[1]) > confirmed:
        rest = task.prepared(judged[1].select(range(confirmed, len(judged[1]))))
        further = FurtherSamples(rest, Sampling.of(judged[1]), task.loaded.baseline)
        method += f" The metric is from {len(judged[1])} samples that the search did not score on."

    references = [_references(task, half) for half in samples]
    output_noise, goal = noise_and_goal(
        task.loaded.network, task.goal, [*references[0], *references[1]], len(task.splits.eval)
    )
    agreement = None if task.goal.min_agreement is None else _agreement(task, scored)
    engines: list[Callable[[Plan], Engine]] = [OnnxRuntimeEngine, task.open_engine]
    fold, check = (
        Fold(
            plan,
            engine,
            own,
            theirs,
            ChannelStatistics(output_noise, theirs),
            _judge(task, dataset, own, theirs, screens=len(judged[1]) >= 2 * len(dataset)),
            output_noise,
            agreement,
        )
        for plan, engine, dataset, own, theirs in zip(planners, engines, judged, samples, references, strict=True)
    )
    tuner = Tuner(goal, fold, replace(check, further=further), lambda one: task.resolve(one).settings, task.progress)
    return tuner, Halves(datasets[0], datasets[1], method)


def _judge(
    task: TuningTask, dataset: Dataset, samples: Sequence[Sample], references: Sequence[Tensors], screens: bool
) -> MetricJudge | None:
    """`samples` are the first of `dataset`."""
    if task.metric is None:
        return None
    network = task.loaded.network
    scored = dataset if dataset.labelled else SelfLabelled.of(dataset)
    scorer = Scorer([task.metric], task.postprocess, scored, network.scored_outputs)
    outputs = [{name: one[name] for name in network.graph.outputs} for one in references]
    sampling = Sampling.of(dataset.take(len(samples)))
    return MetricJudge(task.goal, scorer, samples, outputs, sampling, dataset.labelled, task.seed, screens)


def _unseen(samples: Dataset, calibration: Dataset, most: int | None) -> Dataset:
    """Without those that also calibrate."""
    seen = set(map(content_hash, calibration))
    unseen = (position for position, sample in enumerate(samples) if content_hash(sample) not in seen)
    return samples.select(islice(unseen, most))


def _references(task: TuningTask, samples: Sequence[Sample]) -> list[Tensors]:
    network = task.loaded.network
    names = list(dict.fromkeys((*judged_tensors(network), *network.graph.outputs)))
    with closing(task.loaded.baseline()) as baseline:
        if missing := [name for name in names if name not in baseline.names]:
            raise InputError(f"The baseline has no tensor {missing[0]!r}. Make the fp32 model the config's `model`.")
        return map_samples(lambda position: baseline_tensors(baseline, samples[position], names), range(len(samples)))


def _agreement(task: TuningTask, dataset: Dataset) -> AgreementScore:
    scorer = Scorer(["agreement"], task.postprocess, dataset, task.loaded.network.scored_outputs)

    def agrees(outputs: Tensors, reference: Tensors, sample: Sample) -> float:
        predicted, expected = (scorer.predict(sample.without_repeats(one), sample) for one in (outputs, reference))
        records, own = ([scorer.score(one, expected, sample)] for one in (predicted, expected))
        return scorer.summarize(records, own)["agreement"].value or 0.0

    return agrees
