"""Fitting a sequence to a streaming model's inputs: each array has its steps on its first axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quantscope.core import Array, InputSpec
from quantscope.data.feeds import FeedError, build_feed, cast_to, name_arrays

_LAYOUT = (
    "With `model.state` a sample is a whole sequence, with steps on its first axis, "
    "so a file with all samples is [samples, steps, ...]."
)


def build_sequence(values: Any, inputs: Sequence[InputSpec]) -> tuple[dict[str, Array], int, int]:
    """Arrays whose rows are the steps as the model is fed, the repeats that fill a fixed batch, and the steps.

    A single value, or an array with one step, is the same at every step.
    """
    arrays = {name: np.atleast_1d(array) for name, array in name_arrays(values, inputs).items()}
    lengths = {name: len(array) for name, array in arrays.items()}
    steps = max(lengths.values())
    if not steps or any(length not in (1, steps) for length in lengths.values()):
        found = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        raise FeedError(f"the inputs need the same number of steps, above 0, but {found}. {_LAYOUT}")
    try:
        first, repeats = build_feed({name: array[0, ...] for name, array in arrays.items()}, inputs)
    except FeedError as error:
        raise FeedError(f"on its first step, {error} {_LAYOUT}") from error
    feed = {}
    for spec in inputs:
        whole, shape = cast_to(arrays[spec.name], spec), first[spec.name].shape
        is_repeated = whole[0, ...].size != first[spec.name].size
        rows = whole.reshape(len(whole), *((1, *shape[1:]) if is_repeated else shape))
        feed[spec.name] = np.broadcast_to(rows, (steps, *shape))
    return feed, repeats, steps
