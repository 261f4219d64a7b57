"""Runs a plan as compiled code, with the target's own integer arithmetic."""

import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quantscope.config.compile import Compile
from quantscope.core import FP16, Array, Feed, Frame, Shape, Tensor
from quantscope.core.stacks import stack_arrays
from quantscope.engines.base import float_arithmetic
from quantscope.engines.tvm.child import Child, shared_child
from quantscope.engines.tvm.program import Program, RawFrames, Recipe, Toolchain
from quantscope.engines.watching import always_watched, watched_tensors
from quantscope.model import Network
from quantscope.quant import Plan
from quantscope.quant.integer.layers import is_integer_layer
from quantscope.results import BuildSummary, LayerArithmetic
from quantscope.runtime.cache import warn_not_cached

_NO_PASSES = BuildSummary()


def find_obstacle(network: Network, shapes: Sequence[Mapping[str, Shape]]) -> str | None:
    """Why TVM cannot compile a network at these input shapes, if it cannot."""
    program, toolchain = Program.in_float(network), Toolchain.from_environment()
    obstacle: str | None = shared_child().call("sessions.obstacle", program, shapes, toolchain)
    return obstacle


def check_options(options: Compile) -> None:
    """Refuse a pass that is unknown or cannot be loaded, before any long work."""
    if options.files:
        shared_child().call("server.extend_path", list(filter(None, sys.path)))
    shared_child().call("sessions.check_options", options, Toolchain.from_environment().cpu, options=options)


class TvmEngine:
    """The `Engine` that compiles a plan with TVM."""

    def __init__(self, plan: Plan, recipe: Recipe | None = None) -> None:
        self._plan = plan
        self._recipe = recipe or Recipe()
        self._summaries: dict[tuple[Shape, ...], BuildSummary] = {}
        watched = [name for planned in always_watched(plan) for name in watched_tensors(planned, plan)]
        self._outputs_only = {"tensor": frozenset(plan.network.graph.outputs), "nonfinite": frozenset(watched)}
        self._child = shared_child()
        self._session: int = self._child.call(
            "sessions.open_session", Program.of(plan), Toolchain.from_environment(), self._recipe
        )
        # Nobody closes the copy that a cluster's worker gets.
        self._abandon = weakref.finalize(self, _close_session, self._child, self._session)
        self._abandon.atexit = False

    def __reduce__(self) -> tuple[type["TvmEngine"], tuple[Plan, Recipe]]:
        return TvmEngine, (self._plan, self._recipe)

    def run(self, inputs: Feed, all_layers: bool) -> Frame:
        return self.run_batch([inputs], all_layers)[0]

    def run_batch(self, feeds: Sequence[Feed], all_layers: bool) -> list[Frame]:
        """One message. The compiled model still takes one sample at a time, so the batch changes no result."""
        specs = self._plan.network.graph.inputs
        stacks = [stack_arrays([np.asarray(feed[spec.name], spec.dtype) for feed in feeds]) for spec in specs]
        raw: RawFrames = self._call("run", stacks, len(feeds), None if all_layers else self._outputs_only)
        narrowed = set(self.summary(feeds[0]).fp16_tensors)
        tensors = {name: self._tensors(name, codes, name in narrowed) for name, codes in raw.tensors.items()}
        return [
            Frame(
                {name: own[at] for name, own in tensors.items()}, raw.nonfinite.get(at, {}), raw.overflows.get(at, {})
            )
            for at in range(len(feeds))
        ]

    def summary(self, feed: Feed) -> BuildSummary:
        """What the scheme's own passes do to the build for this sample's shapes."""
        shapes = tuple(np.shape(feed[spec.name]) for spec in self._plan.network.graph.inputs)
        if self._recipe.options.passes and shapes not in self._summaries:
            self._summaries[shapes] = self._call("summarize", shapes)
        return self._summaries.get(shapes, _NO_PASSES)

    def _call(self, function: str, *arguments: object) -> Any:
        return self._child.call(f"sessions.{function}", self._session, *arguments, options=self._recipe.options)

    def _tensors(self, name: str, stack: Array, is_narrowed: bool) -> list[Tensor]:
        """A pass that computes a tensor in fp16 widens it to return it. This undoes that, if it is lossless."""
        encoding, rows = self._plan.encodings.get(name), [stack[at, ...] for at in range(len(stack))]
        if encoding is not None and (encoding.is_integer or (encoding.width and stack.dtype == encoding.dtype)):
            return [Tensor(codes, encoding) for codes in rows]
        return [
            Tensor(halves, FP16)
            if is_narrowed and np.array_equal(halves := FP16.quantize(codes), codes, equal_nan=True)
            else Tensor.plain(codes)
            for codes in rows
        ]

    def arithmetic(self, layer: str) -> LayerArithmetic:
        planned = self._plan.by_name[layer]
        if is_integer_layer(planned, self._plan.network.graph.constants, self._plan.target.arithmetic):
            return "integer"
        return float_arithmetic(planned)

    def close(self) -> None:
        if self._abandon.detach():
            _close_session(self._child, self._session)


def _close_session(child: Child, session: int) -> None:
    if child.is_running and (failure := child.call("sessions.close_session", session)):
        warn_not_cached("Compiled kernels", failure)
