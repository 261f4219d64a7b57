"""Fitting a sample's arrays to a model's inputs: names, shapes and types."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from quantscope.core import Array, InputSpec, Shape, nearest
from quantscope.data.keys import GROUP_KEYS, GROUP_LIKE_KEYS, SAMPLE_KEYS, find_key, fold_key

LABEL_KEYS = ("label", "labels")


class FeedError(Exception):
    """A misfit between a sample and the model. The caller adds its file and id."""


def label_key(keys: Collection[str], inputs: Sequence[InputSpec]) -> str | None:
    names = {spec.name for spec in inputs}
    return next((key for key in LABEL_KEYS if key in keys and key not in names), None)


def group_key(keys: Collection[str], inputs: Sequence[InputSpec]) -> str | None:
    names = {spec.name for spec in inputs}
    return find_key((key for key in keys if key not in names), GROUP_KEYS)


def match_keys(keys: Collection[str], inputs: Sequence[InputSpec], single: Collection[str]) -> dict[str, str]:
    """The key that holds each input: its name, or for a model with one input, the one key with no other meaning.

    `single` are the keys with one value a sample. `id` or `video` has another meaning only if it is among them.
    """
    missing = [spec.name for spec in inputs if spec.name not in keys]
    if not missing:
        return {spec.name: spec.name for spec in inputs}
    taken = {label_key(keys, inputs), group_key(keys, inputs), *(spec.name for spec in inputs)}
    spare = [str(key) for key in keys if key not in taken]
    spare = [key for key in spare if key not in single or fold_key(key) not in SAMPLE_KEYS + GROUP_LIKE_KEYS] or spare
    if len(inputs) == 1 and len(spare) == 1:
        return {missing[0]: spare[0]}
    if len(inputs) > 1 and spare:
        fix = f"If {nearest(missing[0], spare)!r} is that input, rename it."
    else:
        fix = "Name each array after its input, and the labels 'label'."
    held = ", ".join(map(repr, keys)) or "none"
    raise FeedError(f"no array is named after the model's input {missing[0]!r}; the keys are {held}. {fix}")


def name_arrays(values: Any, inputs: Sequence[InputSpec]) -> dict[str, Array]:
    """Arrays by input name, from a mapping or from the one array of a model with one input."""
    if isinstance(values, Mapping):
        if all(spec.name in values for spec in inputs):
            return {spec.name: _as_array(values[spec.name], spec.name) for spec in inputs}
        single = [key for key, value in values.items() if np.isscalar(value) or getattr(value, "shape", None) == ()]
        return {name: _as_array(values[key], name) for name, key in match_keys(values, inputs, single).items()}
    if len(inputs) != 1:
        names = ", ".join(repr(spec.name) for spec in inputs)
        raise FeedError(f"there is one array, but the model's inputs are {names}. Give an array for each, by name.")
    return {inputs[0].name: _as_array(values, inputs[0].name)}


def build_feed(values: Any, inputs: Sequence[InputSpec]) -> tuple[dict[str, Array], int]:
    """Fresh arrays exactly as the model is fed, and how often the item is repeated to fill a fixed batch."""
    arrays = name_arrays(values, inputs)
    feed = {spec.name: cast_to(arrays[spec.name], spec) for spec in inputs}
    layouts, repeats = _fitted(tuple(values.shape for values in feed.values()), tuple(inputs))
    for name, (shape, is_repeated) in zip(feed, layouts, strict=True):
        feed[name] = np.repeat(feed[name].reshape(shape), repeats, axis=0) if is_repeated else feed[name].reshape(shape)
    return feed, repeats


@lru_cache(maxsize=64)  # most sets have one shape, and a small model runs in less time than this takes
def _fitted(given: tuple[Shape, ...], inputs: tuple[InputSpec, ...]) -> tuple[list[tuple[Shape, bool]], int]:
    """Each input's shape for one item and whether it is repeated, and how often."""
    shapes = list(map(_with_unit_axes, given, inputs))
    # Where inputs disagree, a fixed first axis is no batch: it may count the layers of a recurrent state.
    sizes = set(map(_leading, shapes, inputs)) - {None, 1}
    repeats = (sizes.pop() or 1) if len(sizes) == 1 else 1
    layouts = []
    for own, shape, spec in zip(given, shapes, inputs, strict=True):
        is_repeated = repeats > 1 and _leading(shape, spec) == repeats
        if not fits((repeats, *shape[1:]) if is_repeated else shape, spec):
            raise FeedError(_shape_advice(own, spec))
        layouts.append((shape, is_repeated))
    return layouts, repeats


