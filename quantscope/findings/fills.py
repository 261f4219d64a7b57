"""`mask_constant` outside attention: a huge value, meant never to win a maximum or a minimum, sets a range."""

from quantscope.findings import fixes
from quantscope.findings.clipping import range_rule
from quantscope.findings.scheme_evidence import Candidate, MeasuredScheme
from quantscope.model import Layer, operators, value_inputs

_FILLS = operators.JOINS | {"Pad"}
# The constant is this many times the real values.
_HUGE = 30


def fill_candidate(measured: MeasuredScheme, masked: list[Layer]) -> tuple[Candidate | None, list[Layer]]:
    """The candidate, and the layers whose trouble it explains. On the real values' range, the fill saturates."""
    evidence, rules, layers = {}, [], []
    for layer in measured.network.layers:
        if layer.op not in _FILLS or layer in masked or layer.tensor not in measured.steps:
            continue
        real = [measured.plan.baseline_encoding(name).real_range for name in layer.inputs if name in measured.steps]
        if not real:
            continue
        low, high = min(float(ends[0].min()) for ends in real), max(float(ends[1].max()) for ends in real)
        fill, step = _fill(measured, layer), float(measured.plan.baseline_encoding(layer.tensor).scale.max())
        if (
            abs(fill) < _HUGE * max(-low, high)
            or step * 2 ** measured.plan.encodings[layer.tensor].bits < abs(fill) / 2
        ):
            continue
        evidence[layer.name] = (
            f"{layer.op} fills in {fill:.3g}, which stretches the grid to steps of {step:.3g}, "
            f"while real values reach only {max(-low, high):.3g}"
        )
        rules.append(range_rule(measured, layer, float(f"{low:.3g}"), float(f"{high:.3g}")))
        layers.append(layer)
    if not layers:
        return None, []
    in_float = fixes.in_float(measured, [*layers, *measured.reading(layers)], ("fp32",))
    return Candidate("mask_constant", evidence, [{"layers": rules}, *in_float]), layers


def _fill(measured: MeasuredScheme, layer: Layer) -> float:
    """The largest of its float constants."""
    constants = measured.network.graph.constants
    arrays = (constants[name] for name in value_inputs(layer.nodes[0]) if name in constants)
    ends = [float(end) for one in arrays if one.dtype.kind == "f" and one.size for end in (one.min(), one.max())]
    return max(ends, key=abs, default=0.0)
