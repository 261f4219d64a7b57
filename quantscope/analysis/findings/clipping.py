"""`clipping`: the evaluation data goes beyond a range."""

from quantscope.analysis.findings import fixes
from quantscope.analysis.findings.case import Case, Fix, Suspect
from quantscope.core.statistics import EXACT_DB, decibels
from quantscope.model.layers import Layer

_SUSPECT_DB = 25
# The fix also widens ranges that clip less, since they would be the next limit.
_WIDENED_DB = 45
_MARGIN = 1.1


def clipping_suspect(case: Case) -> Suspect | None:
    figures = {name: _clipping_db(case, name) for name in case.steps}
    clipped: dict[Layer, str] = {}
    for name in sorted(figures, key=figures.__getitem__):
        if figures[name] < _SUSPECT_DB:
            clipped.setdefault(case.encoder(name), name)
    if not clipped:
        return None
    first = case.first_of(clipped)
    evidence = {layer.name: _evidence(case, name, figures[name]) for layer, name in clipped.items() if layer in first}
    widened = {case.encoder(name) for name, figure in figures.items() if figure < _WIDENED_DB}
    layers = [layer for layer in case.network.layers if layer in widened and layer.tensor in case.steps]
    candidates: list[Fix] = []
    if case.scheme.calibration and case.scheme.calibration.method != "minmax":
        candidates.append({"calibration": "minmax"})
    if any(rule.calibration for rule in case.scheme.layers):
        candidates += fixes.rules(case, layers, calibration="minmax")
    candidates.append({"layers": [_covering_rule(case, layer) for layer in layers]})
    return Suspect("clipping", evidence, candidates)


def _clipping_db(case: Case, tensor: str) -> float:
    figure = decibels(case.statistics.layers[tensor].signal, case.statistics.profiles[tensor].clipping_noise)
    return EXACT_DB if figure is None else figure


def _evidence(case: Case, tensor: str, figure: float) -> str:
    profile, measured = case.statistics.profiles[tensor], case.statistics.layers[tensor]
    low, high = case.plan.baseline_encoding(tensor).real_range
    return (
        f"The data spans [{profile.low:.3g}, {profile.high:.3g}] but the range is [{low.min():.3g}, {high.max():.3g}], "
        f"so {measured.percent(measured.clipped):.2g}% of the values clip, which alone leaves {figure:.1f} dB"
    )


def _covering_rule(case: Case, layer: Layer) -> Fix:
    planned = case.plan.by_name[layer.name]
    profiles = [case.statistics.profiles[name] for name in layer.outputs if name in case.steps]
    ends = min(0, *(profile.low for profile in profiles)), max(0, *(profile.high for profile in profiles))
    low, high = (float(f"{end * _MARGIN:.3g}") for end in ends)
    if layer.tensor in case.network.mask_levels:  # the profile leaves masked values out, and they need their codes
        low = min(low, float(f"{planned.outputs[layer.tensor].real_range[0].min():.3g}"))
    precision = {"precision": planned.precision.name} if planned.is_recorded else {}
    return {"match": layer.name, **precision, "range": [low, high]}
