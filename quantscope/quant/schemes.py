"""From schemes to plans, with one pass over the calibration data for all of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from quantscope.core.config.scheme import Scheme
from quantscope.core.sample import Sample
from quantscope.core.target import Target
from quantscope.model.network import Network
from quantscope.model.passes.qdq import Recorded
from quantscope.quant.calibration import calibrate
from quantscope.quant.plan import Plan
from quantscope.quant.planner import make_plan
from quantscope.quant.settings import LayerSettings


@dataclass(frozen=True)
class ResolvedScheme:
    """A scheme with its rules applied and its encodings read. `notes` go into the report."""

    scheme: Scheme
    settings: Mapping[str, LayerSettings]
    recorded: Recorded | None = None
    notes: tuple[str, ...] = ()


def plan_schemes(
    network: Network,
    target: Target,
    schemes: Mapping[str, ResolvedScheme],
    samples: Sequence[Sample],
    progress: bool = False,
) -> dict[str, Plan]:
    settings = [layer for scheme in schemes.values() for layer in scheme.settings.values()]
    distributions = {}
    if samples and any(layer.precision and layer.precision.is_integer for layer in settings):
        needs_histograms = any(layer.calibration.method != "minmax" for layer in settings)
        histograms = network.layer_of if needs_histograms else ()
        distributions = dict(calibrate(network, samples, histograms, "calibrating" if progress else None))
    plans = {}
    for name, scheme in schemes.items():
        plan = make_plan(network, target, scheme.settings, distributions, scheme.recorded)
        plans[name] = replace(plan, notes=(*scheme.notes, *plan.notes))
    return plans
