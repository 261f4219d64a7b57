"""Made-up inputs that show a model's shapes where there is no data."""

from collections.abc import Mapping, Sequence

import numpy as np

from quantscope.core import Array, InputError, InputSpec, nearest


def free_axes(spec: InputSpec) -> list[int]:
    return [axis for axis, size in enumerate(spec.shape or ()) if not isinstance(size, int) or size < 1]


def length_axes(spec: InputSpec) -> list[int]:
    """The free axes that are no batch. A vector's one axis is a length, and an undeclared rank is taken as 2."""
    return [1] if spec.shape is None else [axis for axis in free_axes(spec) if axis or len(spec.shape) == 1]


def unsized_inputs(inputs: Sequence[InputSpec]) -> list[InputSpec]:
    return list(filter(length_axes, inputs))


def stand_in_feed(inputs: Sequence[InputSpec], values: Mapping[str, float]) -> dict[str, Array]:
    """One sample, with a free batch as 1. An input in `values` is filled with that number."""
    names = [spec.name for spec in inputs]
    if unknown := [name for name in values if name not in names]:
        raise InputError(f"--value: there is no input {unknown[0]!r}. Did you mean {nearest(unknown[0], names)!r}?")
    if unsized := unsized_inputs(inputs):
        listed = ", ".join(f"{spec.name!r} is {spec.shape_text}" for spec in unsized)
        flags = " ".join(f"--shape {spec.name}={_example(spec)}" for spec in unsized)
        raise InputError(
            f"The model has dynamic shapes: input {listed}. Placement and MACs depend on the sizes, so give those "
            f"that you will compile for: {flags}."
        )
    return {spec.name: _values(spec, values.get(spec.name)) for spec in inputs}


def _example(spec: InputSpec) -> str:
    free = free_axes(spec)
    return ",".join("SIZE" if axis in free else str(size) for axis, size in enumerate(spec.shape or ())) or "SIZE,..."


def _values(spec: InputSpec, given: float | None) -> Array:
    shape = [size if isinstance(size, int) and size > 0 else 1 for size in spec.shape or ()]
    if given is not None:
        with np.errstate(all="ignore"):
            filled = np.full(shape, np.float64(given)).astype(spec.dtype)
        if spec.dtype.kind != "f" and (filled != given).any():
            raise InputError(f"--value: input {spec.name!r} is {spec.dtype}, which cannot hold {given:g}.")
        return filled
    if spec.dtype.kind == "f":
        return np.asarray(np.random.default_rng(0).random(shape), spec.dtype)
    # 1 is an index into nearly any table, a length, and a mask that hides nothing.
    return np.full(shape, "1" if spec.dtype.kind == "O" else 1, spec.dtype)
