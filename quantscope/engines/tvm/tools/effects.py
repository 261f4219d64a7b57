"""Runs a scheme's own passes, and notes what they do to each layer."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import tvm_ffi
from tvm import relax

from quantscope.core import InputError, QuantscopeError
from quantscope.engines.tvm.frontend.module import ImportedModule, Slot
from quantscope.engines.tvm.machine import Machine
from quantscope.engines.tvm.passes.body import Expr, Module
from quantscope.engines.tvm.pipeline import Pass, apply
from quantscope.engines.tvm.tools.catalog import reason
from quantscope.engines.tvm.tools.dataflow import Dataflow, Statement
from quantscope.results.compilation import BuildSummary, PassEffect, RemovedLayer

_MOVES = ("permute_dims", "layout_transform", "reshape")


def own_passes(passes: Sequence[Pass]) -> list[Pass]:
    """Those that the scheme asks for. They come first."""
    return [step for step in passes if step.origin in ("scheme", "prerequisite")]


def differ(before: Module, after: Module) -> bool:
    return not tvm_ffi.structural_equal(before, after)


def run_own_passes(
    imported: ImportedModule, passes: Sequence[Pass], machine: Machine, outputs: Collection[str]
) -> tuple[Module, BuildSummary]:
    """`outputs` are the model's."""
    module, watch = imported.module, Watch(imported, outputs)
    for step in passes:
        before, module = module, apply(module, [step], machine)
        watch.note(step, module if differ(before, module) else None)
    return module, watch.summary()


@contextmanager
def blaming_own_passes(summary: BuildSummary) -> Iterator[None]:
    """For the rest of a build, which may not take what the scheme's passes made."""
    try:
        yield
    except Exception as error:
        names = [effect.name for effect in summary.passes if effect.changed]
        if isinstance(error, QuantscopeError) or not names:
            raise
        raise InputError(
            f"compile.passes: the module that {', '.join(names)} made cannot be built or run: {reason(error)}. "
            "Use `compile.disable` to find the pass that is at fault."
        ) from error


class Watch:
    """A record of the layers from pass to pass, since types cannot be seen once operators have become kernels."""

    def __init__(self, imported: ImportedModule, outputs: Collection[str]) -> None:
        self._imported, self._outputs = imported, outputs
        self._effects: list[PassEffect] = []
        self._removed: dict[str, RemovedLayer] = {}
        self._first: _LayerPresence | None = None
        self._last: _LayerPresence | None = None

    def note(self, step: Pass, changed: Module | None) -> None:
        number = len(self._effects) + 1
        self._effects.append(PassEffect(number=number, name=step.name, origin=step.origin, changed=changed is not None))
        if changed is None:
            return
        slots = self._imported.slots
        first = self._first = self._first or _state(self._imported.module, slots, self._outputs, None)
        last = self._last = _state(changed, slots, self._outputs, self._last or first)
        gone: dict[str, Literal["emptied", "bypassed"]] = {
            layer: "bypassed" if layer in last.computed else "emptied"
            for layer in first.computed
            if layer not in last.computed or (layer in first.used and layer not in last.used)
        }
        self._removed = {
            layer: self._removed.get(layer) or RemovedLayer(name=layer, how=how, by=step.name)
            for layer, how in gone.items()
        }

    def summary(self) -> BuildSummary:
        if self._first is None or self._last is None:
            return BuildSummary(passes=self._effects)
        return BuildSummary(
            passes=self._effects,
            removed_layers=list(self._removed.values()),
            fp16_layers=sorted(self._last.fp16_layers - self._first.fp16_layers),
            fp16_tensors=sorted(self._last.fp16_tensors - self._first.fp16_tensors),
        )


@dataclass(frozen=True)
class _LayerPresence:
    """Layers that have operations of their own, and those whose operations lead to the model's outputs."""

    computed: list[str]
    used: set[str]
    fp16_layers: set[str]
    fp16_tensors: set[str]


def _state(
    module: Module, slots: Sequence[Slot], outputs: Collection[str], earlier: _LayerPresence | None
) -> _LayerPresence:
    flow = Dataflow(module, slots)
    if earlier and not flow.outputs:
        return earlier
    tensors = [(slot, output) for slot, output in zip(slots, flow.outputs, strict=True) if slot.kind == "tensor"]
    computing = [one for one in flow.statements if not one.is_check]
    needed = flow.behind(output for slot, output in tensors if slot.name in outputs)
    # A cast that a pass adds for one layer may serve others, and so outlive it.
    working = [one for one in computing if one.operator != "astype" and not isinstance(one.value, relax.Var)]
    fp16_layers = {layer for one in working if _touches_fp16(one) for layer in one.layers}
    fp16_tensors = {slot.name for slot, output in tensors if _is_fp16(_origin(flow, output))}
    if earlier:
        hidden = {layer for one in computing if one.callee for layer in one.layers}
        fp16_layers |= earlier.fp16_layers & hidden
        fp16_tensors |= earlier.fp16_tensors & {slot.name for slot, _ in tensors if slot.layer in hidden}
    return _LayerPresence(
        computed=list(dict.fromkeys(layer for one in working for layer in one.layers)),
        used={layer for one in working if one in needed for layer in one.layers},
        fp16_layers=fp16_layers | {slot.layer for slot, _ in tensors if slot.layer and slot.name in fp16_tensors},
        fp16_tensors=fp16_tensors,
    )


def _origin(flow: Dataflow, output: Expr) -> Expr:
    """A result before it was widened or put back in ONNX's order, so as to be returned."""
    layers = first.layers if (first := flow.statement_of(output)) else None
    while (statement := flow.statement_of(output)) and statement.layers == layers and not _is_fp16(output):
        if isinstance(statement.value, relax.Var):
            output = statement.value
        elif statement.operator in ("astype", *_MOVES):
            output = statement.value.args[0]
        else:
            break
    return output


def _touches_fp16(statement: Statement) -> bool:
    arguments = statement.value.args if isinstance(statement.value, relax.Call) else ()
    return any(_is_fp16(part) for part in (statement.variable, *arguments))


def _is_fp16(expr: Expr) -> bool:
    return isinstance(expr.ty, relax.TensorType) and str(expr.ty.dtype) == "float16"