def fixed_size(dimension: int | str | None) -> int | None:
    return dimension if isinstance(dimension, int) and dimension > 0 else None


def fits(shape: Shape, spec: InputSpec) -> bool:
    if spec.shape is None:
        return True
    return len(shape) == len(spec.shape) and all(
        fixed_size(wanted) in (None, size) for size, wanted in zip(shape, spec.shape, strict=True)
    )


def _as_array(value: Any, name: str) -> Array:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise FeedError(f"input {name!r} is not an array ({error}). Give a numpy array.") from error


def _with_unit_axes(shape: Shape, spec: InputSpec) -> Shape:
    """Add the batch axis. Other axes of size 1 are added or dropped only where the model fixes all sizes."""
    if spec.shape is None:
        return shape
    batched = (1, *shape) if len(shape) == len(spec.shape) - 1 else shape
    if fits(batched, spec):
        return batched
    sizes = [fixed_size(dimension) or 0 for dimension in spec.shape[1:]]
    if [size for size in sizes if size != 1] == [size for size in shape if size != 1] and all(sizes):
        return (1, *sizes) if spec.shape else ()
    return batched


def _leading(shape: Shape, spec: InputSpec) -> int | None:
    """For the shape of one item, the size that the model fixes for its first axis, or 0 if that is free."""
    if not spec.shape or len(shape) != len(spec.shape) or shape[0] != 1:
        return None
    return fixed_size(spec.shape[0]) or 0


def _shape_advice(shape: Shape, spec: InputSpec) -> str:
    fix = "The first axis of a file with all samples counts them; the others must be the model's."
    if spec.shape and len(spec.shape) == 4 and len(shape) >= 3:
        first, middle, last = shape[-3:]
        batch = fixed_size(spec.shape[0]) or 1
        if fits((batch, last, first, middle), spec):
            fix = "The data has its channels last and the model first: transpose it to NCHW."
        elif fits((batch, middle, last, first), spec):
            fix = "The data has its channels first and the model last: transpose it to NHWC."
    return f"input {spec.name!r} has shape {list(shape)}, but the model takes {spec.shape_text}. {fix}"


def cast_to(array: Array, spec: InputSpec) -> Array:
    """A copy in the model's type. Floats may be rounded to a narrower float; no other value may change."""
    if spec.dtype.kind in "OUS" and array.dtype.kind in "OUS":
        return array.astype(str).astype(object)
    if array.dtype.kind not in "biuf":
        held = "None" if array.ndim == 0 and array.item() is None else f"{array.dtype} values"
        raise FeedError(f"input {spec.name!r} holds {held}, but the model takes {spec.dtype}. Give numbers.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        position = np.argwhere(~np.isfinite(array))[0]
        raise FeedError(
            f"input {spec.name!r} has a non-finite value ({array[tuple(position)]}) at {position.tolist()}. "
            "Repair or remove this sample."
        )
    if spec.encoding and array.dtype == spec.encoding.dtype:
        array = spec.encoding.dequantize(array)
    elif spec.encoding and array.dtype.kind in "iu" and array.dtype != np.uint8:  # which are pixels
        raise FeedError(
            f"input {spec.name!r} holds {array.dtype} values, which may be codes or real values. "
            f"Give codes as {spec.encoding.dtype}, or real values as float32."
        )
    # numpy also calls 64-bit integers safe in float64, which they are not.
    if array.dtype == spec.dtype or (array.itemsize < 8 and np.can_cast(array.dtype, spec.dtype)):
        return array.astype(spec.dtype, order="C")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(spec.dtype, order="C")
        if array.dtype.kind == "f" and spec.dtype.kind == "f":
            changed = ~np.isfinite(cast)
        else:
            changed = (cast != array) | (cast.astype(array.dtype) != array)
    if changed.any():
        raise FeedError(
            f"input {spec.name!r} holds {array[changed].flat[0]}, which the model's type, {spec.dtype}, cannot hold. "
            f"Scale or convert the data to {spec.dtype} as the model expects."
        )
    return cast
