"""From schemes to plans, with as few passes over the calibration data as they allow."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from quantscope.config.scheme import Scheme
from quantscope.config.shortfall import largest_shortfall
from quantscope.core import InputError, Precision, Sample, listing
from quantscope.model import Network, Recorded
from quantscope.quant.compiler_calibration import CompilerCalibration, Settings
from quantscope.quant.memo import Memo
from quantscope.quant.multipliers import with_multiplier_errors
from quantscope.quant.plan import Plan
from quantscope.quant.planner import make_plan
from quantscope.quant.scales import needs_bias
from quantscope.quant.settings import LayerSettings
from quantscope.quant.transforms.bias import can_correct
from quantscope.quant.transforms.masks import Clamp, requested_clamps
from quantscope.quant.transforms.request import Rescaling
from quantscope.quant.transforms.variant import Variant
from quantscope.quant.transforms.verify import TransformRefused
from quantscope.quant.weights import InputStatistics
from quantscope.targets.profile import Target

# Each holds its own copy of the weights that it changed.
_KEPT_RESCALINGS = 6


@dataclass(frozen=True)
class ResolvedScheme:
    """A scheme with its rules applied and its encodings read. `notes` go into the report.

    `target` replaces the config's where the scheme has its own rules for scales, and `compiler` its own calibration.
    """

    scheme: Scheme
    settings: Mapping[str, LayerSettings]
    recorded: Recorded | None = None
    notes: tuple[str, ...] = ()
    target: Target | None = None
    compiler: CompilerCalibration | None = None


class SchemePlanner:
    """A maker of plans from one set of calibration samples, which reuses whatever two of them have in common.

    Schemes with the same masks share a pass over the samples. Rescaled channels cost another only for a calibration
    method that needs histograms. Plans with the same transforms have the very same `network`.

    The first pass collects all that any scheme could need, unless `expected` lists the schemes to come.
    """

    def __init__(
        self,
        network: Network,
        target: Target,
        samples: Sequence[Sample],
        progress: bool = False,
        expected: Collection[ResolvedScheme] | None = None,
    ) -> None:
        self._network = network
        self._target = target
        self._clamped: dict[tuple[Clamp, ...], Variant] = {
            (): Variant(network, samples, "calibrating" if progress else None)
        }
        self._rescaled: dict[tuple[tuple[Clamp, ...], Rescaling], Variant] = {}
        self._calibrated: dict[tuple[CompilerCalibration, str], Settings] = {}
        self._expects_histograms = expected is None or any(map(_needs_histograms, expected))
        self._expects_moments = expected is None or any(map(_needs_moments, expected))

    def plan(self, scheme: ResolvedScheme) -> Plan:
        """Raises `TransformRefused` if a transform would change the fp32 function."""
        return self._planned(self._as_compiled(scheme, scheme.compiler) if scheme.compiler else scheme)

    def _as_compiled(self, scheme: ResolvedScheme, compiler: CompilerCalibration) -> ResolvedScheme:
        covered, notes = compiler.covered(scheme.settings), scheme.notes
        if changed := sorted(scheme.settings.keys() - covered, key=list(scheme.settings).index):
            notes += (
                f"The scheme's own keys or rules change {listing(changed)}. Their ranges and biases are from the float "
                f"model, and not from {compiler.calibrator.title}.",
            )
        key = compiler, (scheme.target or self._target).model_dump_json()
        if covered and key not in self._calibrated:
            self._calibrated[key] = compiler.calibrator.calibrated(
                dict(compiler.start),
                # Each of these plans has other weight codes, which are not worth keeping.
                lambda settings: self._planned(replace(scheme, settings=settings), Memo()),
                self._clamped[()].samples,
            )
        settings = dict(scheme.settings)
        for name in covered:
            found = self._calibrated[key][name]
            settings[name] = replace(settings[name], range=found.range, bias=found.bias)
        return replace(scheme, settings=settings, notes=notes)

    def _planned(self, scheme: ResolvedScheme, memo: Memo | None = None) -> Plan:
        settings, target = scheme.settings, scheme.target or self._target
        clamps = requested_clamps(self._network, settings)
        variant = self._variant(scheme, clamps)
        # Any layer that asks gets a bias, whatever its precision, so that the network does not depend on that.
        asking = (layer for layer in variant.network.layers if settings[layer.name].bias_correction)
        biased = [layer for layer in asking if can_correct(layer, variant.network, target)]
        truncating = [
            layer
            for layer in variant.network.layers
            if not scheme.recorded and needs_bias(layer, variant.network, target)
            if can_correct(layer, variant.network, target)
        ]
        network = variant.network_with_biases({layer.name for layer in (*biased, *truncating)})
        statistics = {
            layer.name: InputStatistics(layer.nodes[0], moments, variant.hessians)
            for layer in variant.network.layers
            if settings[layer.name].reads_input_statistics and (moments := variant.input_moments(layer))
        }
        fitted = {name for name in statistics if settings[name].weight_quantizer.reads_inputs}
        variant.hessians.expect(statistics[name].node for name in fitted)
        corrected = any(settings[layer.name].corrects_bias for layer in biased)
        distributions = variant.seen.distributions
        plan = make_plan(
            network, target, settings, distributions, scheme.recorded, statistics=statistics, memo=memo or variant.memo
        )
        variant.hessians.release()
        plan = with_multiplier_errors(plan)
        owners = {name: layer.tensor for layer in network.layers for name in network.inner_tensors(layer)}
        added = {name: tensor for name, tensor in owners.items() if name not in self._network.shapes}
        notes = (*scheme.notes, *variant.notes, *_idle_transforms(settings, bool(clamps), corrected), *plan.notes)
        notes += tuple(_rounded_to_nearest(plan, settings, fitted))
        kinds = ((one.layer.op, one.precision.name) for one in plan.layers)
        if shortfall := largest_shortfall(target.shortfalls, kinds):
            notes += (shortfall.sentence(target.name),)
        masks = frozenset(clamp.node.writes[0] if clamp.node else clamp.tensor for clamp in clamps)
        asked = scheme.scheme.precision
        plan = replace(plan, asks_integers=asked is None or Precision.named(asked).is_integer)
        return replace(plan, notes=notes, channel_factors=variant.factors, clamped_masks=masks, added_tensors=added)

    def plan_all(self, schemes: Mapping[str, ResolvedScheme]) -> dict[str, Plan]:
        plans = {}
        for name, scheme in schemes.items():
            try:
                plans[name] = self.plan(scheme)
            except TransformRefused as error:
                raise TransformRefused(f"schemes.{name}: {error}") from error
        return plans

    def _variant(self, scheme: ResolvedScheme, clamps: tuple[Clamp, ...]) -> Variant:
        original = self._clamped[()]
        if not original.samples and (clamps or _needs_moments(scheme)):
            raise InputError(
                "Repairs are fitted and checked on calibration data, and so is GPTQ. Remove `calibration: none`."
            )
        if clamps not in self._clamped:
            self._clamped[clamps] = original.clamped(clamps)
        variant = self._clamped[clamps]
        histograms, moments = _needs_histograms(scheme), _needs_moments(scheme)
        if moments or any(layer.precision and layer.precision.is_integer for layer in scheme.settings.values()):
            variant.calibrate(histograms or self._expects_histograms, moments or self._expects_moments)
        if request := Rescaling.of(self._network, scheme.settings):
            key = clamps, request
            variant = self._rescaled.pop(key) if key in self._rescaled else variant.rescaled(request)
            self._rescaled[key] = variant  # last, as the most recently used
            if len(self._rescaled) > _KEPT_RESCALINGS:
                del self._rescaled[next(iter(self._rescaled))]
            variant.calibrate(histograms, moments=False)
        return variant


def plan_schemes(
    network: Network,
    target: Target,
    schemes: Mapping[str, ResolvedScheme],
    samples: Sequence[Sample],
    progress: bool = False,
) -> dict[str, Plan]:
    return SchemePlanner(network, target, samples, progress, expected=schemes.values()).plan_all(schemes)


def _needs_histograms(scheme: ResolvedScheme) -> bool:
    return any(layer.calibration.method != "minmax" for layer in scheme.settings.values())


def _needs_moments(scheme: ResolvedScheme) -> bool:
    return any(layer.equalize or layer.smooth or layer.reads_input_statistics for layer in scheme.settings.values())


def _rounded_to_nearest(plan: Plan, settings: Mapping[str, LayerSettings], fitted: Collection[str]) -> Iterator[str]:
    asking = [one for one in plan.layers if settings[one.layer.name].weight_quantizer.reads_inputs]
    left = [one.layer.name for one in asking if one.weight and one.precision.is_integer]
    if asking and not fitted:
        yield "`weight_rounding` changed nothing: no layer that it was set for sums its input with integer weights."
    elif left := [name for name in left if name not in fitted]:
        yield (
            "GPTQ takes a kernel or a matrix that is the second factor of a product. "
            f"The weights of {listing(left)} were rounded to nearest."
        )


def _idle_transforms(settings: Mapping[str, LayerSettings], clamped: bool, corrected: bool) -> Iterator[str]:
    if not clamped and any(layer.clamp_masks for layer in settings.values()):
        yield "`clamp_masks` changed nothing: no layer that it was set for carries a mask constant to a softmax."
    if not corrected and any(layer.bias_correction for layer in settings.values()):
        yield "`bias_correction` changed nothing: no layer that it was set for has integer weights and room for a bias."
