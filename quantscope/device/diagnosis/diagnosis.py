"""Everything that is learnt about a trace without the baseline."""

from dataclasses import dataclass, replace

from quantscope.device.diagnosis.expect import Expectation, hold_against
from quantscope.device.diagnosis.gains import fit_gains
from quantscope.device.diagnosis.layer_check import LayerResult
from quantscope.device.diagnosis.layer_order import check_tensors
from quantscope.device.diagnosis.noise_model import Assumptions
from quantscope.device.diagnosis.other_weights import blame_other_weights
from quantscope.device.diagnosis.view import DeviceView
from quantscope.device.matching.forecast import computes
from quantscope.device.matching.matched import MatchedTrace
from quantscope.quant import Plan
from quantscope.targets.profile import Target


@dataclass(frozen=True)
class Diagnosis:
    """A trace's layer checks."""

    view: DeviceView
    results: dict[str, LayerResult]
    expectation: Expectation | None

    @property
    def matched(self) -> MatchedTrace:
        return self.view.matched


def coverage(matched: MatchedTrace) -> float:
    """The share of the layers that compute whose result the trace holds, be it before their bias or activation."""
    layers = [layer for layer in matched.network.layers if computes(layer)]
    return sum(map(matched.holds, layers)) / len(layers) if layers else 1.0


def diagnose(matched: MatchedTrace, positions: range, target: Target, plan: Plan | None) -> Diagnosis:
    """`plan` is the scheme that the device is expected to run."""
    view = DeviceView(matched, positions)
    fit_gains(view)
    expectation = hold_against(plan, view) if plan else None
    cleared = [name for name, tally in expectation.tallies.items() if tally.is_reproduced] if expectation else []

    cleared += expectation.exact_floats if expectation else []
    coarsest = min((one.bits for one in target.activation_formats if one.is_integer), default=None)
    if plan and expectation and not expectation.mismatches:
        hidden_bits = min((one.bits for one in plan.encodings.values() if one.is_integer), default=None)
    else:  # a trace that shows most layers shows their precision too
        hidden_bits = view.narrowest if coverage(matched) >= 0.5 else coarsest
    results = check_tensors(view, Assumptions(target, hidden_bits, expectation.weights if expectation else {}), cleared)
    results |= blame_other_weights(view, results)
    if expectation:
        results |= _blame_deviants(matched, expectation, results)
    return Diagnosis(view, results, expectation)


def _blame_deviants(
    matched: MatchedTrace, expectation: Expectation, results: dict[str, LayerResult]
) -> dict[str, LayerResult]:
    """Layers whose codes are not the scheme's, unless another fault explains that."""
    inputs_are_wrong = any(result.blame == "inputs" for result in results.values())
    blamed = {}
    deviant = [name for name, result in results.items() if expectation.deviates(name, result.variance)]
    for name in deviant:
        result, tally = results[name], expectation.tallies[name]
        if result.blame or result.bypasses or (inputs_are_wrong and matched.segment(name).model_inputs):
            continue
        remark = (
            f"{tally.mismatched:,} of its {tally.codes:,} codes differ from the scheme's, by up to "
            f"{tally.largest} step(s), and no rounding rule explains it."
        )
        if len(deviant) > max(1, len(expectation.tallies) / 2):
            remark += " Most layers differ, so first check that the scheme has the device's weights and biases."
        blamed[name] = replace(result, blame="device", remark=remark, is_blind=False)
    return blamed
