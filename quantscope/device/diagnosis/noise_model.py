"""A segment as the coarsest healthy device would compute it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from quantscope.core import Array, along, finite_peak
from quantscope.device.diagnosis.view import DeviceView
from quantscope.device.matching.forecast import computes
from quantscope.model import Layer, Namer, Node, OrtSession, operators
from quantscope.model.segment import Segment, with_fed_constants
from quantscope.targets.profile import Target

# A calibrated range is about this many times one sample's.
_HEADROOM = 2.0
_DITHERS = 3
_MANY_WEIGHTS = 20_000_000
_DITHER_PERIOD = 65537  # a prime, so that no two channels get the same noise


@dataclass(frozen=True)
class Assumptions:
    """What is taken for granted where a trace does not show it.

    `hidden_bits` is the width of tensors that it lacks.
    `weights` are the dequantized weights of an expected scheme, by the tensor that their layer writes.
    """

    target: Target
    hidden_bits: int | None
    weights: Mapping[str, tuple[Array, Array]]


class NoiseModel:
    """Weights have one scale a tensor and the fewest bits that the target allows beside the activations.

    They are tried rounded, which shows small weights that all vanish, and dithered, which stands for any other
    rounding. Tensors inside the segment, and inputs that are wider than its output, are rounded too. So
    are operands that the target reads in 8 bits.
    """

    def __init__(self, view: DeviceView, segment: Segment, assumptions: Assumptions) -> None:
        self._view, self._segment, self._assumptions = view, segment, assumptions
        self._output = segment.outputs[0]
        self._out_bits = view.bits(self._output)
        layers = [layer for layer in segment.layers if computes(layer)]
        last = segment.nodes[-1] if segment.nodes else None
        self.hidden = [name for layer in layers if last not in layer.nodes for name in layer.outputs]
        if len(layers) == 1 and segment.layers[-1].tensor == self._output:
            self.hidden = []  # only moves follow it, so the output's step is its own
        self.hidden_bits = _narrowest(assumptions.hidden_bits, self._out_bits) if self.hidden else None
        self.bits = _narrowest(self._out_bits, self.hidden_bits, *map(view.bits, segment.sources))
        self.weights, self._operands = _constants(segment)
        is_wide = bool(self.bits and self.bits > 8)
        narrow = ((layer, _narrow_inputs(layer, assumptions.target)) for layer in layers if is_wide)
        self._narrow_operands = {layer.nodes[0].writes: names for layer, names in narrow if names}

    @property
    def is_exact(self) -> bool:
        """Whether nothing but the output's own rounding applies."""
        rounds_inputs = any(map(self._is_narrowed, (*self._segment.sources, *self._segment.model_inputs)))
        has_constants = bool(self.weights or self._operands or self._narrow_operands)
        if not self._view.gains.keys().isdisjoint(self._segment.sources):
            return False
        return not self._segment.nodes or not (self.bits and (has_constants or self.hidden or rounds_inputs))

    def results(self, inputs: Mapping[str, Array], position: int) -> tuple[Array, list[Array]]:
        """With rounded weights, and with dithered ones. A few samples get several dithers each."""
        rounded = {**inputs, **self._unsure(inputs, position), **self._narrowed(inputs, position), **self._rounded}
        count = len(self._dithers)
        each = max(1, count // len(self._view.positions))
        dithers = [self._dithers[(position + turn) % count] for turn in range(each if count else 0)]
        results = [self._session.run({**rounded, **weights})[self._output] for weights in ({}, *dithers)]
        return results[0], results[1:]

    def _unsure(self, inputs: Mapping[str, Array], position: int) -> dict[str, Array]:
        """Inputs with fitted gains, as far off as those may be. A gain also takes up some of the rounding."""
        view = self._view
        moved: dict[str, Array] = {}
        for name in (name for name in self._segment.sources if name in view.gains):
            values, axis = inputs[name], view.network.channel_axes[name]
            errors = view.gain_errors[name] * np.sign(np.resize(_uniform(len(moved)), len(view.gains[name])))
            moved[name] = _dither(values * (1 + along(errors, axis, values.ndim)), view.held(name, position).step, 0)
        return moved

    def _is_narrowed(self, name: str) -> bool:
        bits = _narrowest(self._out_bits, self.hidden_bits)
        return (
            bool(bits) and self._view.network.dtypes[name].kind == "f" and (self._view.bits(name) or 32) > (bits or 0)
        )

    def _narrowed(self, inputs: Mapping[str, Array], position: int) -> dict[str, Array]:
        bits, narrowed = _narrowest(self._out_bits, self.hidden_bits) or 32, {}
        for name in filter(self._is_narrowed, (*self._segment.sources, *self._segment.model_inputs)):
            step = np.asarray(_HEADROOM * finite_peak(inputs[name]) / 2 ** (bits - 1))
            if own := self._view.bits(name):
                step = np.maximum(step / _HEADROOM, self._view.held(name, position).step * 2 ** (own - bits))
            narrowed[name] = _round(inputs[name], step)
        return narrowed

    @cached_property
    def _steps(self) -> dict[str, Array]:
        target, constants = self._assumptions.target, self._segment.graph.constants
        bits = self.bits or 24  # as good as float32
        # A multiplier of 8 bits errs no more than weights of 8 bits do.
        is_coarse = "w8a16" in target.precisions or target.arithmetic.wide.multiplier_bits <= 8
        weight_bits = 8 if bits == 16 and is_coarse else bits
        steps = {name: np.asarray(finite_peak(constants[name]) / (2 ** (bits - 1) - 1)) for name in self._operands}
        for name in self.weights:
            factors = self._equalization(name)
            plain, equalized = (finite_peak(constants[name] * by) / by for by in (np.float32(1), factors))
            step = np.maximum(plain, equalized) / (2 ** (weight_bits - 1) - 1)
            steps[name] = np.exp2(np.ceil(np.log2(step + 1e-38))) if target.power_of_two_scales else step
        return steps | {name: step for name, (_, step) in self._expected.items()}

    @cached_property
    def _expected(self) -> dict[str, tuple[Array, Array]]:
        known = self._assumptions.weights
        layers = (self._view.network.layer_of[name] for name in known)
        nodes = set(self._segment.nodes)
        return {str(layer.weight): known[layer.tensor] for layer in layers if layer.nodes[0] in nodes}

    @property
    def expected_weights(self) -> dict[str, Array]:
        """The expected scheme's, dequantized."""
        return {name: values for name, (values, _) in self._expected.items()}

    @cached_property
    def _rounded(self) -> dict[str, Array]:
        constants = self._segment.graph.constants
        rounded = {name: _round(constants[name], step) for name, step in self._steps.items()}
        return rounded | self.expected_weights

    @cached_property
    def _dithers(self) -> list[dict[str, Array]]:
        constants = self._segment.graph.constants
        names = [name for name, node in self.weights.items() if node.kind not in operators.MOVES_DATA]
        count = 0 if not names else 1 if sum(constants[name].size for name in names) > _MANY_WEIGHTS else _DITHERS
        return [{name: _dither(constants[name], self._steps[name], turn) for name in names} for turn in range(count)]

    def _equalization(self, weight: str) -> Array:
        """What the device multiplied a weight by, to put its gains into the layer's output and out of its input."""
        view, node, values = self._view, self.weights[weight], self._segment.graph.constants[weight]
        layer = next((layer for layer in self._segment.layers if layer.weight == weight), None)
        factors: Array = np.ones((1,) * values.ndim, np.float32)
        if layer is None or layer.weight_axis is None or node.kind == "ConvTranspose":
            return factors
        outputs, groups = values.shape[layer.weight_axis], node.attribute("group", 1)
        if len(gain := view.sure_gains(self._output)) == outputs:
            factors = factors * along(gain, layer.weight_axis, values.ndim)
        input_axis = 1 if node.kind == "Conv" else 2 * values.ndim - 3 - layer.weight_axis
        for gain in map(view.sure_gains, self._segment.sources):
            if len(gain) == groups * values.shape[input_axis] and node.kind == "Conv":
                by_output = np.repeat(gain.reshape(groups, -1), outputs // groups, axis=0)
                factors = factors / by_output.reshape(*by_output.shape, *[1] * (values.ndim - 2))
            elif len(gain) == values.shape[input_axis]:
                factors = factors / along(gain, input_axis, values.ndim)
        return factors.astype(np.float32)

    @cached_property
    def _session(self) -> OrtSession:
        graph = with_fed_constants(self._segment.graph, list(self._steps))
        if not self.hidden_bits and not self._narrow_operands:
            return OrtSession(graph, optimize=False)
        namer, hidden = Namer(graph), set(self.hidden if self.hidden_bits else ())
        share, narrow_share, tiny = namer("share"), namer("narrow_share"), namer("tiny")
        widths = {share: self.hidden_bits or 8, narrow_share: 8}
        constants = {name: np.float32(_HEADROOM / 2 ** (bits - 1)) for name, bits in widths.items()}
        constants[tiny] = np.float32(1e-30)
        nodes: list[Node] = []
        for node in graph.nodes:
            exact = {name: namer(f"{name}#exact") for name in node.writes if name in hidden}
            copies = {name: namer(f"{name}#narrow") for name in self._narrow_operands.get(node.writes, ())}
            for name, copy in copies.items():
                nodes += _rounding_nodes(name, copy, narrow_share, tiny, namer)
            nodes.append(node.renamed(copies, exact))
            for name, source in exact.items():
                nodes += _rounding_nodes(source, name, share, tiny, namer)
        constants_by_name = {**graph.constants, **{name: np.asarray(value) for name, value in constants.items()}}
        return OrtSession(replace(graph, nodes=tuple(nodes), constants=constants_by_name), optimize=False)


def _narrow_inputs(layer: Layer, target: Target) -> list[str]:
    """A multiplier of 16 x 8 bits takes the second of two activations as it takes weights."""
    if layer.op == "MatMul" and not layer.weight and "w8a16" in target.precisions:
        return [name for name in layer.nodes[0].inputs[1:] if name in layer.inputs]
    return layer.narrow_inputs(target)


def _rounding_nodes(source: str, result: str, share: str, tiny: str, namer: Namer) -> Iterator[Node]:
    size, largest, raw_step, step, steps, whole = (namer(f"{result}#{number}") for number in range(6))
    yield Node.make("Abs", [source], [size])
    yield Node.make("ReduceMax", [size], [largest], keepdims=0)
    yield Node.make("Mul", [largest, share], [raw_step])
    yield Node.make("Max", [raw_step, tiny], [step])
    yield Node.make("Div", [source, step], [steps])
    yield Node.make("Round", [steps], [whole])
    yield Node.make("Mul", [whole, step], [result])


def _constants(segment: Segment) -> tuple[dict[str, Node], list[str]]:
    """The weights, each with the node that reads it; and other constants that a device may hold as integers."""
    constants, weights, operands = segment.graph.constants, {}, []
    for node in segment.nodes:
        for position, name in enumerate(node.inputs):
            values = constants.get(name)
            if values is None or values.dtype != np.float32 or name in segment.network.mask_levels:
                continue
            is_table = node.kind in operators.MOVES_DATA or (node.kind not in operators.UNDERSTOOD and values.ndim > 1)
            if is_table or (node.kind in operators.WEIGHTED and position < 2):
                weights[name] = node
            elif node.kind in operators.QUANTIZES_OPERANDS | operators.NORMS and values.size > 1:
                operands.append(name)
    return weights, operands


def _narrowest(*widths: int | None) -> int | None:
    return min(filter(None, widths), default=None)


def _round(values: Array, step: Array) -> Array:
    step = np.maximum(step, 1e-37).astype(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(np.rint(values / step) * step, np.float32)


def _dither(values: Array, step: Array, turn: int) -> Array:
    """Noise of the power that rounding gives. A value far below one step can lose no more than itself."""
    width = np.minimum(step.astype(np.float32), np.float32(12**0.5) * np.abs(values))
    return np.asarray(values + np.resize(_uniform(turn), values.shape) * width, np.float32)


@cache
def _uniform(seed: int) -> Array:
    return np.random.RandomState(seed).uniform(-0.5, 0.5, _DITHER_PERIOD).astype(np.float32)
