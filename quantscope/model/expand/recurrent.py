"""Unrolls LSTM, GRU and RNN by ONNX's equations, so that the weights, the gates and the state round at each step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from quantscope.core import Array
from quantscope.model.expand.observed import Observed
from quantscope.model.expand.parts import Inexpandable, Parts

_DEFAULT_FUNCTIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
# The operators that may be a gate's function, with the parameters that each takes from the node's lists.
_FUNCTIONS = {"Sigmoid": "", "Tanh": "", "Relu": "", "Softsign": "", "Softplus": "", "HardSigmoid": "alpha beta"}
_FUNCTIONS |= {"LeakyRelu": "alpha", "Elu": "alpha", "ThresholdedRelu": "alpha"}
_ATTRIBUTES = "activations activation_alpha activation_beta clip direction hidden_size input_forget linear_before_reset"
_NODES_A_STEP = {"LSTM": 12, "GRU": 13, "RNN": 3}

Function: TypeAlias = tuple[str, dict[str, float]]
# The hidden state, and an LSTM's cell. None stands for zeros, which need no arithmetic.
Carried: TypeAlias = Sequence[str | None]


@dataclass
class _RecurrentCell:
    """One direction's weights, and the nodes of one step. `x` is that step's input, projected for all gates."""

    parts: Parts
    functions: Sequence[Function]
    recurrence: Array
    recurrent_bias: Array
    peepholes: Array | None

    def __post_init__(self) -> None:
        self._constants: dict[str, str] = {}

    def lstm(self, x: str, carried: Carried) -> Carried:
        add, (h, c) = self.parts.add, carried
        gates = add("Add", "gates", x, self._product("recurrent", h, self.recurrence)) if h else x
        i, o, f, g = self.parts.add_many("Split", [f"{one}_sum" for one in "iofg"], gates, axis=1, num_outputs=4)
        i = self._apply(0, "input_gate", self._peep(i, 0, c))
        new = add("Mul", "written", i, self._apply(1, "candidate", g))
        if c:
            is_coupled = self.parts.node.attribute("input_forget", 0)
            f = add("Sub", "forget_gate", 1.0, i) if is_coupled else self._apply(0, "forget_gate", self._peep(f, 2, c))
            c = add("Add", "cell", add("Mul", "kept", f, c), new)
        else:
            c = add("Identity", "cell", new)
            self.parts.roles[new] = self.parts.roles[c]
        o = self._apply(0, "output_gate", self._peep(o, 1, c))
        return add("Mul", "hidden", o, self._apply(2, "squashed", c, clips=False)), c

    def gru(self, x: str, carried: Carried) -> Carried:
        add, (h,), size = self.parts.add, carried, self.recurrence.shape[1]
        gates, candidate = self.parts.add_many("Split", ["x_gates", "x_candidate"], x, [2 * size, size], axis=1)
        if h:
            gates = add("Add", "gates", gates, self._product("recurrent", h, self.recurrence[: 2 * size]))
        z, r = self.parts.add_many("Split", ["z_sum", "r_sum"], gates, axis=1, num_outputs=2)
        z, r, weights = self._apply(0, "update_gate", z), self._apply(0, "reset_gate", r), self.recurrence[2 * size :]
        recalled = None
        if self.parts.node.attribute("linear_before_reset", 0):
            bias = self._shared("recalled_bias", self.recurrent_bias[2 * size :])
            recalled = add("Mul", "reset", r, self._product("recalled", h, weights, bias) if h else bias)
        elif h:
            recalled = self._product("recalled", add("Mul", "reset", r, h), weights)
        candidate = self._apply(1, "candidate", add("Add", "n_sum", candidate, recalled) if recalled else candidate)
        written = add("Mul", "written" if h else "hidden", add("Sub", "write_gate", 1.0, z), candidate)
        return [add("Add", "hidden", add("Mul", "kept", z, h), written) if h else written]

    def rnn(self, x: str, carried: Carried) -> Carried:
        (h,) = carried
        total = self.parts.add("Add", "sum", x, self._product("recurrent", h, self.recurrence)) if h else x
        return [self._apply(0, "hidden", total)]

    def _product(self, label: str, h: str, weights: Array, *bias: str) -> str:
        return self.parts.add("Gemm", label, h, self._shared(f"{label}_weights", weights), *bias, transB=1)

    def _peep(self, gate: str, number: int, c: str | None) -> str:
        if self.peepholes is None or not c:
            return gate
        weights = self._shared(f"peephole{number}_weights", np.split(self.peepholes, 3)[number])
        return self.parts.add("Add", f"peeped{number}", gate, self.parts.add("Mul", f"peephole{number}", c, weights))

    def _apply(self, number: int, label: str, tensor: str, clips: bool = True) -> str:
        if clips and (limit := self.parts.node.attribute("clip")):
            tensor = self.parts.add("Clip", f"{label}_clipped", tensor, -limit, limit)
        op, parameters = self.functions[number]
        return self.parts.add(op, label, tensor, **parameters)

    def _shared(self, label: str, values: Array) -> str:
        if label not in self._constants:
            self._constants[label] = self.parts.constant(label, values)
        return self._constants[label]


def unroll_recurrence(parts: Parts, seen: Observed) -> None:
    node, direction = parts.node, parts.node.attribute("direction", "forward")
    parts.allow(8, _ATTRIBUTES)
    count, _, size = parts.weights(2).shape
    if not (steps := max(lengths := seen.sizes(node.inputs[0], 0), default=0)):
        raise Inexpandable("the data's values decide its number of steps")
    parts.allow_unrolling(steps, count * _NODES_A_STEP[node.kind])
    x, length = node.inputs[0], parts.add("Shape", "length", node.inputs[0], end=1)
    if len(lengths) > 1:  # a table, so that a longer sequence than any that was seen fails, and is not cut
        missing = parts.add("Gather", "missing", np.arange(steps, -1, -1), length)
        x = parts.add("Pad", "padded", x, parts.add("Concat", "pads", [0, 0, 0], missing, [0, 0], axis=0))
    rows = parts.add("Reshape", "rows", x, [-1, parts.weights(1).shape[2]])
    live = _live_steps(parts, seen, length, lengths)
    functions, results = list(_functions(parts, count)), []
    for number in range(count):
        is_backward = number == 1 or direction == "reverse"
        parts.scope = "backward/" * is_backward
        own = functions[number * len(functions) // count :]
        outputs, carried = _direction(parts, seen, number, own, rows, live, -1 if is_backward else 1)
        joined = parts.add("Concat", "steps", *outputs, axis=0) if steps > 1 else outputs[0]
        finals = [parts.add("Unsqueeze", f"final{n}", str(one), [0]) for n, one in enumerate(carried)]
        sequence = parts.add("Reshape", "sequence", joined, [steps, 1, -1, size])
        if len(lengths) > 1:
            sequence = parts.add("Slice", "unpadded", sequence, [0], length, [0])
        results.append([sequence, *finals])
    parts.scope = ""
    parts.finish(
        *(
            parts.add("Concat", f"both{number}", *pair, axis=int(number == 0)) if count > 1 else pair[0]
            for number, pair in enumerate(zip(*results, strict=True))
        )
    )


def _direction(
    parts: Parts, seen: Observed, number: int, functions: list[Function], rows: str, live: list[str | None], order: int
) -> tuple[list[str], Carried]:
    """The output of each step, in the input's order, and the final state."""
    node, weights, recurrence = parts.node, parts.weights(1)[number], parts.weights(2)[number]
    biases = parts.weights(3)[number].reshape(2, -1) if node.input(3) else np.zeros((2, len(weights)), np.float32)
    bias = biases.sum(axis=0)
    if node.attribute("linear_before_reset", 0):  # the reset gate acts on the candidate's recurrent bias too
        bias[-recurrence.shape[1] :] = biases[0, -recurrence.shape[1] :]
    peepholes = parts.weights(7)[number] if node.input(7) and parts.weights(7).any() else None
    cell = _RecurrentCell(parts, functions, recurrence, biases[1], peepholes)
    advance: Callable[[str, Carried], Carried] = {"LSTM": cell.lstm, "GRU": cell.gru, "RNN": cell.rnn}[node.kind]

    projected, steps = parts.add("Gemm", "projected", rows, weights, bias, transB=1), len(live)
    inputs = [projected]
    if steps > 1:
        inputs = parts.add_many("Split", [f"x{step}" for step in range(steps)], projected, axis=0, num_outputs=steps)
    carried: Carried = [
        parts.add("Gather", f"initial{position - 5}", name, np.array(number), axis=0)
        if (name := node.input(position)) and not seen.is_zero(name)
        else None
        for position in (5, 6)[: 2 if node.kind == "LSTM" else 1]
    ]
    outputs = [""] * steps
    for step in range(steps)[::order]:
        parts.step = f"step{step}/" * (steps > 1)
        after = advance(inputs[step], carried)
        outputs[step] = str(after[0])
        if flag := live[step]:
            outputs[step] = _if_live(parts, "output", flag, outputs[step], None)
            pairs = zip(("held/hidden", "held/cell"), after, carried, strict=False)
            after = [_if_live(parts, label, flag, str(new), old) for label, new, old in pairs]
        carried = after
    parts.step = ""
    return outputs, carried


