"""Decides each layer's encodings, in execution order."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from quantscope.core import FP16, FP32, Encoding, InputError, NumberFormat, Precision, Tensor, formats
from quantscope.model import Layer, Network, Recorded
from quantscope.quant.blocks import block_notes, require_recorded_weights
from quantscope.quant.calibration import Distributions
from quantscope.quant.grid import Grid
from quantscope.quant.memo import Memo
from quantscope.quant.parameters import half_constants, integer_constants, quantize_bias
from quantscope.quant.plan import LayerPlan, Plan, Range
from quantscope.quant.prescribed import fixed_encoding, overruled_ranges, range_leaders, widened_in_place
from quantscope.quant.ranges import activation_range
from quantscope.quant.scales import ScaleFitter, scale_notes
from quantscope.quant.settings import LayerSettings
from quantscope.quant.transforms.bias import bias_shift, can_correct
from quantscope.quant.weights import InputStatistics
from quantscope.quant.widths import width_notes
from quantscope.targets.profile import Target

_ENCODING_KEYS = frozenset({"precision", "activations", "calibration", "range"})


def make_plan(
    network: Network,
    target: Target,
    settings: Mapping[str, LayerSettings],
    distributions: Distributions,
    recorded: Recorded | None = None,
    *,
    statistics: Mapping[str, InputStatistics] | None = None,
    memo: Memo | None = None,
) -> Plan:
    """Plans `network` as it is; `SchemePlanner` applies a scheme's transforms first.

    `recorded` serves the layers whose settings have no precision. `statistics`, by layer name, serve weight quantizers
    and bias correction. `memo` carries ranges and weight codes from one plan to the next.
    """
    planner = _Planner(network, target, distributions, recorded or Recorded(), statistics or {}, memo or Memo())
    planner.distributions = widened_in_place(network, target, settings, distributions, planner.memo)
    planner.scales = ScaleFitter(network, target, settings, planner.memo, planner.ranges, planner.encodings)
    leaders = range_leaders(network, target, settings)
    planner.leaders = {name: (leader, settings[network.layer_of[leader].name]) for name, leader in leaders.items()}
    layers = tuple(planner.plan(layer, settings[layer.name]) for layer in network.layers)
    notes = (
        *width_notes(layers, settings, target),
        *_dynamic_notes(layers),
        *block_notes(layers, settings),
        *scale_notes(layers, settings, network, target),
    )
    return Plan(
        network,
        target,
        layers,
        (*notes, *_saturation_notes(network, layers), *overruled_ranges(network, target, settings)),
    )


@dataclass
class _Planner:
    """A plan in the making, with the encodings of the layers so far."""

    network: Network
    target: Target
    distributions: Distributions
    recorded: Recorded
    statistics: Mapping[str, InputStatistics]
    memo: Memo
    encodings: dict[str, Encoding] = field(default_factory=dict)
    # The settings that chose each tensor's range: its producer's, or those of the tensor that it shares with.
    origins: dict[str, LayerSettings] = field(default_factory=dict)
    # For a tensor that takes a later one's encoding: that one, and the settings of its layer.
    leaders: Mapping[str, tuple[str, LayerSettings]] = field(default_factory=dict)
    # The range that each tensor was last encoded for.
    ranges: dict[str, Range] = field(default_factory=dict)
    scales: ScaleFitter = field(init=False)

    def plan(self, layer: Layer, settings: LayerSettings) -> LayerPlan:
        self.origins |= dict.fromkeys(layer.outputs, settings)
        if settings.precision is None:
            planned = self._as_recorded(layer)
        else:
            planned = self._shared(layer, settings, settings.precision) or self._own(
                layer, settings, settings.precision
            )
        self.encodings |= planned.outputs
        return planned

    def _own(self, layer: Layer, settings: LayerSettings, precision: Precision) -> LayerPlan:
        # Where values are only moved, rounding the output is the requantization; a private copy would round twice.
        only_moves = layer.op == "Concat" or self.network.moves_data(layer)
        inputs = {name: self.encodings[name] if only_moves else self._as_read(name, precision) for name in layer.inputs}
        if settings.asked:  # it computes in 16 bits, whatever its output has
            inputs |= {name: self.encodings[name] for name in inputs if self.encodings[name].is_integer}
        if precision.is_integer:
            inputs |= {name: self._as_read(name, Precision.named("int8")) for name in layer.narrow_inputs(self.target)}
        constants: dict[str, Tensor] = {}
        widened = 0
        if precision.is_integer:
            seen = self.statistics.get(layer.name)
            constants, widened = integer_constants(layer, settings, inputs, self.network, self.target, self.memo, seen)
            corrects = settings.bias_correction and can_correct(layer, self.network, self.target)
            if corrects and seen and seen.moments.sums.size:
                shift = self.memo.call(bias_shift, constants[str(layer.weight)], layer, self.network, seen.moments)
                constants |= quantize_bias(layer, inputs, constants, self.network, self.target, shift)
        elif precision.activations.is_half:
            constants = half_constants(layer, precision, self.network)

        table = constants.get(layer.weight or "") if only_moves else None
        has_own_range = bool(settings.ruled & {"calibration", "range"})
        if table and table.encoding and precision.weights == precision.activations and not has_own_range:
            outputs = dict.fromkeys(layer.outputs, table.encoding)
            return LayerPlan(layer, precision, inputs, outputs, constants, shares_encoding=True)
        outputs = {name: self._output(name, precision.activations, settings) for name in layer.outputs}
        planned = LayerPlan(layer, precision, inputs, outputs, constants, widened_channels=widened)
        return self.scales.fit(planned, self.statistics.get(layer.name))

    def _output(self, tensor: str, format: NumberFormat, settings: LayerSettings) -> Encoding:
        leader, settings = self.leaders.get(tensor, (tensor, settings))
        fixed = fixed_encoding(self.network.layer_of[tensor], format, self.target)
        return fixed or self._encode(leader, format, settings)

    def _shared(self, layer: Layer, settings: LayerSettings, precision: Precision) -> LayerPlan | None:
        """The plan of a layer that passes its input's codes on, unless a rule asks for something else."""
        moves = self.network.moves_data(layer)
        if len(layer.inputs) != 1 or layer.weight or not (moves or layer.op in self.target.shares_encoding):
            return None
        source = layer.inputs[0]
        encoding = self.encodings[source]
        held = encoding.format.nominal
        ruled = settings.ruled & _ENCODING_KEYS
        if ruled & {"calibration", "range"} or (held != precision.activations and (ruled or not moves)):
            return None
        if held != precision.activations and self.origins[source].falls_back:  # the accelerator takes no floats
            return None
        if held != precision.activations:
            precision = Precision(held, held, precision.rounds_inside and held.is_half)
        self.origins |= dict.fromkeys(layer.outputs, self.origins[source])
        outputs = dict.fromkeys(layer.outputs, encoding)
        return LayerPlan(layer, precision, {source: encoding}, outputs, shares_encoding=True)

    def _as_read(self, tensor: str, precision: Precision) -> Encoding:
        """A wider layer reads a tensor as it is, and a narrower one requantizes it."""
        encoding, wanted = self.encodings[tensor], precision.activations
        if encoding.format.is_narrow or wanted in (encoding.format.nominal, formats.FP32):
            return encoding
        return self._encode(tensor, wanted, self.origins[tensor])

    def _encode(self, tensor: str, format: NumberFormat, settings: LayerSettings) -> Encoding:
        if not format.is_integer:
            return Encoding.in_format(format)
        if settings.range:
            self.ranges[tensor] = settings.range
            return Grid.for_activations(self.target, format, settings.range[0] < 0).encode(*settings.range)
        if tensor not in self.distributions:
            raise InputError(
                f"Tensor {tensor!r} needs a range, but there is no calibration data. "
                "Give `data.calibration` a data set, or remove `calibration: none`."
            )
        values = self.distributions[tensor]
        if not values.channel_low.size and tensor not in self.network.empty_tensors:
            raise InputError(
                f"Tensor {tensor!r} is empty on every calibration sample, so it has no range. "
                "Calibrate on samples that fill it, or give its layer a `range` in a rule."
            )
        grid = Grid.for_activations(self.target, format, values.low < 0)
        low, high = self.memo.call(activation_range, values, settings.calibration, grid)
        headroom = settings.calibration.headroom or 1
        self.ranges[tensor] = low * headroom, high * headroom
        return grid.encode(*self.ranges[tensor])

    def _as_recorded(self, layer: Layer) -> LayerPlan:
        activations = self.recorded.activations
        inputs = {name: self.encodings[name] for name in layer.inputs}
        shares = self.network.moves_data(layer) and len(inputs) == 1
        passed_on = inputs[layer.inputs[0]] if shares else FP32
        outputs = {name: activations.get(name, passed_on) for name in layer.outputs}
        read = (name for node in layer.nodes for name in node.inputs)
        constants = {name: self.recorded.constants[name] for name in read if name in self.recorded.constants}
        require_recorded_weights(layer, constants, self.target)
        # A rule on an earlier layer moves the accumulator's grid, and the bias with it.
        moved = any(self.origins[name].precision is not None for name in inputs)
        if outputs[layer.tensor].is_integer and (moved or layer.bias not in constants):
            constants |= quantize_bias(layer, inputs, constants, self.network, self.target)

        held = outputs[layer.tensor].format.nominal
        weights = held
        if layer.weight:
            weight = constants.get(layer.weight)
            weights = weight.encoding.format.nominal if weight and weight.encoding else formats.FP32
        shares = shares and all(encoding == passed_on for encoding in outputs.values())
        dynamic = self.recorded.dynamic.get(layer.nodes[0].outputs[0], {}) if layer.nodes else {}
        precision = Precision(weights, held)
        return LayerPlan(layer, precision, inputs, outputs, constants, shares, is_recorded=True, dynamic=dynamic)


def _dynamic_notes(layers: tuple[LayerPlan, ...]) -> list[str]:
    if not (names := [planned.layer.name for planned in layers if planned.dynamic]):
        return []
    return [
        f"{len(names)} layer(s), first {names[0]!r}, round their input to 8 bits over its range in each sample. "
        "A runtime that takes one range for a whole batch loses more."
    ]


def _saturation_notes(network: Network, layers: tuple[LayerPlan, ...]) -> list[str]:
    limit = FP16.code_range[1]
    saturated = [
        planned.layer.name
        for planned in layers
        for name in planned.constants
        if planned.precision == Precision.named("amp")
        and name in network.mask_levels
        and (limit < abs(network.graph.constants[name])).any()
        and (abs(planned.constants[name].codes) == limit).any()
    ]
    if not saturated:
        return []
    return [
        f"The mask constant of {len(saturated)} layer(s), first {saturated[0]!r}, is beyond fp16 and was limited to "
        f"{limit:.0f}. A converter that lets it overflow can give NaN; `precision: fp16` shows what happens then."
    ]
