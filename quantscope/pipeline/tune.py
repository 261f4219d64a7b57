"""`quantscope tune`: the cheapest settings that reach the goal, found without the evaluation set."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

from quantscope.analysis.sensitivity.meter import judged_tensors, substitution_warnings
from quantscope.analysis.tuning.config_text import config_text, scheme_keys
from quantscope.analysis.tuning.folds import Agreement, Fold, Tensors, meter_and_goal
from quantscope.analysis.tuning.path import Point, Trials
from quantscope.analysis.tuning.search import search
from quantscope.core.config.root import Config, TuneGoal
from quantscope.core.config.scheme import Scheme
from quantscope.core.errors import InputError
from quantscope.core.precision import Precision
from quantscope.core.results.tuning import TUNED_CONFIG_FILE, TUNING_FILE, Step, Tuning
from quantscope.core.sample import Sample
from quantscope.core.shards import map_samples
from quantscope.data import Dataset
from quantscope.engines.choose import open_engine
from quantscope.metrics import Scorer
from quantscope.pipeline.study import Study, open_study
from quantscope.quant.cost import relative_cost
from quantscope.quant.plan import Plan
from quantscope.quant.schemes import SchemePlanner
from quantscope.report.folder import staged
from quantscope.report.save import write_json
from quantscope.report.wording import tuning_verdict

# The search and the confirmation each score on at most this many samples, which are held in memory.
_MOST_SCORED = 128
_FEW_SAMPLES = 30
_NOTABLE_LOSS_DB = 3.0

Planner = Callable[[Scheme], Plan]


def run_tuning(config: Config, scheme_name: str | None, output: Path | None, progress: bool) -> Tuning:
    goal = config.tune
    if goal is None or goal == TuneGoal():
        raise InputError(
            "The config has no goal. Add `tune: {min_sqnr_db: 30}`, or pass --set tune.min_sqnr_db=30. "
            "Other goals are min_channel_sqnr_db, min_agreement and max_cost."
        )
    with staged(output) as folder:
        study = open_study(config)
        name, scheme = study.scheme(scheme_name)
        _check_scheme(study, name, scheme)
        # With data.tune, the search itself calibrates on all samples.
        whole = _planner(study, name, study.calibration, progress) if study.splits.tune else None
        trials, method = _open_trials(study, name, scheme, goal, whole, progress)
        if not trials.goal.affords(cost := relative_cost(trials.plan(scheme))):
            raise InputError(
                f"schemes.{name} costs {cost:.3f}, more than tune.max_cost, and `tune` never lowers a precision. "
                "Start from `precision: int8`, which costs 1, or raise max_cost."
            )
        point = search(trials, scheme)
        schemes = {"start": scheme, "tuned": point.scheme}
        plans = {key: whole(one) for key, one in schemes.items()} if whole else study.plans(schemes, progress)
        result = _describe(study, name, trials, point, plans, method)
        if folder:
            text = config_text(config, point.trail, [tuning_verdict(result), result.method])
            (folder / TUNED_CONFIG_FILE).write_text(text, encoding="utf-8", newline="\n")
            write_json(folder / TUNING_FILE, result.model_dump(mode="json"))
    return result


def _check_scheme(study: Study, name: str, scheme: Scheme) -> None:
    scheme = study.resolve(name, scheme).scheme
    if scheme.precision is None or not Precision.named(scheme.precision).is_integer:
        has = "fixed encodings" if scheme.precision is None else f"precision {scheme.precision}"
        raise InputError(
            f"schemes.{name} has {has}, and `tune` chooses integer settings. Start from `precision: int8`."
        )


def _planner(study: Study, name: str, samples: Sequence[Sample], progress: bool) -> Planner:
    planner = SchemePlanner(study.network, study.target, samples, progress)
    return lambda scheme: planner.plan(study.resolve(name, scheme))


def _open_trials(
    study: Study, name: str, scheme: Scheme, keys: TuneGoal, whole: Planner | None, progress: bool
) -> tuple[Trials, str]:
    """The search scores on one half of the samples, and the other half confirms its result."""
    calibration, own = study.splits.calibration, study.splits.tune
    if calibration is None:
        raise InputError("`tune` needs calibration data. Remove `calibration: none`, or name a data set there.")
    scored = calibration if own is None else _unseen(own, calibration)
    if len(scored) < 2:
        raise InputError(
            f"`tune` needs two samples that do not set the ranges together, one to search and one to confirm, and has "
            f"{len(scored)}. Add samples to data.calibration, or give data.tune samples that are not among them."
        )
    middle = len(scored) // 2
    halves = [scored.select(range(middle, len(scored))), scored.select(range(middle))]
    samples = [study.prepared(half.take(_MOST_SCORED))[:] for half in halves]
    searched, confirmed = map(len, samples)
    if whole is None:
        planners = [_planner(study, name, study.prepared(half), progress) for half in reversed(halves)]
        method = (
            f"The search scored on {searched} calibration samples, with ranges from the other {len(halves[1])}. "
            f"The result is from {confirmed} of those others, with ranges from the first {len(halves[0])}. "
            f"`eval` and `export` calibrate on all {len(calibration)}."
        )
    else:
        planners = [whole, whole]
        method = (
            f"The search scored on {searched} samples of data.tune, and the result is from {confirmed} others. "
            f"Ranges are from the {len(calibration)} calibration samples."
        )

    references = [_references(study, half) for half in samples]
    meter, goal = meter_and_goal(study.network, keys, [*references[0], *references[1]], len(study.splits.eval))
    agreement = None if keys.min_agreement is None else _agreement(study, scored)
    engines = (partial(open_engine, "onnxruntime"), partial(study.engines.open, scheme))
    fold, check = (Fold(*parts, meter, agreement) for parts in zip(planners, engines, samples, references, strict=True))
    return Trials(goal, fold, check, lambda one: study.resolve(name, one).settings, progress), method


def _unseen(samples: Dataset, calibration: Dataset) -> Dataset:
    """Without those that also calibrate."""

    def digest(sample: Sample) -> bytes:
        return hashlib.sha256(b"".join(values.tobytes() for values in sample.inputs.values())).digest()

    seen = set(map(digest, calibration))
    unseen = (position for position, sample in enumerate(samples) if digest(sample) not in seen)
    return samples.select(islice(unseen, 2 * _MOST_SCORED))


def _references(study: Study, samples: Sequence[Sample]) -> list[Tensors]:
    outputs = study.network.graph.outputs
    names = dict.fromkeys((*judged_tensors(study.network), *outputs))
    with closing(study.subject.baseline()) as baseline:
        if missing := [name for name in names if name not in baseline.names]:
            raise InputError(f"The baseline has no tensor {missing[0]!r}. Make the fp32 model the config's `model`.")

        def run(position: int) -> Tensors:
            values = baseline.run(samples[position], traced=len(names) > len(outputs))
            return {name: values[name] for name in names}

        return map_samples(run, range(len(samples)))


def _agreement(study: Study, dataset: Dataset) -> Agreement:
    scorer = Scorer(["agreement"], study.config.postprocess, dataset, study.network.graph.outputs)

    def agrees(outputs: Tensors, reference: Tensors, sample: Sample) -> float:
        predicted, expected = (scorer.predict(sample.without_repeats(one), sample) for one in (outputs, reference))
        records, own = ([scorer.score(one, expected, sample)] for one in (predicted, expected))
        return scorer.summarize(records, own)["agreement"].value or 0.0

    return agrees


def _describe(study: Study, name: str, trials: Trials, point: Point, plans: Mapping[str, Plan], method: str) -> Tuning:
    trail, score = point.trail, trials.confirmed(point)
    plan = plans["tuned"]
    shortfalls = trials.goal.shortfalls(score)
    shortfalls = shortfalls or [f"on the search's samples, {text}" for text in trials.goal.shortfalls(point.score)]
    curve = [
        Step(
            kind=step.change.kind,
            description=step.change.description,
            settings=dict(step.change.settings),
            gain_db=step.gain.db if step.previous else None,
            figures=step.figures,
        )
        for step in trail
    ]
    warnings = [*substitution_warnings(study.network), *study.subject.warnings, *study.splits.warnings, *plan.notes]
    if study.splits.tune is None:
        warnings += _final_ranges_warnings(trials, point, plan)
    return Tuning(
        scheme=name,
        start_plan_hash=plans["start"].hash,
        tuned_plan_hash=plan.hash,
        goal=trials.goal.keys,
        met=not shortfalls,
        shortfalls=shortfalls,
        engine=study.engines.chosen(point.scheme)[0],
        result=trials.figures(plan, score),
        method=method,
        curve=curve,
        rejected=list(trials.rejected.values()),
        tuned_scheme=scheme_keys(point.scheme),
        warnings=[*warnings, *_sample_warnings(trials.goal.keys, score.samples)],
    )


def _final_ranges_warnings(trials: Trials, point: Point, plan: Plan) -> list[str]:
    """The final plan has other ranges than the two that were scored. It should do well on samples that set them."""
    loss = -trials.goal.gain(point.score, trials.fold.score(plan)).db
    if loss < _NOTABLE_LOSS_DB:
        return []
    return [
        f"With ranges from all calibration samples, as in `eval`, the search's samples are {loss:.1f} dB worse. "
        "The result depends on which samples calibrate: give data.tune samples of its own, and tune again."
    ]


def _sample_warnings(goal: TuneGoal, samples: int) -> list[str]:
    if samples < _FEW_SAMPLES:
        return [f"The result is from only {samples} sample(s), so it is rough. Add calibration samples, or data.tune."]
    if goal.min_agreement is not None and samples * (1 - goal.min_agreement) < 3:
        return [f"{samples} samples are too few to show an agreement of {goal.min_agreement:g}. Check it with `eval`."]
    return []
