"""A whole search: the findings' fixes, lower weights, free settings, then precision, and then fewer rules."""

from quantscope.core import InputError
from quantscope.quant.cost import relative_cost
from quantscope.results import Tuning
from quantscope.tuning.condensing import condense
from quantscope.tuning.faults import apply_fixes
from quantscope.tuning.global_transforms import GlobalTransforms
from quantscope.tuning.layer_settings import improve_layers
from quantscope.tuning.lowering import lower_layers
from quantscope.tuning.path import Point, Tuner
from quantscope.tuning.raising import NEGLIGIBLE_COST, raise_between_products, raise_layers
from quantscope.tuning.sources import Survey
from quantscope.tuning.summary import summarize
from quantscope.tuning.task import TuningTask, open_tuner

# Findings cost many runs, and the faults that they are for show on few samples.
_FIRST_DIAGNOSED, _LAST_DIAGNOSED = 16, 64
# One fault can hide another.
_MOST_ROUNDS = 3
# Settings for single layers gain a dB or two, and take longest to find.
_REACH_OF_LAYER_SETTINGS_DB = 6.0


def tune(task: TuningTask, engine: str) -> tuple[Tuning, list[Point]]:
    """The result, and the steps that led to it. `engine` names what `task.open_engine` opens."""
    tuner, halves = open_tuner(task)
    if task.goal.max_weight_bytes is None:
        _require_cost(task, relative_cost(tuner.plan(task.scheme)))
    transforms, survey = GlobalTransforms(tuner), Survey(tuner)
    point = tuner.start(task.scheme)
    errors = task.errors(task.scheme, halves.searched.take(_FIRST_DIAGNOSED), False)
    point = apply_fixes(tuner, point, errors, only_cheap=True)
    for remaining in reversed(range(_MOST_ROUNDS)):
        point = lower_layers(tuner, survey, point)
        _require_cost(task, point.figures.cost)
        point = condense(tuner, _search(tuner, transforms, survey, point))
        errors = task.errors(point.scheme, halves.both.take(_LAST_DIAGNOSED), True)
        if not remaining or (fixed := apply_fixes(tuner, point, errors, only_cheap=False)) is point:
            break
        point = fixed
    return summarize(task, tuner, point, errors, halves.method, engine), point.trail


def _require_cost(task: TuningTask, cost: float) -> None:
    if task.goal.max_cost is not None and cost > task.goal.max_cost * (1 + 1e-9):
        raise InputError(
            f"schemes.{task.name} costs {cost:.3f}, more than tune.max_cost, and `tune` never lowers a precision "
            "to save cost. Start from `precision: int8`, which costs 1, or raise max_cost."
        )


def _search(tuner: Tuner, transforms: GlobalTransforms, survey: Survey, point: Point) -> Point:
    """Free changes go on until the goal is met with a margin. Cost is spent only if the goal itself is missed."""
    given = point.trail[0].scheme

    def settle_layers(point: Point, before_raising: bool = False) -> Point:
        if tuner.goal.is_cost_only:  # both will be tried, and GPTQ leaves no weights that need a rule
            return improve_layers(tuner, survey, transforms.fit_weights(point), given, before_raising)
        is_far = tuner.goal.excess_db(point.score, margin=False) > _REACH_OF_LAYER_SETTINGS_DB
        if not (before_raising and is_far):
            point = improve_layers(tuner, survey, point, given, before_raising)
        return point if tuner.is_done(point) else transforms.fit_weights(point, before_raising)

    def adjust(point: Point) -> Point:
        point = transforms.improve(point)
        return point if tuner.is_done(point) else settle_layers(point)

    may_raise = tuner.goal.affords(point.figures.cost * (1 + 1e-6)) and not tuner.goal.is_size_only
    for _ in range(2):
        point = transforms.improve(point, before_raising=may_raise)
    must_raise = may_raise and not tuner.is_done(point, margin=False)
    if must_raise and (raised := raise_between_products(tuner, survey, point)) is not point:
        point = transforms.improve(raised, before_raising=True)
    if not tuner.is_done(point):
        point = settle_layers(point, before_raising=may_raise)
    if may_raise and not tuner.is_done(point, margin=False):
        raised = raise_layers(tuner, survey, point, adjust)
        if tuner.is_done(raised) and raised.figures.cost < point.figures.cost + NEGLIGIBLE_COST:
            return raised
        improved = transforms.improve(raised, until_done=False)
        point = raised if improved is raised else _with_fewer_raised(tuner, raised, improved)
    # A last round reaches the layers that are the noisiest now.
    return point if tuner.is_done(point, margin=False) else settle_layers(point)


def _with_fewer_raised(tuner: Tuner, raised: Point, improved: Point) -> Point:
    """Transforms that the raised layers' noise had drowned out may stand in for the last steps of raising."""
    late = [point.change for point in improved.trail[len(raised.trail) :]]
    best = raised if tuner.is_done(raised) else improved
    while raised.change.kind == "precision" and raised.previous and tuner.is_done(best):
        raised = candidate = raised.previous
        for change in late:
            candidate = tuner.attempt(candidate, change)
        if not tuner.is_done(candidate):
            break
        best = candidate
    return best
