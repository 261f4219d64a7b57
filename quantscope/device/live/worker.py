"""The process that a device's runner lives in, so that a hang or a crash ends the runner and not the command."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from quantscope.core import Encoding, InputError, QuantscopeError, Tensor, cause_of
from quantscope.runtime import codec
from quantscope.runtime.hooks import LoadedHook, hook_file, hook_scope, imported_files, place_in
from quantscope.runtime.in_memory import InMemory
from quantscope.runtime.plugins import load_plugin, registered_runners

LIST_IMPORTS = "imports"


@dataclass(frozen=True)
class Reply:
    """What the worker answers to any request. `runtime`, `in_order` and `cpu_nodes` are the runner's attributes."""

    error: str | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    runtime: str | None = None
    in_order: bool = False
    cpu_nodes: tuple[str, ...] = ()
    imported: dict[Path, str] = field(default_factory=dict)


def serve(channel: socket.socket, held: InMemory | None = None) -> None:
    """The first request opens the runner, the next ones run it or list its imports, and None closes it.

    `held` is a class in memory.
    """
    reference, model, options = codec.decode(channel.recv_into)
    with hook_scope(), ExitStack() as stack:
        try:
            runner = (held.value if held else _runner_class(reference, stack))(model, options)
            if not callable(getattr(runner, "run", None)):
                raise InputError("it has no method run(inputs, all_layers). Add one.")
            runtime, in_order = getattr(runner, "runtime", None), getattr(runner, "in_order", False) is True
            runtime = runtime if isinstance(runtime, str) else None  # a class may keep its interpreter under that name
            codec.send(channel, Reply(runtime=runtime, in_order=in_order, imported=imported_files()))
            while request := codec.decode(channel.recv_into):
                if request == LIST_IMPORTS:
                    codec.send(channel, Reply(imported=imported_files()))
                    continue
                try:
                    tensors = _as_tensors(runner.run(*request))
                    reply = Reply(tensors=tensors, cpu_nodes=_cpu_nodes(runner))
                except (Exception, SystemExit) as error:  # noqa: BLE001 - the parent reports it, and then closes
                    reply = Reply(_cause(error, reference))
                codec.send(channel, reply)
            if hasattr(runner, "close"):
                runner.close()
            codec.send(channel, Reply())
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the parent reports it
            codec.send(channel, Reply(_cause(error, reference)))


def _runner_class(reference: str, stack: ExitStack) -> Any:
    if ":" not in reference:
        return load_plugin(registered_runners()[reference])
    hook = LoadedHook(reference)
    stack.enter_context(hook.running("as a runner"))
    return hook.member


def _cpu_nodes(runner: object) -> tuple[str, ...]:
    nodes = getattr(runner, "cpu_nodes", None)
    if isinstance(nodes, str) or not isinstance(nodes, Iterable | None):
        raise InputError(f"its `cpu_nodes` is a {type(nodes).__name__}. Make it a list of names.")
    return () if nodes is None else tuple(map(str, nodes))


def _as_tensors(result: object) -> dict[str, Tensor]:
    if not isinstance(result, Mapping):
        raise InputError(f"it returned a {type(result).__name__}. Return a dict from each tensor's name to its array.")
    tensors = {}
    for name, value in result.items():
        codes = np.asarray(value.codes if isinstance(value, Tensor) else value)
        if codes.dtype.kind not in "biuf":
            raise InputError(f"it returned {name!r} as {codes.dtype} values. Return an array of numbers, or a Tensor.")
        codes = codes.astype(codes.dtype.newbyteorder("="), copy=False)
        encoding = value.encoding if isinstance(value, Tensor) else None
        tensors[str(name)] = Tensor.plain(codes) if encoding is None else _checked(name, codes, encoding)
    return tensors


def _checked(name: str, codes: np.ndarray[Any, Any], encoding: object) -> Tensor:
    advice = "Make it with Tensor.of(codes, scale, zero_point)."
    if not isinstance(encoding, Encoding) or encoding.dtype != codes.dtype:
        raise InputError(f"the encoding of {name!r} is not one for {codes.dtype} codes. {advice}")
    return Tensor.of(codes, encoding.scale, encoding.zero_point, encoding.axis)


def _cause(error: BaseException, reference: str) -> str:
    if isinstance(error, QuantscopeError):
        return str(error)
    place = f" ({place_in(error, hook_file(reference))})" if ":" in reference else ""
    return f"{cause_of(error)}{place}."


def _end_with_parent(lifeline: int) -> None:
    """A runner that hangs reads no request, so it would outlive a parent that was killed."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    descriptor, lifeline = map(int, sys.argv[1:])
    channel = socket.socket(fileno=descriptor)
    # Or a runner's own child would hide a crash, by keeping it open.
    channel.set_inheritable(False)
    os.register_at_fork(after_in_child=channel.close)
    threading.Thread(target=_end_with_parent, args=[lifeline], daemon=True).start()
    with suppress(ConnectionError):  # the command was killed, and nobody is left to tell
        serve(channel)
        return
    os.killpg(0, signal.SIGKILL)
