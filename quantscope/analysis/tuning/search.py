"""The order of the search: free repairs on the whole scheme, then on single layers, then precision."""

from quantscope.analysis.tuning.global_repairs import GlobalRepairs
from quantscope.analysis.tuning.layer_repairs import improve_layers
from quantscope.analysis.tuning.path import Point, Trials
from quantscope.analysis.tuning.raising import NEGLIGIBLE_COST, raise_layers
from quantscope.analysis.tuning.sources import Survey
from quantscope.core.config.scheme import Scheme


def search(trials: Trials, scheme: Scheme) -> Point:
    """Free changes go on until the goal is met with a margin. Cost is spent only if the goal itself is missed."""
    repairs, survey = GlobalRepairs(trials), Survey(trials)

    def repair_again(point: Point) -> Point:
        point = improve_layers(trials, survey, point, scheme, before_raising=False)
        return repairs.improve(point)

    point = trials.start(scheme)
    may_raise = trials.goal.affords(point.figures.cost * (1 + 1e-6))
    for _ in range(2):
        point = repairs.improve(point, before_raising=may_raise)
    if not trials.is_done(point):
        point = improve_layers(trials, survey, point, scheme, before_raising=may_raise)
    if may_raise and not trials.is_done(point, margin=False):
        raised = raise_layers(trials, survey, point, repair_again)
        if trials.is_done(raised) and raised.figures.cost < point.figures.cost + NEGLIGIBLE_COST:
            return raised
        repaired = repairs.improve(raised, until_done=False)
        point = raised if repaired is raised else _with_fewer_raised(trials, raised, repaired)
    # A last round reaches the layers that are the noisiest now.
    if trials.is_done(point, margin=False):
        return point
    return improve_layers(trials, survey, point, scheme, before_raising=False)


def _with_fewer_raised(trials: Trials, raised: Point, repaired: Point) -> Point:
    """Repairs that the raised layers' noise had drowned out may stand in for the last steps of raising."""
    late = [point.change for point in repaired.trail[len(raised.trail) :]]
    best = raised if trials.is_done(raised) else repaired
    while raised.change.kind == "precision" and raised.previous and trials.is_done(best):
        raised = candidate = raised.previous
        for change in late:
            candidate = trials.attempt(candidate, change)
        if not trials.is_done(candidate):
            break
        best = candidate
    return best
