"""Turns a scheme's `compile` section into the list of passes that a build runs."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import tvm
from tvm import relax

from quantscope.config.compile import Compile
from quantscope.core import InputError, cause_of, nearest
from quantscope.engines.tvm.machine import Machine
from quantscope.engines.tvm.passes.body import Module
from quantscope.engines.tvm.pipeline import TO_BYTECODE, Pass, build_passes
from quantscope.results.compilation import Origin
from quantscope.runtime.hooks import LoadedHook, hook_file

# TVM's passes declare no prerequisites. Without these, each finds nothing to work on and says nothing.
_ANNOTATED = ("LegalizeOps", "AnnotateTIROpPattern")
PREREQUISITES: dict[str, tuple[str, ...]] = {
    "AnnotateTIROpPattern": ("LegalizeOps",),
    "FuseOps": _ANNOTATED,
    "FuseTIR": (*_ANNOTATED, "FuseOps"),
    "RewriteDataflowReshape": ("LegalizeOps",),
    "AttachAttrLayoutFreeBuffers": ("LegalizeOps",),
    "SpecializePrimFuncBasedOnCallSite": ("LegalizeOps",),
}
# A Sequential inside a user's pass would skip any pass above the context's level, without a word.
_EVERY_LEVEL = 4


def passes_for(options: Compile, machine: Machine) -> list[Pass]:
    """The scheme's passes, each after its prerequisites, and then the lowering."""
    lowering = build_passes(machine, options.fuse)
    _check_disabled(options, lowering)
    chosen: list[Pass] = []
    for name, arguments in options.calls:
        if name not in options.disable:
            chosen += [_builtin(needed, {}, "prerequisite") for needed in _missing(name, chosen)]
            chosen.append(_from_file(name, arguments) if ":" in name else _builtin(name, arguments, "scheme"))
    return [*chosen, *(step for step in lowering if step.origin == "required" or step.name not in options.disable)]


def label(name: str) -> str:
    """A pass's name without its file's folder."""
    return f"{hook_file(name).name}:{name.rpartition(':')[2]}" if ":" in name else name


def reason(error: BaseException) -> str:
    return cause_of(error, 400)


def _missing(name: str, before: list[Pass]) -> tuple[str, ...]:
    """Only passes that have just run count, since any other may add operators that they have not seen."""
    needed, names = PREREQUISITES.get(name, ()), tuple(step.name for step in before)
    done = max((count for count in range(1, len(needed) + 1) if names[-count:] == needed[:count]), default=0)
    return needed[done:]


def _check_disabled(options: Compile, lowering: list[Pass]) -> None:
    optional = [*(step.name for step in lowering if step.origin == "optional"), *(name for name, _ in options.calls)]
    for name in options.disable:
        for user, _ in options.calls:
            if name in PREREQUISITES.get(user, ()) and user not in options.disable:
                raise InputError(f"compile.disable: {user} needs {name}. Disable both, or neither.")
        if name not in optional:
            is_required = any(step.name == name for step in lowering)
            problem = f"no build can do without {name}" if is_required else f"this build has no pass {label(name)!r}"
            hint = "" if is_required else f" (nearest: {nearest(label(name), map(label, optional))})"
            raise InputError(f"compile.disable: {problem}{hint}. Choose from {', '.join(map(label, optional))}.")


def _builtin(name: str, arguments: Mapping[str, Any], origin: Origin) -> Pass:
    known = [key for key in dir(relax.transform) if key[0].isupper() and callable(getattr(relax.transform, key))]
    if name in (*TO_BYTECODE, "VMBuiltinLower", "Decompose", "ChannelsLast", "CallKernels", "DispatchSortScan"):
        raise InputError(f"compile.passes: {name} is part of the lowering that follows these passes. Remove it.")
    if name not in known:
        raise InputError(
            f"compile.passes: tvm.relax.transform has no pass {name!r}. Did you mean {nearest(name, known)}? "
            "Write a pass of your own as file.py:function."
        )
    try:
        made = getattr(relax.transform, name)(**arguments)
    except Exception as error:  # TVM refuses arguments with errors of every kind
        raise InputError(
            f"compile.passes: {name} cannot be made from these arguments: {reason(error)}. "
            f"Write them as {{{name}: {{argument: value}}}}, or make the pass in a function of your own."
        ) from error
    if not isinstance(made, tvm.transform.Pass):
        raise InputError(f"compile.passes: {name} is not a pass. Remove it.")
    return Pass(name, partial(_guarded, name, made), origin)


def _from_file(reference: str, arguments: Mapping[str, Any]) -> Pass:
    hook = LoadedHook(reference)

    def run(module: Module) -> Module:
        with hook.running("as a pass"):
            return _call(hook.member, module, arguments)

    return Pass(label(reference), partial(_guarded, label(reference), run), "scheme")


def _call(hook: Any, module: Module, arguments: Mapping[str, Any]) -> Any:
    """A hook is a function of the module, one of TVM's pass objects, or a class or function that makes one."""
    if isinstance(hook, tvm.transform.Pass):
        return hook(module, **arguments)
    parameters = [] if inspect.isclass(hook) else list(inspect.signature(hook).parameters.values())
    needed = [part for part in parameters if part.default is part.empty and part.name not in arguments]
    if not needed:
        return hook(**arguments)(module)
    takes_context = len(needed) == 2 and needed[1].kind is needed[1].POSITIONAL_OR_KEYWORD
    return hook(module, *[tvm.transform.PassContext.current()] * takes_context, **arguments)


def _guarded(name: str, run: Callable[[Module], Any], module: Module) -> Module:
    try:
        with tvm.transform.PassContext(opt_level=_EVERY_LEVEL):
            result = run(module.clone())  # a pass may edit its argument
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"compile.passes: {name} failed on this model: {reason(error)}. Remove it.") from error
    if fault := _fault(module, result):
        raise InputError(f"compile.passes: {name} {fault}. Fix or remove that pass.")
    return result


def _fault(before: Module, after: Any) -> str | None:
    if not isinstance(after, tvm.IRModule):
        return f"returned {'None' if after is None else type(after).__name__}, not an IRModule"
    if "main" not in after or not isinstance(after["main"], relax.Function):
        return "left no Relax function `main`"
    try:
        relax.analysis.well_formed(after)
    except Exception as error:  # noqa: BLE001  (it becomes the message)
        return f"left the module ill-formed: {reason(error)}"
    old, new = before["main"], after["main"]
    if [str(part.ty) for part in old.params] != [str(part.ty) for part in new.params]:
        return "changed the parameters of `main`, which must stay the model's inputs"
    returned = new.body.body.ty
    wanted = old.body.body.ty.fields
    if not isinstance(returned, relax.TupleType) or len(returned.fields) != len(wanted):
        return f"changed what `main` returns, which must stay a tuple of {len(wanted)} tensors in the same order"
    for place, (was, now) in enumerate(zip(wanted, returned.fields, strict=True)):
        if len({str(part).replace("float16", "float32") for part in (was, now)}) > 1:
            return f"changed field {place} of what `main` returns from {was} to {now}"
    return None