def _if_live(parts: Parts, label: str, flag: str, new: str, old: str | None) -> str:
    """It has the range of what it picks, so it adds no rounding."""
    chosen = parts.add("Where", label, flag, new, old or 0.0)
    parts.roles[chosen] = parts.roles[new]
    return chosen


def _live_steps(parts: Parts, seen: Observed, length: str, lengths: set[int]) -> list[str | None]:
    """For each step, which sequences of the batch reach it; None if all do. Shorter inputs are padded."""
    name, steps = parts.node.input(4), max(lengths)
    if not name:
        ends = range(min(lengths), steps)
        return [*[None] * ends.start, *(parts.add("Greater", f"live{step}", length, np.array(step)) for step in ends)]
    if (given := seen.value(name)) is not None and (given == steps).all():
        return [None] * steps
    column = parts.add("Unsqueeze", "lengths", name, [1])
    return [parts.add("Greater", f"live{step}", column, np.array(step, np.int32)) for step in range(steps)]


def _functions(parts: Parts, directions: int) -> Iterator[Function]:
    node, known = parts.node, {op.lower(): op for op in _FUNCTIONS}
    lists = {key: iter(node.attribute(f"activation_{key}", ())) for key in ("alpha", "beta")}
    default = _DEFAULT_FUNCTIONS[node.kind] * directions
    for name in ([one.decode() for one in node.attribute("activations", ())] or default)[: len(default)]:
        if not (op := known.get(name.lower())):
            raise Inexpandable(f"it has the activation {name}")
        given = {key: next(lists[key], None) for key in _FUNCTIONS[op].split()}
        yield op, {key: value for key, value in given.items() if value is not None}
