"""Imports a program at fixed input shapes, as one Relax function that returns every layer's outputs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import tvm
from tvm import relax

from quantscope.core import FP16, FP32, Array, Encoding, InputError, InputSpec, Shape
from quantscope.core.formats import BF16
from quantscope.engines.tvm.frontend.bf16 import rounded_to_bf16
from quantscope.engines.tvm.frontend.integer import IntegerEmitter
from quantscope.engines.tvm.frontend.nodes import Site, Unsupported, check_operator, convert, is_doubtful
from quantscope.engines.tvm.passes.body import Expr, Module, constant, static_shape
from quantscope.engines.tvm.program import Program
from quantscope.model import Graph, Namer, Node, OrtSession, operators
from quantscope.model.recorded import DynamicRounding
from quantscope.quant.dynamic import rounding_nodes
from quantscope.quant.integer import terms
from quantscope.quant.integer.describe import describe, requantized
from quantscope.quant.integer.layers import is_integer_layer, moves_codes
from quantscope.quant.plan import LayerPlan, by_node

op = relax.op


class NotImportable(InputError):
    """The error for an operator that TVM cannot compile. The message names it."""


@dataclass(frozen=True)
class Slot:
    """One field of the tuple that `main` returns.

    It is the tensor `name` as the hardware holds it, or flags: for elements of that tensor that are not finite, for
    the accumulators of the layer `name` that overflowed, or for the indices of the node `name` that are out of range.
    `layer` is None for what no layer computes.
    """

    kind: Literal["tensor", "nonfinite", "overflow", "index"]
    name: str
    layer: str | None


@dataclass(frozen=True)
class ImportedModule:
    """A program in Relax. `main` takes the inputs in order; passes keep its outputs' order, so `slots` stay true.

    `doubtful` holds, as graphs of their own, the nodes that `audit` should try.
    """

    module: Module
    slots: tuple[Slot, ...]
    doubtful: tuple[Graph, ...] = ()


def import_program(program: Program, shapes: Mapping[str, Shape]) -> ImportedModule:
    return _Importer(program).run(shapes)


@dataclass(frozen=True)
class _RelaxTensor:
    """A tensor in Relax, or an array if it is known at compile time. With an encoding, it holds codes."""

    value: Expr | Array
    encoding: Encoding | None = None

    @property
    def expr(self) -> Expr:
        return constant(self.value) if isinstance(self.value, np.ndarray) else self.value

    @property
    def shape(self) -> Shape:
        return self.value.shape if isinstance(self.value, np.ndarray) else static_shape(self.value) or ()


class _Importer:
    """An `ImportedModule` in the making."""

    def __init__(self, program: Program) -> None:
        self.program, self.graph = program, program.graph
        self.builder = relax.BlockBuilder()
        self.held = {name: _RelaxTensor(values) for name, values in self.graph.constants.items()}
        self.coded_shapes = {name: part.codes.shape for one in program.layers for name, part in one.constants.items()}
        self.outputs: list[tuple[Slot, Expr]] = []
        self.doubtful: dict[Node, Graph] = {}
        self.prefix = ""
        self.layer: str | None = None

    def run(self, shapes: Mapping[str, Shape]) -> ImportedModule:
        for spec in self.graph.inputs:
            if spec.dtype.kind not in "biuf" or 0 in shapes[spec.name]:
                form = f"{spec.dtype} {list(shapes[spec.name])}"
                raise NotImportable(f"TVM cannot take input {spec.name!r}, which is {form}")
            declared = relax.TensorType(shapes[spec.name], spec.dtype.name)
            self.held[spec.name] = _RelaxTensor(relax.Var(_identifier(spec.name), declared))
        with self.builder.function("main", [self.held[spec.name].value for spec in self.graph.inputs]):
            with self.builder.dataflow():
                self._add_everything()
                returned = self.builder.emit_output(relax.Tuple([expr for _, expr in self.outputs]), "outputs")
            self.builder.emit_func_output(returned)
        slots = tuple(slot for slot, _ in self.outputs)
        return ImportedModule(self.builder.get(), slots, tuple(self.doubtful.values()))

    def _add_everything(self) -> None:
        layers = self.program.layers
        for planned in layers:
            if not planned.layer.nodes:
                self.prefix = _identifier(planned.layer.name)
                self._keep(planned.layer.tensor, _RelaxTensor(self.held[planned.layer.tensor].value, FP32), planned)
        owners = by_node(layers)
        for node in self.graph.nodes:
            owner = owners.get(node)
            self.layer = owner.layer.name if owner else None
            self.prefix = _identifier(self.layer or node.name)
            try:
                if owner is None:
                    self._add_plain_node(node)
                elif not is_integer_layer(owner, self.graph.constants, self.program.arithmetic):
                    self._add_float_node(node, owner)
                elif node is owner.layer.nodes[0]:
                    self._add_integer_layer(owner)
            except Unsupported as reason:
                raise NotImportable(f"TVM cannot import {node.kind} node {node.name!r}: {reason}") from reason
        activations = {name for planned in layers for name in planned.outputs}
        for name in self.graph.outputs:
            if name not in activations:
                self.outputs.append((Slot("tensor", name, None), self.held[name].expr))

    def _emit(self, expr: Expr) -> Expr:
        return expr if isinstance(expr, relax.Var | tvm.ir.GenericConst) else self.builder.emit(expr, self.prefix)

    def _convert(self, node: Node, inputs: list[Expr | Array | None]) -> dict[str, Expr]:
        check_operator(node)
        site = Site(self.builder, node, inputs, self.graph.opsets[""])
        if checked := site.bounded_indices():
            indices, flags = checked
            site = replace(site, inputs=[inputs[0], indices, *inputs[2:]])
            self.outputs.append((Slot("index", node.name, self.layer), self._emit(flags)))
        results = convert(site)
        self._note_if_doubtful(node)
        return {name: self._emit(result) for name, result in zip(node.outputs, results, strict=False) if name}

    def _note_if_doubtful(self, node: Node) -> None:
        if not is_doubtful(node):
            return
        known, specs = {}, []
        for name in node.reads:
            held = self.held.get(name)
            if held and isinstance(held.value, np.ndarray) and held.encoding is None:
                known[name] = held.value
            else:
                shape = held.shape if held else self.coded_shapes[name]
                dtype = np.dtype(str(held.expr.ty.dtype) if held and held.encoding is None else np.float32)
                specs.append(InputSpec(name, dtype, shape))
        self.doubtful[node] = Graph((node,), tuple(specs), node.writes, known, self.graph.opsets)

    def _checked(self, name: str, expr: Expr) -> Expr:
        if name in self.program.dtypes and str(expr.ty.dtype) != self.program.dtypes[name].name:
            raise Unsupported(f"it would make {name!r} {expr.ty.dtype}, not {self.program.dtypes[name]}")
        return expr

    def _add_plain_node(self, node: Node) -> None:
        """Shape and index arithmetic, which is done now if it depends on shapes alone."""
        if node.kind in ("Shape", "Size"):
            shape = self.held[node.inputs[0]].shape[node.attribute("start", 0) : node.attribute("end")]
            values = np.array(shape if node.kind == "Shape" else np.prod(shape), np.int64)
            self.held[node.outputs[0]] = _RelaxTensor(values)
            return
        known = {name: value for name in node.reads if isinstance(value := self.held[name].value, np.ndarray)}
        if len(known) == len(node.reads) and node.kind not in operators.RANDOM and "Sequence" not in node.op:
            alone = replace(self.graph, nodes=(node,), inputs=(), outputs=node.writes, constants=known)
            for name, value in OrtSession(alone, optimize=False).run({}).items():
                self.held[name] = _RelaxTensor(np.asarray(value))
            return
        results = self._convert(node, [self._real(self.held[name]) if name else None for name in node.inputs])
        self.held |= {name: _RelaxTensor(self._checked(name, expr)) for name, expr in results.items()}

    def _add_float_node(self, node: Node, planned: LayerPlan) -> None:
        check_operator(node)
        operands = [self._read(name, planned) if name else None for name in node.inputs]
        for position, rounding in planned.dynamic_at(node).items():
            operands[position] = self._rounded(self._read(node.inputs[position], planned), rounding)
        first = operands[0] if operands else None
        if first and first.encoding and first.encoding.axis is None and moves_codes(node, self.graph.constants):
            results = {name: _RelaxTensor(expr, first.encoding) for name, expr in self._move(node, first).items()}
        else:
            in_half = node.kind in operators.WEIGHTED and all(part and part.encoding == FP16 for part in operands[:2])
            inputs = [
                part and (part.value if in_half and at < 2 else self._real(part)) for at, part in enumerate(operands)
            ]
            converted = self._convert(node, inputs)
            results = {name: _RelaxTensor(self._checked(name, expr), FP32) for name, expr in converted.items()}
        for name, result in results.items():
            if self.program.dtypes.get(name) == np.dtype(np.float32):
                self._keep(name, result, planned)
            else:
                self.held[name] = _RelaxTensor(result.value)

    def _rounded(self, source: _RelaxTensor, rounding: DynamicRounding) -> _RelaxTensor:
        nodes, constants = rounding_nodes("source", rounding, Namer(self.graph))
        values: dict[str, Expr | Array] = {"source": self._real(source), **constants}
        for node in nodes:
            (result,) = convert(Site(self.builder, node, [values[name] for name in node.inputs], self.graph.opsets[""]))
            values[node.outputs[0]] = self._emit(result)
        return _RelaxTensor(values[nodes[-1].outputs[0]], FP32)

    def _move(self, node: Node, source: _RelaxTensor) -> dict[str, Expr]:
        """Run a node that only moves its first input's elements, on their codes."""
        assert source.encoding
        settings = [self._real(self.held[name]) if name else None for name in node.inputs[1:]]
        if node.kind == "Pad":
            settings[1:2] = [source.encoding.zero_point.astype(source.encoding.dtype)]
        return self._convert(node, [source.value, *settings])

    def _add_integer_layer(self, planned: LayerPlan) -> None:
        node, name = planned.layer.nodes[0], planned.layer.name
        inputs = {name: self._read(name, planned) for name in planned.inputs}
        moved: dict[str, Expr] = {}
        self._note_if_doubtful(node)

        def move(term: terms.Moved) -> Expr:
            if not moved:
                moved.update(self._move(node, inputs.get(node.inputs[0]) or self._read(node.inputs[0], planned)))
            return moved[term.output]

        emitter = IntegerEmitter(self._emit, {name: held.expr for name, held in inputs.items()}, move)
        shapes = {name: held.shape for name, held in inputs.items()}
        for tensor, result in describe(planned, self.graph.constants, shapes, self.program.arithmetic).items():
            self.held[tensor] = _RelaxTensor(emitter.result(result), planned.outputs[tensor])
            self.outputs.append((Slot("tensor", tensor, name), self.held[tensor].value))
        self.held |= {tensor: _RelaxTensor(expr) for tensor, expr in moved.items() if tensor not in planned.outputs}
        self.outputs += [(Slot("overflow", name, name), flags) for flags in emitter.overflows]
        if len(node.writes) > 1 and not all(tensor in self.held for tensor in node.writes):
            raise Unsupported("it computes only some of that operator's outputs")

    def _keep(self, name: str, computed: _RelaxTensor, planned: LayerPlan) -> None:
        """Round a float result as the plan says, and watch it for NaN and infinity."""
        inner = Encoding.in_format(planned.precision.activations) if planned.precision.rounds_inside else FP32
        encoding = planned.outputs.get(name, inner)
        if name in self.program.watched and encoding.is_integer:
            self._watch(name, computed, planned)
        ties_away = self.program.arithmetic.datapath(encoding.bits).ties_away(is_input=not planned.layer.nodes)
        self.held[name] = self._recode(computed, encoding, ties_away)
        if name in self.program.watched and not encoding.is_integer:
            self._watch(name, self.held[name], planned)
        if name in planned.outputs:
            self.outputs.append((Slot("tensor", name, planned.layer.name), self.held[name].expr))

    def _watch(self, name: str, held: _RelaxTensor, planned: LayerPlan) -> None:
        if held.encoding and not held.encoding.is_integer:
            flags = self._emit(op.logical_not(op.isfinite(held.expr)))
            self.outputs.append((Slot("nonfinite", name, planned.layer.name), flags))

    def _read(self, name: str, planned: LayerPlan) -> _RelaxTensor:
        if name in planned.constants:
            return _RelaxTensor(np.asarray(planned.constants[name].codes), planned.constants[name].encoding)
        held, wanted = self.held[name], planned.inputs.get(name)
        if wanted is None or held.encoding is None or held.encoding == wanted:
            return held
        if not (wanted.is_integer and held.encoding.is_integer):
            return self._recode(held, wanted)
        result = requantized(terms.Codes(name, held.encoding), wanted, self.program.arithmetic)
        return _RelaxTensor(IntegerEmitter(self._emit, {name: held.expr}).result(result), wanted)

    def _real(self, held: _RelaxTensor) -> Expr | Array:
        """Codes as float32 values."""
        encoding = held.encoding
        if encoding is None or encoding == FP32:
            return held.value
        if isinstance(held.value, np.ndarray):
            with np.errstate(over="ignore"):
                return encoding.dequantize(held.value).astype(np.float32)
        value = op.astype(held.value, "float32")
        if encoding.is_integer:
            value = op.subtract(value, constant(encoding.zero_point, np.float32))
            value = op.multiply(value, constant(encoding.scale, np.float32))
        return self._emit(value)

    def _recode(self, held: _RelaxTensor, encoding: Encoding, ties_away: bool = False) -> _RelaxTensor:
        """Through float32, and as QuantizeLinear rounds, unless `ties_away`. NaN takes the zero point."""
        if held.encoding == encoding:
            return held
        value = _RelaxTensor(self._real(held)).expr
        if encoding.format == BF16:
            return _RelaxTensor(rounded_to_bf16(value, self._emit), encoding)
        if encoding.is_integer:
            low, high = (constant(end - encoding.zero_point, np.float32) for end in encoding.code_range)
            exact = self._emit(op.divide(value, constant(encoding.scale, np.float32)))
            steps = self._emit(op.round(exact))
            if ties_away:
                half = constant(0.5, np.float32)
                is_tie = op.equal(op.abs(op.subtract(exact, steps)), half)
                steps = self._emit(op.where(is_tie, op.add(exact, op.multiply(op.sign(exact), half)), steps))
            steps = op.where(op.isnan(steps), constant(0, np.float32), op.minimum(op.maximum(steps, low), high))
            value = op.add(op.astype(steps, "int32"), constant(encoding.zero_point, np.int32))
        return _RelaxTensor(self._emit(value if encoding == FP32 else op.astype(value, encoding.dtype.name)), encoding)


def _identifier(name: str) -> str:
    return re.sub(r"^(?=\d|$)", "_", re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_"))
