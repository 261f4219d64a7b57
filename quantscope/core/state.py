"""Runs a streaming model over a sequence. Whatever computes one step is fed back its own state."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias, TypeVar

import numpy as np

from quantscope.core.arrays import Array, Feed, Shape
from quantscope.core.errors import InputError
from quantscope.core.sample import Sample
from quantscope.core.stacks import stack_frames, stack_values
from quantscope.core.tensor import Frame

Values: TypeAlias = Mapping[str, Array]
Result = TypeVar("Result")

# Statistics cost about the same for one small step as for many, so steps are gathered up to these limits.
_BLOCK_STEPS, _BLOCK_BYTES = 256, 2**22


@dataclass(frozen=True, eq=False)
class State:
    """What a model carries from step to step: for each such input, the output that feeds it, and its first value.

    It is empty for any other model. A sample is then its own one step, and no tensor gets an axis of steps.
    """

    sources: Mapping[str, str] = field(default_factory=dict)
    zeros: Mapping[str, Array] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.sources)

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.sources.values())

    def results(self, outputs: Sequence[str]) -> list[str]:
        """Those of a model's outputs that are not only its state."""
        return [name for name in outputs if name not in self.outputs] or list(outputs)

    def stacked_axis(self, axis: int | None) -> int | None:
        """Where an axis of one step's tensor lies once steps are stacked."""
        return axis + 1 if self and axis is not None and axis >= 0 else axis

    def first(self, sample: Sample) -> Sample:
        return self._step(sample, 0, self.zeros) if self else sample

    def play(
        self, sample: Sample, run: Callable[[Sample], Result], read: Callable[[Result, str], Array | None]
    ) -> Iterator[tuple[Sample, Result]]:
        """Each step as it was fed, with its result. `read` takes an output's real values out of a result."""
        if not self:
            yield sample, run(sample)
            return
        carried = self.zeros
        for position in range(sample.steps or 0):
            step = self._step(sample, position, carried)
            yield step, (result := run(step))
            carried = {name: self._carried(name, read(result, self.sources[name]), step) for name in self.sources}

    def frames(self, sample: Sample, run: Callable[[Sample], Frame]) -> Iterator[tuple[Sample, Frame]]:
        """`play` for a `Runner`, or for an engine."""
        return self.play(
            sample, run, lambda frame, name: tensor.as_operand() if (tensor := frame.tensors.get(name)) else None
        )

    def values(self, sample: Sample, run: Callable[[Feed], Values], names: Collection[str]) -> Iterator[Values]:
        """The tensors `names` at each step, for a `run` that gives real values."""
        for _, result in self.play(sample, lambda step: run(step.inputs), lambda result, name: result.get(name)):
            yield {name: result[name] for name in names}

    def whole(self, steps: Iterable[Values]) -> dict[str, Array]:
        """All steps as one array a tensor."""
        return stack_values(list(steps)) if self else dict(next(iter(steps)))

    def whole_frame(self, sample: Sample, run: Callable[[Sample], Frame], names: Collection[str]) -> Frame:
        """All steps of some tensors, with the counts of faults summed."""
        if not self:
            return run(sample)
        frames = self.frames(sample, run)
        return stack_frames([replace(one, tensors={name: one.tensors[name] for name in names}) for _, one in frames])

    def blocks(self, steps: Iterable[Values]) -> Iterator[Values]:
        """The steps in stacks of a bounded size."""
        return map(stack_values, gathered(steps, lambda values: values.values())) if self else iter(steps)

    def each_step(self, run: Callable[[Feed], Values], block: Values) -> dict[str, Array]:
        """`run` on stacked steps that hold their state already. Nothing is fed back."""
        if not self:
            return dict(run(block))
        steps = range(len(next(iter(block.values()))))
        return stack_values([run({name: values[step, ...] for name, values in block.items()}) for step in steps])

    def _step(self, sample: Sample, position: int, carried: Values) -> Sample:
        inputs = {name: values[position, ...] for name, values in sample.inputs.items()}
        return replace(sample, inputs=inputs | dict(carried), steps=None)

    def _carried(self, name: str, values: Array | None, step: Sample) -> Array:
        zeros = self.zeros[name]
        if values is None or values.shape != zeros.shape:
            found = "is missing" if values is None else f"is {list(values.shape)}"
            raise InputError(
                f"model.state: on sample {step.id}, a run's output {self.sources[name]!r} {found}, but it must feed "
                f"input {name!r}, which is {list(zeros.shape)}. Every run must return the state, in one shape."
            )
        return np.asarray(values, zeros.dtype)


def gathered(steps: Iterable[Result], arrays: Callable[[Result], Iterable[Array]]) -> Iterator[list[Result]]:
    """Runs of steps whose `arrays` have the same shapes, and take little memory together."""
    block: list[Result] = []
    shapes, size = list[Shape](), 0
    for step in steps:
        own = list(arrays(step))
        is_full = len(block) == _BLOCK_STEPS or size * len(block) > _BLOCK_BYTES
        if block and (is_full or shapes != [one.shape for one in own]):
            yield block
            block = []
        if not block:
            shapes, size = [one.shape for one in own], sum(one.nbytes for one in own)
        block.append(step)
    if block:
        yield block
