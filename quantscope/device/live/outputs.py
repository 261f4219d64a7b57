"""Which of a runner's tensors are the model's outputs, and in which layout."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from quantscope.core import Array, InputError, Shape, Tensor, nearest, quoted
from quantscope.device.matching.layouts import Layout, layouts_between, squeezed
from quantscope.results.trace import MatchedBy

# Of several tensors that have an output's shape, one is taken only if its error is this many times below the others'.
_CLEAR_LEAD = 4


@dataclass(frozen=True)
class OutputMatch:
    """The runner's tensor for one output. `layout` is None for an output whose size depends on the values."""

    name: str
    layout: Layout | None
    matched_by: MatchedBy

    @property
    def reading(self) -> str | None:
        return None if self.layout in (None, Layout()) else str(self.layout)

    def restore(self, tensors: Mapping[str, Tensor], output: str, expected: Array, sample: str) -> Tensor:
        """In the model's layout. `expected` has the shape and the type that the model gives on this sample."""
        if (tensor := tensors.get(self.name)) is None:
            raise InputError(f"the runner did not return {self.name!r} on sample {sample}. Return every output.")
        if tensor.encoding is None and expected.dtype.kind == "f":
            raise InputError(
                f"the runner returned {self.name!r} as {tensor.codes.dtype} codes with no scale, on sample {sample}. "
                "Dequantize them, or return Tensor.of(codes, scale, zero_point)."
            )
        if self.layout is None and tensor.codes.ndim == expected.ndim:
            return tensor
        if self.layout is None or not _reads(self.layout, tensor.codes.shape, expected.shape):
            advice = "Check that the device runs this model."
            if self.layout and _layouts(tensor.codes.shape, expected.shape):
                advice = f"The first sample's was read as {str(self.layout)!r}: return the model's layout each time."
            raise InputError(
                f"the runner returned {self.name!r} in the shape {list(tensor.codes.shape)} on sample {sample}, but "
                f"the model's {output!r} is {list(expected.shape)}. {advice}"
            )
        return self.layout.restore(tensor, expected.shape)


def holds(tensors: Mapping[str, Tensor], fp32: Mapping[str, Array]) -> bool:
    """Whether each has a tensor of its name or its shape."""
    return all(
        name in tensors or any(_layouts(one.codes.shape, values.shape) for one in tensors.values())
        for name, values in fp32.items()
    )


def match_outputs(
    tensors: Mapping[str, Tensor],
    fp32: Mapping[str, Array],
    aliases: Mapping[str, str],
    user_map: Mapping[str, str | None],
    data_dependent: Collection[str],
) -> dict[str, OutputMatch]:
    """From one sample: by the user's map, by name, and else by shape and value. `aliases` lead to outputs."""
    named: dict[str, tuple[str, MatchedBy]] = {}
    for name in tensors:
        wanted = user_map.get(name, name) or ""
        if (output := aliases.get(wanted, wanted)) in fp32 and (name in user_map or output not in named):
            named[output] = name, "map" if name in user_map else "name"
    free = [name for name in tensors if name not in user_map and all(name != one for one, _ in named.values())]
    missing = [output for output in fp32 if output not in named]
    for output in missing:
        if output in tensors and output in user_map and not free:
            raise InputError(f"its `map` takes {output!r} for {user_map[output]!r}, which leaves none for that output.")
        name = free[0] if len(free) == len(missing) == 1 else _by_value(output, fp32[output], tensors, free)
        named[output] = name, "value"
        free.remove(name)
    return {
        output: OutputMatch(name, None if output in data_dependent else _layout(tensors[name], fp32[output]), how)
        for output, (name, how) in named.items()
    }


def _by_value(output: str, expected: Array, tensors: Mapping[str, Tensor], free: list[str]) -> str:
    fitting = (name for name in free if _layouts(tensors[name].codes.shape, expected.shape))
    errors = sorted((_error(tensors[name], _layout(tensors[name], expected), expected), name) for name in fitting)
    if len(errors) == 1 or (errors and _CLEAR_LEAD * errors[0][0] < errors[1][0]):
        return errors[0][1]
    held = f"{quoted([name for _, name in errors])} all fit" if errors else "no other tensor has its shape"
    hint = f" (the nearest name is {nearest(output, free)!r})" if free else ""
    raise InputError(
        f"the runner returns no tensor named {output!r}{hint}, and {held}, {list(expected.shape)}. "
        "Return it under that name, or name it in the device's `map`."
    )


def _layouts(stored: Shape, shape: Shape) -> list[Layout]:
    """Another axis order is allowed, and a flat buffer. Padding, or any other shape, would hide a wrong output."""
    if stored == shape:
        return [Layout()]
    return [one for one in layouts_between(stored, shape) if one.multiple == 1 and _reads(one, stored, shape)]


def _reads(layout: Layout, stored: Shape, shape: Shape) -> bool:
    """Also where a sample's length makes two layouts alike, as it does when it is 1 or the number of channels."""
    if len(stored) == 1:
        return stored[0] == math.prod(shape)
    return squeezed(layout.stored_shape(shape)) == squeezed(stored)


def _layout(tensor: Tensor, expected: Array) -> Layout:
    layouts = _layouts(tensor.codes.shape, expected.shape)
    return min(layouts, key=lambda layout: _error(tensor, layout, expected), default=Layout())


def _error(tensor: Tensor, layout: Layout, expected: Array) -> float:
    with np.errstate(all="ignore"):
        difference = layout.arrange(tensor.dequantize().astype(np.float64), expected.shape) - expected
        return float(np.nan_to_num(np.square(difference).sum(), nan=np.inf))
