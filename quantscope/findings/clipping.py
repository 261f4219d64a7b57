"""`clipping`: the evaluation data goes beyond a range."""

from collections.abc import Mapping

from quantscope.compare.profile import Profile
from quantscope.core import EXACT_DB, decibels
from quantscope.findings import fixes
from quantscope.findings.scheme_evidence import Candidate, Fix, MeasuredScheme
from quantscope.model import Layer
from quantscope.quant.distribution import Distribution

_CANDIDATE_DB = 25
# The fix also widens ranges that clip less, since they would be the next limit.
_WIDENED_DB = 45
_MARGIN = 1.1
_SEVERE_DB, _COVERED_SAMPLES = 15, 64


def clipping_candidate(measured: MeasuredScheme) -> Candidate | None:
    figures = {name: _clipping_db(measured, name) for name in measured.steps}
    clipped: dict[Layer, str] = {}
    for name in sorted(figures, key=figures.__getitem__):
        if figures[name] < _CANDIDATE_DB:
            clipped.setdefault(measured.encoder(name), name)
    if not clipped:
        return None
    first = measured.first_of(clipped)
    evidence = {
        layer.name: _evidence(measured, name, figures[name]) for layer, name in clipped.items() if layer in first
    }
    widened = {measured.encoder(name) for name, figure in figures.items() if figure < _WIDENED_DB}
    layers = [layer for layer in measured.network.layers if layer in widened and layer.tensor in measured.steps]
    candidates: list[Fix] = []
    if measured.scheme.calibration and measured.scheme.calibration.method != "minmax":
        candidates.append({"calibration": "minmax"})
    if any(rule.calibration for rule in measured.scheme.layers):
        candidates += fixes.rules(measured, layers, calibration="minmax")
    seen = _wider_look(measured)
    candidates.append({"layers": [_covering_rule(measured, layer, seen) for layer in layers]})
    widened |= {measured.encoder(name) for name, values in seen.items() if _is_beyond(measured, name, values)}
    if len(more := [layer for layer in measured.network.layers if layer in widened and layer.tensor in seen]) > len(
        layers
    ):
        candidates.append({"layers": [_covering_rule(measured, layer, seen) for layer in dict.fromkeys(layers + more)]})
    return Candidate("clipping", evidence, candidates)


def _wider_look(measured: MeasuredScheme) -> dict[str, Distribution]:
    """Ranges that cover the compared samples may still clip others. Only severe damage is worth a look at those."""
    if not any(measured.run.is_under(name, _SEVERE_DB) for name in measured.judged):
        return {}
    first = range(min(len(measured.samples), _COVERED_SAMPLES))
    positions = {*first, *measured.run.noisiest_samples(measured.judged)[:_COVERED_SAMPLES]}
    unmasked = [name for name in measured.steps if name not in measured.network.mask_levels]
    return measured.distributions(measured.network, unmasked, sorted(positions))


def _is_beyond(measured: MeasuredScheme, tensor: str, values: Distribution) -> bool:
    low, high = measured.plan.baseline_encoding(tensor).real_range
    margin = (_MARGIN - 1) / 2 * (high.max() - low.min())
    return bool(values.low < low.min() - margin or values.high > high.max() + margin)


def _clipping_db(measured: MeasuredScheme, tensor: str) -> float:
    figure = decibels(measured.statistics.layers[tensor].signal, measured.statistics.profiles[tensor].clipping_noise)
    return EXACT_DB if figure is None else figure


def _evidence(measured: MeasuredScheme, tensor: str, figure: float) -> str:
    profile, seen = measured.statistics.profiles[tensor], measured.statistics.layers[tensor]
    low, high = measured.plan.baseline_encoding(tensor).real_range
    return (
        f"The data spans [{profile.low:.3g}, {profile.high:.3g}] but the range is [{low.min():.3g}, {high.max():.3g}], "
        f"so {seen.percent(seen.clipped):.3g}% of the values clip, which alone leaves {figure:.1f} dB"
    )


def _covering_rule(measured: MeasuredScheme, layer: Layer, seen: Mapping[str, Distribution]) -> Fix:
    planned = measured.plan.by_name[layer.name]
    spans: list[Profile | Distribution] = [seen[name] for name in layer.outputs if name in seen]
    spans += [measured.statistics.profiles[name] for name in layer.outputs if name in measured.steps]
    ends = min(0, *(span.low for span in spans)), max(0, *(span.high for span in spans))
    low, high = (float(f"{end * _MARGIN:.3g}") for end in ends)
    if layer.tensor in measured.network.mask_levels:  # the profile leaves masked values out, and they need their codes
        low = min(low, float(f"{planned.outputs[layer.tensor].real_range[0].min():.3g}"))
    return range_rule(measured, layer, low, high)


def range_rule(measured: MeasuredScheme, layer: Layer, low: float, high: float) -> Fix:
    planned = measured.plan.by_name[layer.name]
    precision = {"precision": planned.precision.name} if planned.is_recorded else {}
    return {"match": layer.name, **precision, "range": [low, high]}
