"""What all samples of a config have in common, which a rewrite may rely on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import overload

import numpy as np

from quantscope.core import Array, Feed, InputSpec, Sample, Shape
from quantscope.core.state import State

# An integer input up to this size, or a single float, may be a setting, such as a sample rate or a flag.
_SETTING_ELEMENTS = 8


@dataclass(frozen=True, eq=False)
class Cases(Sequence[Feed]):
    """The feed of one sample for each combination of input shapes, read when needed.

    `fixed` holds the settings that are the same in all samples, and at all steps.
    """

    shapes: Sequence[Mapping[str, Shape]]
    read: Callable[[int], Feed]
    fixed: Mapping[str, Array]

    @classmethod
    def of_feed(cls, feed: Feed) -> "Cases":
        return find_cases([[Sample(feed)]], State())

    def __len__(self) -> int:
        return len(self.shapes)

    @overload
    def __getitem__(self, position: int) -> Feed: ...
    @overload
    def __getitem__(self, position: slice) -> list[Feed]: ...
    def __getitem__(self, position: int | slice) -> Feed | list[Feed]:
        if isinstance(position, slice):
            return [self.read(one) for one in range(len(self))[position]]
        return self.read(position)

    def narrowed(self, spec: InputSpec) -> InputSpec:
        """With each size fixed that all samples share."""
        shapes = [one[spec.name] for one in self.shapes]
        if len(set(map(len, shapes))) > 1:
            return spec
        axes = zip(spec.shape or [None] * len(shapes[0]), zip(*shapes, strict=True), strict=True)
        return replace(spec, shape=tuple(sizes[0] if len(set(sizes)) == 1 else free for free, sizes in axes))


def find_cases(datasets: Iterable[Sequence[Sample]], state: State) -> Cases:
    """It reads every prepared sample of `datasets`."""
    places: dict[tuple[tuple[str, Shape], ...], tuple[Sequence[Sample], int]] = {}
    fixed: dict[str, Array] | None = None
    for samples in datasets:
        for position in range(len(samples)):
            step = state.first(sample := samples[position]).inputs
            places.setdefault(tuple((name, values.shape) for name, values in step.items()), (samples, position))
            if fixed is None:
                fixed = {name: step[name].copy() for name in sample.inputs if _is_setting(step[name])}
            fixed = {
                name: value
                for name, value in fixed.items()
                if step[name].shape == value.shape and np.all(sample.inputs[name] == value)
            }
    found = list(places.values())
    return Cases([dict(key) for key in places], lambda n: state.first(found[n][0][found[n][1]]).inputs, fixed or {})


def _is_setting(values: Array) -> bool:
    return values.size <= _SETTING_ELEMENTS if values.dtype.kind in "iub" else values.size == 1
