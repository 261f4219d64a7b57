"""Turns a layer's free scales into those that the target's compiler derives: see `targets.scaling`.

With x the input, w the weights and y the output, the hardware multiplies its sum by x.scale * w.scale / y.scale.
Where it can only come near that factor, the plan's weight scale is the one that the hardware's factor stands for.
So every engine shows the error, whatever its own arithmetic.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quantscope.core import Array, Encoding, NumberFormat, Tensor, listing
from quantscope.model import Layer, Network, Node, operators, value_inputs
from quantscope.model.placement import meets
from quantscope.quant.grid import Grid
from quantscope.quant.integer.layers import AVERAGES
from quantscope.quant.memo import Memo
from quantscope.quant.multipliers import fitted_factor, float32_scale
from quantscope.quant.parameters import quantize_bias
from quantscope.quant.plan import LayerPlan, Range
from quantscope.quant.ranges import median_limit
from quantscope.quant.settings import LayerSettings, compiled_op
from quantscope.quant.transforms.bias import bias_shift, can_correct
from quantscope.quant.weights import InputStatistics, NearestRounding, WeightQuantizer, encoded_limits
from quantscope.targets.profile import Target
from quantscope.targets.scaling import Scaling

# A missing bound of a Clip is often written as float32's largest value.
_UNBOUNDED = 1e30
_FLOAT32 = np.finfo(np.float32)
_FREE = Scaling()


def needs_bias(layer: Layer, network: Network, target: Target) -> bool:
    """Whether the layer may truncate its output, which a plan expresses in the bias."""
    is_shift = compiled_op(layer, network, target) == "Conv" and "Conv" in target.scaling.shifts
    return is_shift and target.scaling.truncates_to_8_bits


def is_symmetric_only(layer: Layer, network: Network, target: Target) -> bool:
    """Whether a layer takes and gives no zero point. A convolution that only shifts has no place for one."""
    if layer.op in operators.CONVOLUTIONS and compiled_op(layer, network, target) in target.scaling.shifts:
        return True
    limits = target.scaling.symmetric.get(layer.op)
    main = next((node for node in layer.nodes if node.op == layer.op), None)
    return limits is not None and (main is None or meets(limits, main, network))


def clip_bounds(layer: Layer, network: Network) -> Range:
    """What the Clips and Relus that end a layer let through. Both ends are infinite if there is no Clip."""
    constants, bounds = network.graph.constants, np.array([-np.inf, np.inf])
    if not any(node.kind == "Clip" for node in layer.nodes):
        return -math.inf, math.inf
    for node in layer.nodes:
        if node.kind == "Relu":
            bounds = np.maximum(bounds, 0)
        elif node.kind == "Clip":
            low, high = (
                constants.get(node.input(end), np.array(free)).item() for end, free in ((1, -np.inf), (2, np.inf))
            )
            bounds = np.minimum(np.maximum(bounds, low), high)
        else:
            bounds = np.array([-np.inf, np.inf])
    low, high = np.where(np.abs(bounds) < _UNBOUNDED, bounds, [-np.inf, np.inf]).tolist()
    return low, high


@dataclass(frozen=True)
class ScaleFitter:
    """Applies a target's `scaling` to integer layers, in execution order.

    `ranges` are the calibrated ones, and `held` the encodings of the layers so far. The planner fills both.
    """

    network: Network
    target: Target
    settings: Mapping[str, LayerSettings]
    memo: Memo
    ranges: Mapping[str, Range]
    held: Mapping[str, Encoding]

    @property
    def _rules(self) -> Scaling:
        return self.target.scaling

    def fit(self, planned: LayerPlan, seen: InputStatistics | None) -> LayerPlan:
        layer = planned.layer
        if not planned.precision.is_integer:
            return planned
        ranges = {name: self._range(name, layer) for name in layer.outputs if name in self.ranges}
        planned = replace(planned, ranges=ranges)
        if self._rules == _FREE:
            return planned
        planned = replace(planned, inputs={name: self._read(name, one) for name, one in planned.inputs.items()})
        if planned.weight and planned.integer_factors and layer.inputs and ranges:
            return self._weighted(planned, self.settings[layer.name], seen)
        outputs = {name: self._output(planned, name, _natural_step(planned)) for name in ranges}
        return replace(planned, outputs={**planned.outputs, **outputs})

    def _shifts(self, layer: Layer) -> bool:
        return compiled_op(layer, self.network, self.target) in self._rules.shifts

    def _reader(self, tensor: str) -> Layer | None:
        """The one layer that computes with a tensor, behind any that only move it."""
        graph = self.network.graph
        while (node := graph.sole_consumer(tensor)) and operators.moves_data(node, graph.constants):
            if len(node.writes) > 1:
                return None
            tensor = node.writes[0]
        readers = {self._owners.get(node) for node in graph.consumers(tensor)}
        return readers.pop() if len(readers) == 1 and tensor not in self.network.handed_over else None

    def _is_read_symmetric(self, tensor: str) -> bool:
        """Whether any reader has no place for a zero point, behind any layers that only move the tensor."""
        graph, leaves = self.network.graph, self._rules.symmetric_outputs
        for node in graph.consumers(tensor):
            if tensor not in value_inputs(node):
                continue
            reader = self._owners.get(node)
            precision = self.settings[reader.name].precision if reader else None
            if reader is None or (precision and not precision.is_integer):
                if leaves:
                    return True
            elif is_symmetric_only(reader, self.network, self.target) or (
                operators.moves_data(node, graph.constants) and any(map(self._is_read_symmetric, node.writes))
            ):
                return True
        return leaves and tensor in self.network.handed_over

    @cached_property
    def _owners(self) -> Mapping[Node, Layer]:
        return {node: layer for layer in self.network.layers for node in layer.nodes}

    def _range(self, tensor: str, layer: Layer) -> Range:
        low, high = self.ranges[tensor]
        if self._rules.clip_sets_range:
            floor, ceiling = clip_bounds(layer, self.network)
            low, high = floor if math.isfinite(floor) else low, ceiling if math.isfinite(ceiling) else high
        can_clamp = layer.op in operators.WEIGHTED | operators.ARITHMETIC | {"Input"}
        if self._rules.input_limits and can_clamp and (reader := self._reader(tensor)):
            least, most = self._rules.input_limits.get(reader.op, (None, None))
            low, high = np.clip([low, high], least or -np.inf, most or np.inf).tolist()
        return low, high

    def _read(self, tensor: str, encoding: Encoding) -> Encoding:
        """A float tensor enters the accelerator as a model's input does."""
        if self.held[tensor].is_integer or not encoding.is_integer or "Input" not in self._rules.shifts:
            return encoding
        low, high = self.ranges[tensor]
        return _shifted(self._grid(encoding, low, symmetric=True), max(-low, high), 1.0, least=0.0)

    def _grid(self, free: Encoding, low: float, symmetric: bool) -> Grid:
        grid = Grid.for_activations(self.target, free.format.nominal, low < 0)
        return replace(grid, format=replace(grid.format, signed=low < 0), symmetric=True) if symmetric else grid

    def _output(self, planned: LayerPlan, tensor: str, step: float) -> Encoding:
        """`step` is that of the layer's result before it is requantized."""
        layer, (low, high), free = planned.layer, planned.ranges[tensor], planned.outputs[tensor]
        if not self._shifts(layer):
            symmetric = is_symmetric_only(layer, self.network, self.target) or self._is_read_symmetric(tensor)
            return self._grid(free, low, symmetric).encode(low, high)
        grid = self._grid(free, low, symmetric=True)
        least = step if layer.op in operators.WEIGHTED | {"Mul"} else 0.0
        is_clipped = self._rules.clip_sets_range and math.isfinite(clip_bounds(layer, self.network)[1])
        if is_clipped and high > 0 and low in (0, -high):
            return _shifted(grid, high, high, least)
        headroom = 1 if is_clipped else self._rules.shift_headroom.get(layer.op, 1)
        encoding = _shifted(grid, max(-low, high * headroom), step, least)
        excess = 1.0 if layer.op in AVERAGES else self._bias_excess(tensor, encoding)
        # Half of the missing bits come from this tensor, and the rest from its reader's weights.
        return Encoding.of(encoding.dtype, encoding.scale * 2 ** ((math.ceil(math.log2(excess) - 1e-6) + 1) // 2), 0)

    def _bias_excess(self, tensor: str, encoding: Encoding) -> float:
        """By what factor the biases of the layers that read a tensor are too large for it. At least 1."""
        excess, rule = 1.0, self._rules.short_bias
        for layer in filter(None, map(self._owners.get, self.network.graph.consumers(tensor))):
            settings = self.settings[layer.name]
            if (
                rule
                and layer.weight
                and settings.precision
                and settings.precision.is_integer
                and not settings.per_channel
            ):
                format = settings.precision.weights
                if least := self._least_weight_scale(layer, encoding, rule.input_gives_way[not format.is_narrow]):
                    excess = max(excess, least / float(self._free_scales(layer, format, None)[1][0]))
        return excess

    def _least_weight_scale(self, layer: Layer, source: Encoding, bits: int) -> float:
        """The finest weight scale at which a layer that shifts has a bias of so many bits."""
        if not layer.bias or not self._shifts(layer):
            return 0.0
        largest = self._bias_limit(self.network.graph.constants[layer.bias])
        return math.ldexp(largest / float(source.scale), source.format.signed - bits)

    def _bias_limit(self, bias: Array) -> float:
        largest = np.abs(bias).max().astype(np.float64)
        return float(_power_above(largest) if largest and self.target.power_of_two_scales else largest)

    def _free_scales(self, layer: Layer, format: NumberFormat, axis: int | None) -> tuple[Array, Array]:
        """The largest weights to encode, and the scales that they alone would give."""
        weights, grid = self.network.graph.constants[str(layer.weight)], Grid.for_weights(self.target, format)
        limits = self.memo.call(encoded_limits, weights, axis, self.settings[layer.name].weight_calibration, grid)
        if not self._shifts(layer):
            return limits, grid.parameters(-limits, limits)[0]
        return limits, (_power_above(limits) if grid.power_of_two else limits) / 2 ** (format.bits - 1)

    def _weighted(self, planned: LayerPlan, settings: LayerSettings, seen: InputStatistics | None) -> LayerPlan:
        layer, name = planned.layer, str(planned.layer.weight)
        assert planned.weight and planned.weight.encoding
        free, weights = planned.weight.encoding, self.network.graph.constants[name]
        source = float(planned.inputs[layer.inputs[0]].scale)
        limits, scale = self._free_scales(layer, free.format, free.axis)
        least = 0.0
        if self._rules.short_bias and layer.op in operators.CONVOLUTIONS:
            bits = self._rules.short_bias.bits[not free.format.is_narrow]
            least = self._least_weight_scale(layer, planned.inputs[layer.inputs[0]], bits)
        is_widened, scale = scale < least, np.maximum(scale, least)
        room = self._room_for_sums(planned, source * scale, free)
        scale = scale * room
        output = self._output(planned, layer.tensor, source * float(scale.max()))

        factor = held = source * scale / output.scale
        if self._shifts(layer):
            factor = held = _power_above(factor)
        elif fit := self._rules.multiplier:
            factor, held = fitted_factor(factor, fit, layer.op in fit.rounds_up)
        rounded_on, stands_for = (
            Encoding.of(free.dtype, float32_scale(one * output.scale / source, up=True), 0, free.axis)
            for one in (factor, held)
        )
        quantizer = settings.weight_quantizer
        if self._rules.weight_ties == "half_away" and quantizer == NearestRounding():
            quantizer = _TiesAway(tuple(limits.tolist()))
        read = seen if quantizer.reads_inputs else None
        weight = self.memo.call(_rounded, weights, rounded_on, stands_for, quantizer, read)
        planned = replace(
            planned,
            outputs={layer.tensor: output},
            constants={**planned.constants, name: weight},
            weight_grid=rounded_on,
            widened_channels=int((is_widened | (room > 1)).sum()),
        )
        return self._with_bias(planned, rounded_on, settings, seen)

    def _room_for_sums(self, planned: LayerPlan, step: Array, weights: Encoding) -> Array:
        """The power of two by which each weight scale must grow, for the bias and the output to fit their bits."""
        layer, (low, high) = planned.layer, planned.ranges[planned.layer.tensor]
        bits = self._rules.sum_bits[not weights.format.is_narrow]
        largest = np.full(len(step), max(-low, high))
        if layer.bias:
            bias = np.abs(np.atleast_1d(self.network.graph.constants[layer.bias]))
            by_channel = layer.weight == layer.nodes[0].inputs[1] and bias.shape[-1] % len(step) == 0
            largest = np.maximum(largest, bias.reshape(-1, len(step)).max(axis=0) if by_channel else bias.max())
        return _power_above(np.maximum(largest / step / 2.0**bits, 1))

    def _with_bias(
        self, planned: LayerPlan, rounded_on: Encoding, settings: LayerSettings, seen: InputStatistics | None
    ) -> LayerPlan:
        """The bias is rounded on the grid that the weights were, and shares their factor's error."""
        layer, network, weight = planned.layer, self.network, planned.weight
        assert weight
        if not layer.bias:
            return planned
        is_narrowed = planned.outputs[layer.tensor].format.is_narrow and not rounded_on.format.is_narrow
        truncates = is_narrowed and needs_bias(layer, network, self.target)
        # Rounding to 16 bits and dropping the low 8 is rounding to 8, of a sum that is lower by this much.
        dropped = float(planned.outputs[layer.tensor].scale) * (1 / 2 - 1 / 512) * truncates
        given = network.graph.constants[layer.bias]
        shift = np.zeros(())
        if settings.bias:
            shift = np.reshape(settings.bias, given.shape if given.size == len(settings.bias) else -1) - given
        elif settings.bias_correction and seen and seen.moments.sums.size and can_correct(layer, network, self.target):
            shift = self.memo.call(bias_shift, weight, layer, network, seen.moments) + dropped
        float_bias = given + shift
        if self._rules.short_bias and self._shifts(layer) and (limit := self._bias_limit(float_bias)):
            short = Encoding.of(rounded_on.dtype, limit / 2 ** (rounded_on.bits - 1))
            shift = short.dequantize(_TiesAway((limit,)).codes(np.atleast_1d(float_bias), short, None)) - given
        rounded, held = (
            quantize_bias(layer, planned.inputs, {str(layer.weight): one}, network, self.target, shift - dropped)
            for one in (Tensor(weight.codes, rounded_on), weight)
        )
        bias = Tensor(rounded[layer.bias].codes, held[layer.bias].encoding)
        return replace(planned, constants={**planned.constants, layer.bias: bias}, float_bias=float_bias)


@dataclass(frozen=True)
class _TiesAway:
    """The `WeightQuantizer` that rounds ties away from zero. It first cuts weights to `limits`, one a scale."""

    limits: tuple[float, ...]
    reads_inputs = False

    def codes(self, weights: Array, encoding: Encoding, inputs: InputStatistics | None) -> Array:
        scale = encoding.broadcast(weights.ndim)[0].astype(np.float32)
        limits = np.array(self.limits, np.float32).reshape(scale.shape)
        steps = np.clip(weights, -limits, limits) / scale
        steps += np.copysign(np.float32(0.5), steps)
        return np.asarray(np.clip(steps, *encoding.code_range, out=steps).astype(encoding.dtype))


def _rounded(
    weights: Array, grid: Encoding, encoding: Encoding, quantizer: WeightQuantizer, inputs: InputStatistics | None
) -> Tensor:
    return Tensor(quantizer.codes(weights, grid, inputs), encoding)


def _natural_step(planned: LayerPlan) -> float:
    """That of a product of the operands, or else of the coarsest input."""
    if planned.layer.op in operators.WEIGHTED | {"Mul"}:
        factors = [planned.operand_encoding(name) for name in planned.layer.nodes[0].inputs[:2]]
        if all(one and one.is_integer for one in factors):
            return math.prod(float(one.scale.max()) for one in factors if one)
        return 2.0**-100  # a product in float has no step, so any power of two will do
    return max((float(one.scale) for one in planned.inputs.values() if one.is_integer), default=1.0)


def _shifted(grid: Grid, extreme: float, step: float, least: float) -> Encoding:
    """The finest scale `step * 2^k`, from `least` on, at which `extreme` is at most one past the last code."""
    needed = max((extreme or 1.0) / (grid.format.code_range[1] + 1), least)
    largest = float(_FLOAT32.max) / 2**grid.format.bits
    scale = min(step * float(_power_above(np.array(needed / step))), largest)
    return Encoding.of(grid.format.dtype, float32_scale(np.array(scale), up=False), 0)


def _power_above(values: Array) -> Array:
    """The least power of two that is not below each value, float32's rounding of the scales aside."""
    return np.asarray(np.exp2(np.ceil(np.log2(values) - 1e-6)))


def scale_notes(
    layers: Sequence[LayerPlan], settings: Mapping[str, LayerSettings], network: Network, target: Target
) -> Iterator[str]:
    ranged = [one.layer for one in layers if one.ranges and "range" in settings[one.layer.name].ruled]
    overruled = [layer.name for layer in ranged if any(map(math.isfinite, clip_bounds(layer, network)))]
    if overruled and target.scaling.clip_sets_range:
        yield f"On target {target.name} a Clip's bounds outrank the `range` of its layer: {listing(overruled)}."
    weighted = (
        one.layer for one in layers if one.weight and one.weight.encoding and one.layer.op in operators.WEIGHTED
    )
    denied = [one.name for one in weighted if (own := settings[one.name]).asks_per_channel and not own.per_channel]
    if denied:
        yield f"Target {target.name} has one scale for the weights of {listing(denied)}, despite `per_channel: true`."
    emptied = [
        one.layer.name
        for one in layers
        if settings[one.layer.name].weight_calibration.method == "median"
        and one.weight
        and one.weight.encoding
        and one.weight.encoding.axis is None
        and one.integer_factors
        and median_limit(network.graph.constants[str(one.layer.weight)], one.weight.encoding.bits) <= 0
    ]
    if emptied:
        yield (
            f"Clipping weights by their median leaves no range to {listing(emptied)}, whose weights are lost. "
            "Set `weight_calibration: minmax`, or `weight_clipping: 0` at TIDL's `accuracy_level` 9."
        )
