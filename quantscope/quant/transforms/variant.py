"""The network as some transforms leave it, with what calibration shows of it and the work done on its weights."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from quantscope.core import Array, Sample
from quantscope.model import Layer, Network
from quantscope.quant.calibration import Observations, observe
from quantscope.quant.hessians import Hessians
from quantscope.quant.memo import Memo
from quantscope.quant.moments import Moments
from quantscope.quant.transforms.bias import with_biases
from quantscope.quant.transforms.flow import find_flow
from quantscope.quant.transforms.masks import Clamp, clamp_constants
from quantscope.quant.transforms.request import Rescaling
from quantscope.quant.transforms.rescale import rescale
from quantscope.quant.transforms.verify import SAME_FUNCTION_DB, TransformRefused, least_agreement

# Clamping is an approximation, and the comparison with the baseline counts its error. Past this, it is a mistake.
_LEAKING_MASK_DB = 30
_CHECKED_SAMPLES = 4
# Masks differ from sample to sample, and some samples have none.
_CHECKED_MASK_SAMPLES = 8


@dataclass(eq=False)
class Variant:
    """A network after some PTQ transforms, with its calibration statistics.

    `factors` say by how much each rescaled tensor's channels exceed the baseline's. `floors` clamp model inputs.
    """

    network: Network
    samples: Sequence[Sample]
    label: str | None
    factors: Mapping[str, Array] = field(default_factory=dict)
    floors: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    seen: Observations = field(default_factory=Observations)
    memo: Memo = field(default_factory=Memo)

    def calibrate(self, histograms: bool, moments: bool) -> None:
        """Add to `seen` whatever it lacks, in one pass over the samples."""
        known, tensors = self.seen.distributions, list(self.network.layer_of)
        if not moments or self.seen.moments:
            moments = False
            tensors = [name for name in tensors if name not in known or (histograms and not known[name].histogram)]
        if not tensors or not self.samples:
            return
        binned = tensors if histograms else ()
        more = observe(
            self.network, self.samples, tensors, binned, moments=moments, floors=self.floors, label=self.label
        )
        # Ranges that were in use stay as they are, so that a plan does not depend on which were made before it.
        distributions = {
            name: replace(known[name], histogram=known[name].histogram or values.histogram) if name in known else values
            for name, values in more.distributions.items()
        }
        self.seen = Observations({**known, **distributions}, self.seen.moments or more.moments)

    def input_moments(self, layer: Layer) -> Moments | None:
        """Of the channels that a layer's constant weights sum over, if they do so over an activation."""
        axis = self.network.input_axis(layer)
        return self.seen.moments.get((layer.nodes[0].inputs[0], axis)) if axis >= 0 else None

    @cached_property
    def hessians(self) -> Hessians:
        return Hessians(self.network, self.samples, self.floors, self.label)

    def clamped(self, clamps: tuple[Clamp, ...]) -> "Variant":
        network = clamp_constants(self.network, clamps)
        floors = {clamp.tensor: clamp.level for clamp in clamps if clamp.node is None}
        agreement, tensor = least_agreement(self.network, network, self.samples[:_CHECKED_MASK_SAMPLES], floors=floors)
        level = max(clamp.wanted for clamp in clamps)
        evidence = f"`clamp_masks: {level:g}` alone takes {tensor!r} to {agreement:.1f} dB from the fp32 model"
        if agreement < _LEAKING_MASK_DB:
            raise TransformRefused(
                f"{evidence}: masked scores still count, or a row is masked whole. "
                f"Try {4 * level:g}, or keep the layers up to the softmax in fp32."
            )
        notes = (f"{evidence}; the figures include that.",) if agreement < SAME_FUNCTION_DB else ()
        return Variant(network, self.samples, self.label, floors=floors, notes=notes, memo=self.memo)

    def rescaled(self, request: Rescaling) -> "Variant":
        """This variant must have been calibrated, with moments."""
        flow = find_flow(self.network, request.fixed)
        equalized, strengths = request.variables(self.network, flow)
        notes = self.notes
        if request.equalize and not equalized.any():
            notes += (_nowhere("equalize", "weights"),)
        if request.smooth and not strengths.any():
            notes += (_nowhere("smooth", "weights or a norm's gain"),)
        network, factors = rescale(self.network, flow, request.factors(self.network, flow, self.seen))
        if not factors:
            return replace(self, notes=notes)
        agreement, tensor = least_agreement(self.network, network, self.samples[:_CHECKED_SAMPLES], factors)
        if agreement < SAME_FUNCTION_DB:
            raise TransformRefused(
                f"Rescaling channels would change the fp32 model: {tensor!r} is only {agreement:.1f} dB from it. "
                "Turn `equalize` and `smooth` off for the layers before it, and please report this."
            )
        return replace(self, network=network, factors=factors, notes=notes, seen=self.seen.scaled(factors), memo=Memo())

    def network_with_biases(self, layers: Collection[str]) -> Network:
        """Adding zeros changes no tensor, so all that is known of this variant holds for that network too."""
        lacking = frozenset(layer.name for layer in self.network.layers if layer.name in layers and not layer.bias)
        return self.memo.call(with_biases, self.network, lacking) if lacking else self.network


def _nowhere(key: str, source: str) -> str:
    return (
        f"`{key}` changed nothing: no channel that it was set for leads from {source} into weights alone, through "
        "operators that a scale passes (Relu, ReLU6, pooling, Add; not Sigmoid, GELU or a norm's input)."
    )
