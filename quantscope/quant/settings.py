"""Applies a scheme's rules to the layers, and checks them against the target. No data is needed for that."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from quantscope.config.scheme import Calibration, Rule, Scheme, WeightCalibration
from quantscope.core import FORMATS, InputError, Precision
from quantscope.core.formats import INT4, INT8
from quantscope.core.name_index import NameIndex
from quantscope.model import Layer, Network, operators
from quantscope.model.node_facts import is_depthwise
from quantscope.model.patterns import is_square
from quantscope.quant.gptq import GptqRounding
from quantscope.quant.selection import names_of, select_layers, selects_gate
from quantscope.quant.weights import NearestRounding, WeightQuantizer
from quantscope.targets.profile import Target

_UNBOUNDED = operators.REDUCTIONS | {"Exp", "Pow"}


@dataclass(frozen=True)
class LayerSettings:
    """A layer's options once all rules are applied. Without a `precision`, it keeps its recorded encodings.

    `ruled` are the keys that a rule set, as opposed to the scheme. With `falls_back`, it is fp32 because the target
    runs it on the CPU. `asked` is the scheme's own precision for a layer that computes in 16 bits, on a target where
    these spread. With `has_gate_range`, a rule gave a `range` to a gate that the target fuses away. `bias`
    holds the values that a compiler's own calibration gave the bias.
    """

    precision: Precision | None
    per_channel: bool
    calibration: Calibration
    weight_calibration: WeightCalibration
    range: tuple[float, float] | None
    ruled: frozenset[str]
    falls_back: bool = False
    has_gate_range: bool = False
    asks_per_channel: bool = False
    equalize: bool = False
    bias_correction: bool = False
    smooth: float | None = None
    clamp_masks: float | None = None
    weight_quantizer: WeightQuantizer = NearestRounding()  # noqa: RUF009
    asked: Precision | None = None
    bias: tuple[float, ...] | None = None
    block_size: int | None = None

    @property
    def is_calibrated(self) -> bool:
        return self.precision is not None and self.precision.is_integer and self.range is None

    @property
    def rewrites_graph(self) -> bool:
        return bool(self.equalize or self.smooth or self.clamp_masks)

    @property
    def corrects_bias(self) -> bool:
        return self.bias_correction and self.precision is not None and self.precision.is_integer

    @property
    def reads_input_statistics(self) -> bool:
        is_integer = self.precision is not None and self.precision.is_integer
        return is_integer and (self.bias_correction or self.weight_quantizer.reads_inputs)


def resolve_settings(scheme: Scheme, network: Network, target: Target, where: str) -> dict[str, LayerSettings]:
    """Settings by layer name. `where` starts any error message."""
    options = {layer.name: scheme.given() for layer in network.layers}
    ruled: dict[str, set[str]] = {layer.name: set() for layer in network.layers}
    gate_ranges = set()
    for rule, layers in _effective_rules(scheme, network, where):
        given = rule.given()
        ranged = layers if "range" in given else []
        gates = {layer.name for layer in ranged if selects_gate(rule, layer, network)}
        rangeless = gates | _inner_steps(ranged)
        gate_ranges |= gates
        for layer in layers:
            changes = {key: value for key, value in given.items() if key != "range" or layer.name not in rangeless}
            if "precision" in changes:
                is_integer = Precision.named(changes["precision"]).is_integer
                for replaced in ("activations", "weights", *(() if is_integer else ("range",))):
                    options[layer.name].pop(replaced, None)
            options[layer.name] |= changes
            ruled[layer.name].update(changes)

    settings = {}
    for layer in network.layers:
        place = f"{where}, layer {layer.name!r}" if ruled[layer.name] else where
        given = options[layer.name]
        settings[layer.name] = LayerSettings(
            _for_layer(_precision(given, target, place), layer, target, place),
            _per_channel(given.get("per_channel"), layer, network, target, place),
            given.get("calibration", Calibration()),
            given.get("weight_calibration", WeightCalibration()),
            given.get("range"),
            frozenset(ruled[layer.name]),
            has_gate_range=layer.name in gate_ranges,
            asks_per_channel=given.get("per_channel") is True,
            equalize=given.get("equalize", False),
            bias_correction=given.get("bias_correction", False),
            smooth=given.get("smooth") or None,
            clamp_masks=given.get("clamp_masks") or None,
            weight_quantizer=GptqRounding() if given.get("weight_rounding") == "gptq" else NearestRounding(),
            block_size=_block_size(given, layer, target, place),
        )
        _require_int4_scales(settings[layer.name], layer, target, place)
    amp = Precision.named("amp")
    for name in layers_kept_in_fp32(network):
        if settings[name].precision == amp:
            settings[name] = replace(settings[name], precision=Precision.named("fp32"))
    return settings


def _effective_rules(scheme: Scheme, network: Network, where: str) -> list[tuple[Rule, list[Layer]]]:
    """Each rule and its layers, in order, without the rules that a later one like it overwrites."""
    index = NameIndex(names_of(layer, network) for layer in network.layers)
    selections: dict[tuple[str | None, str | None], list[Layer]] = {}
    effective: dict[tuple[str | None, ...], tuple[Rule, list[Layer]]] = {}
    for number, rule in enumerate(scheme.layers):
        if (selector := (rule.match, rule.op)) not in selections:
            selections[selector] = select_layers(rule, network, index, f"{where}.layers.{number}")
        changes = rule.given()
        effective.pop(kind := (*selector, rule.precision, *changes), None)
        effective[kind] = rule, selections[selector]
    return list(effective.values())


def _inner_steps(layers: list[Layer]) -> set[str]:
    """The steps of a split norm whose last step is among the layers too. A `range` is for that one."""
    steps = [layer for layer in layers if layer.op != "LayerNormalization" and "LayerNormalization" in layer.node_ops]
    tensors = {layer.tensor for layer in steps}
    return {layer.name for layer in steps if layer.tensor.rpartition("/")[0] in tensors}


def _precision(given: Mapping[str, Any], target: Target, where: str) -> Precision | None:
    if "precision" not in given:
        if given:
            raise InputError(
                f"{where}: `{next(iter(given))}` replaces a recorded encoding. Add `precision` to its rule."
            )
        return None
    precision = Precision.named(given["precision"])
    for key in ("activations", "weights", "range"):
        if key in given and not precision.is_integer:
            raise InputError(
                f"{where}: `{key}` applies to integer layers, but the precision is {precision.name}. "
                "Set an integer `precision` with it."
            )
    weights, activations = (given.get(key, getattr(precision, key).name) for key in ("weights", "activations"))
    precision = replace(precision, weights=FORMATS[weights], activations=FORMATS[activations])
    target.require(precision, where)
    return precision


def _for_layer(precision: Precision | None, layer: Layer, target: Target, where: str) -> Precision | None:
    """Only the weights of a product have 4 bits. A table has one scale for all its rows, which needs 8."""
    if precision and precision.weights == INT4 and not (layer.weight and layer.op in operators.WEIGHTED):
        precision = replace(precision, weights=INT8)
        target.require(precision, where)
    return precision


def _require_int4_scales(settings: LayerSettings, layer: Layer, target: Target, where: str) -> None:
    is_int4 = settings.precision is not None and settings.precision.weights == INT4
    if is_int4 and not settings.per_channel and not target.weights.per_tensor_int4:
        raise InputError(
            f"{where}: target {target.name} has 4-bit weights only with a scale for each channel, and those of "
            f"{layer.name!r} have one. Remove `per_channel: false`, or give that layer `weights: int8`."
        )


def _block_size(given: Mapping[str, Any], layer: Layer, target: Target, where: str) -> int | None:
    size: int | None = given.get("block_size") or None
    if size and not target.weights.blocks:
        raise InputError(f"{where}: target {target.name} has no weight scales for blocks. Remove `block_size`.")
    if size and given.get("per_channel") is False and layer.weight:
        raise InputError(
            f"{where}: `block_size` gives each output channel several scales, and `per_channel: false` one for all. "
            "Remove one, or set `block_size: false` beside it."
        )
    return size


def _per_channel(wanted: bool | None, layer: Layer, network: Network, target: Target, where: str) -> bool:
    if layer.weight is None or layer.op not in operators.WEIGHTED:
        return False
    allowed = allows_per_channel(layer, network, target)
    # The target's finer exceptions, such as a deconvolution's, get a note with the plan.
    has_them = target.weights.per_channel is True or (target.weights.per_channel and _is_depthwise(layer, network))
    if wanted and not allowed and not has_them:
        raise InputError(
            f"{where}: target {target.name} has no per-channel scales for the weights of {layer.name!r}. "
            "Remove `per_channel: true`; the default uses them wherever the target allows."
        )
    return allowed and wanted is not False


def allows_per_channel(layer: Layer, network: Network, target: Target) -> bool:
    allowed = target.weights.per_channel
    if allowed == "depthwise":
        allowed = _is_depthwise(layer, network)
    elif allowed == "one_to_one":
        allowed = is_one_to_one(layer, network)
    only_shifts = compiled_op(layer, network, target) == "ConvTranspose" and "ConvTranspose" in target.scaling.shifts
    return bool(allowed) and not only_shifts


def _is_depthwise(layer: Layer, network: Network) -> bool:
    return layer.op == "Conv" and is_depthwise(layer.nodes[0], network)


def compiled_op(layer: Layer, network: Network, target: Target) -> str:
    """A layer's operator, or Conv for a ConvTranspose that the target rewrites as one."""
    if layer.op != "ConvTranspose":
        return layer.op
    node = layer.nodes[0]
    before, kernel, after = (network.shapes[name][2:] for name in (*node.inputs[:2], node.outputs[0]))
    for form in target.scaling.transposed_as_conv:
        fits = all(size <= form.stride * source for source, size in zip(before, after, strict=True))
        is_form = form.kernel is None or (set(kernel) == {form.kernel} and fits)
        if is_form and set(node.attribute("strides", [1])) == {form.stride}:
            return "Conv"
    return layer.op


