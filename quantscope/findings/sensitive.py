"""`sensitive_layer`: the outputs or a metric are ruined, and no known cause accounts for it."""

from collections.abc import Iterator, Sequence

import numpy as np

from quantscope.findings.evaluation import (
    RUINED_DB,
    Evaluation,
    describe,
    metric_gains,
    tensor_gains,
    tensor_losses,
)
from quantscope.findings.scheme_evidence import Fix, MeasuredScheme, combined
from quantscope.findings.widening import BROKEN, Share, WideningSearch
from quantscope.quant import cost
from quantscope.results import Finding

# A repaired output is this far clear of being ruined.
_MARGIN_DB = 3.0


def sensitive_finding(measured: MeasuredScheme, known: Sequence[Fix]) -> Finding | None:
    """`known` are the fixes of the other errors. It looks at what they leave, and its own fix includes them."""
    if not (judged := measured.judged) or (left := measured.evaluated(known)) is None:
        return None
    tensors, metrics = [name for name in judged if left.is_under(name, RUINED_DB)], left.ruined_metrics()
    if not tensors and not metrics:
        return None
    remaining = measured.with_fixes(known)
    search = WideningSearch(remaining, tensors or judged, left, by_channel=not tensors)
    damage = ("Even with the other findings fixed, " if known else "The damage is severe: ") + _damage(left, tensors)
    ranking = search.ranking() if search.shows_damage else []
    if not ranking:
        return _unexplained(measured, damage)
    found = _best_fix(measured, known, search.proposals(ranking), left, tensors)
    origin = f"{damage}. {_origin(ranking)}"
    layer = ranking[0].layer.name
    if found is None:
        message = f"{origin}; no setting of this target and config that was tried repairs it."
        return Finding(kind="sensitive_layer", severity="error", layer=layer, message=message)
    fix, after = found
    gains = [*tensor_gains(measured.run, after, tensors or judged), *metric_gains(measured.run, after)]
    gains += tensor_losses(measured.run, after, judged)
    costs = " to ".join(f"{cost.relative_cost(plan):.2f}" for plan in (measured.plan, measured.with_fixes([fix]).plan))
    effect = f"takes {describe(gains)}, and the cost" if gains else "takes the cost"
    message = f"{origin}; the fix{', which includes the others,' if known else ''} {effect} from {costs}."
    return Finding(kind="sensitive_layer", severity="error", layer=layer, message=message, fix=fix, gains=gains)


def _damage(left: Evaluation, tensors: Sequence[str]) -> str:
    parts = []
    for name in tensors[:1]:
        figure = left.figure(name, "sqnr_db")
        parts.append(
            f"{name!r} is not finite or has another shape" if figure is None else f"{name!r} has {figure:.1f} dB"
        )
    for name in left.ruined_metrics()[:1]:
        value, delta = left.metrics[name].value or 0, left.metrics[name].delta or 0
        parts.append(f"{name} is {value:.3g}, against the baseline's {value - delta:.3g}")
    return " and ".join(parts)


def _unexplained(measured: MeasuredScheme, damage: str) -> Finding:
    """Where the simulation is sound, the run's own layers still show which one departs most from its float form."""
    local = {name: one.sqnr_db for name, one in measured.statistics.local.items() if one.sqnr_db is not None}
    worst = min(local, key=local.__getitem__, default=None)
    message = (
        f"{damage}, but simulating the scheme's roundings on a few samples does not show that. Look at the engine's "
        "own arithmetic, at weights that came rounded in the model's file, or at rare samples."
    )
    if worst is None:
        return Finding(kind="sensitive_layer", severity="error", layer=None, message=message)
    message += f" This layer has the lowest local SQNR, {local[worst]:.1f} dB."
    return Finding(
        kind="sensitive_layer", severity="error", layer=measured.network.layer_of[worst].name, message=message
    )


def _best_fix(
    measured: MeasuredScheme, known: Sequence[Fix], proposals: Iterator[Fix], left: Evaluation, tensors: Sequence[str]
) -> tuple[Fix, Evaluation] | None:
    """The first that repairs the damage in a whole evaluation, or else the one that helps most there."""
    best, metrics = None, left.ruined_metrics()
    for fix in (combined([*known, one]) for one in proposals):
        if (after := measured.evaluated([fix])) is None:
            continue
        # A loss that is no longer certain may still be large.
        is_back = not after.ruined_metrics() and all(after.loss(name) < left.loss(name) / 3 for name in metrics)
        if is_back and not any(after.is_under(name, RUINED_DB + _MARGIN_DB) for name in tensors):
            return fix, after
        so_far = best[1] if best else left
        helps = any(gain.figure == "sqnr_db" for gain in tensor_gains(so_far, after, tensors))
        if helps or any(after.loss(name) < so_far.loss(name) - left.loss(name) / 3 for name in metrics):
            best = fix, after
    return best


def _origin(ranking: Sequence[Share]) -> str:
    worst, total = ranking[0], sum(one.error for one in ranking)
    start = f"It starts at this {worst.layer.op}, whose rounded {worst.part}"
    if worst.error >= BROKEN:
        return f"{start} alone break the outputs"
    count = int(np.searchsorted(np.cumsum([one.error for one in ranking]), 0.8 * total)) + 1
    others = [f"the {one.part} of {one.layer.name!r} ({one.error / total:.0%})" for one in ranking[1:count]]
    layers = len({one.layer for one in ranking[:count]})
    rest = f", followed by {' and '.join(others[:2])}" if others else ""
    spread = f"; it takes {layers} layers to explain four fifths" if len(others) > 2 else ""
    return f"{start} give {worst.error / total:.0%} of the error{rest}{spread}"