def is_one_to_one(layer: Layer, network: Network) -> bool:
    """Whether it is a Conv with as many groups as input channels and as output channels."""
    node = layer.nodes[0] if layer.op == "Conv" else None
    return node is not None and network.shapes[node.inputs[1]][:2] == (node.attribute("group", 1), 1)


def layers_kept_in_fp32(network: Network) -> list[str]:
    """Norms, softmax, reductions, exp and pow, and the arithmetic that finishes a decomposed form of them.

    A sum, an exponential or a power is a statistic. Arithmetic on statistics alone gives another. Arithmetic that
    joins one with an ordinary tensor, as the division in a norm does, is the last step in fp32.
    """
    statistics: set[str] = set()
    kept = []
    for layer in network.layers:
        squares = bool(layer.nodes) and layer.op == "Mul" and is_square(layer.nodes[0], network.graph)
        continues = layer.op in operators.ARITHMETIC and not statistics.isdisjoint(layer.inputs)
        only_statistics = bool(layer.inputs) and statistics.issuperset(layer.inputs)
        if layer.op in _UNBOUNDED or squares or (only_statistics and (continues or layer.op in operators.RESHAPES)):
            statistics.update(layer.outputs)
        if layer.op in _UNBOUNDED | operators.NORMS | operators.SOFTMAXES or squares or continues:
            kept.append(layer.name)
    return kept
