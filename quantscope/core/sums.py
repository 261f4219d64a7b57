"""Float64 sums of products over blocks of a tensor: the inner loops of every comparison."""

import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from quantscope.core.arrays import Array, Shape

# A few temporaries of this many float64 values stay in cache. With fewer, Python's share of the time grows.
BLOCK = 2**17
# BLAS spreads a longer dot product over its own threads, and then the sum depends on how many there are.
_LONGEST_DOT = 2**13
_SHORTEST_DOT = 32
# Samples of at most so many values can be summed as a stack. Not by BLAS, so that their place in it changes no bit.
MOST_STACKED = 2**13
_ALIGNMENT = 8  # float64 values

_thread = threading.local()

# A tensor seen as (before, channels, after).
ChannelLayout: TypeAlias = tuple[int, int, int]


def channel_layout(shape: Shape, axis: int | None) -> ChannelLayout:
    if axis is None or axis >= len(shape):
        return 1, 1, math.prod(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def blocks(layout: ChannelLayout) -> Iterator[tuple[slice, slice, slice]]:
    """Slices that cover a tensor in pieces of at most `BLOCK` elements."""
    before, channels, after = layout
    after_step = min(after, BLOCK)
    channel_step = min(channels, BLOCK // after_step)
    before_step = BLOCK // (after_step * channel_step)
    for i in range(0, before, before_step):
        for j in range(0, channels, channel_step):
            for k in range(0, after, after_step):
                yield slice(i, i + before_step), slice(j, j + channel_step), slice(k, k + after_step)


def scratch(shape: Shape) -> list[Array]:
    """This thread's three float64 arrays for a block of this shape. The next call hands out the same memory.

    Each starts on a cache line, since some BLAS builds add in an order that depends on the address.
    """
    if not hasattr(_thread, "rows"):
        memory = np.empty(3 * BLOCK + _ALIGNMENT)
        start = -(memory.__array_interface__["data"][0] // memory.itemsize) % _ALIGNMENT
        _thread.rows = list(memory[start : start + 3 * BLOCK].reshape(3, BLOCK))
    size = math.prod(shape)
    return [row[:size].reshape(shape) for row in _thread.rows]


def dot(left: Array, right: Array) -> float:
    """The sum of products of two contiguous arrays of one shape."""
    return float(_row_dots(left.reshape(-1), right.reshape(-1)))


def power(values: Array) -> float:
    """The sum of squares. Not through BLAS, whose threads would change its last digits and stall on busy cores."""
    flat = np.ravel(values)
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))


def sample_dots(left: Array, right: Array) -> Array:
    """Each sample's sum of products, in two contiguous stacks of one shape."""
    left, right = left.reshape(len(left), -1), right.reshape(len(right), -1)
    return np.asarray((left * right).sum(axis=1)) if left.shape[1] <= MOST_STACKED else _row_dots(left, right)


def channel_squares(block: Array) -> Array:
    """Each sample's and channel's sum of squares, in a contiguous (samples, before, channels, after) block."""
    _, before, channels, after = block.shape
    if before * channels * after <= MOST_STACKED:
        rows = np.square(block).sum(axis=3)
    elif after < _SHORTEST_DOT:
        return np.asarray(np.einsum("npcq,npcq->nc", block, block))
    else:
        rows = _row_dots(block, block)
    return np.asarray(rows[:, 0] if before == 1 else rows.sum(axis=1))


def channel_counts(flags: Array) -> Array:
    """How many are set in each channel of a (samples, before, channels, after) block."""
    samples, before, _, after = flags.shape
    # The narrowest sum that cannot overflow is several times faster than `count_nonzero` along axes.
    return np.asarray(flags.view(np.uint8).sum(axis=(0, 1, 3), dtype=np.min_scalar_type(samples * before * after)))


def _row_dots(left: Array, right: Array) -> Array:
    *rows, length = left.shape
    if length <= _LONGEST_DOT:
        return np.asarray(np.vecdot(left, right))
    whole, pieces = length - length % _LONGEST_DOT, (*rows, -1, _LONGEST_DOT)
    sums = np.vecdot(left[..., :whole].reshape(pieces), right[..., :whole].reshape(pieces)).sum(axis=-1)
    return np.asarray(sums + np.vecdot(left[..., whole:], right[..., whole:]))


def merge_by_key(ours: Mapping[Any, Any], theirs: Mapping[Any, Any]) -> None:
    """For statistics by tensor. `ours` has every key, or makes it."""
    for key, statistics in theirs.items():
        ours[key].merge(statistics)


def padded(first: Array, second: Array, fill: float) -> tuple[Array, Array]:
    """Two vectors at one length. The number of channels varies where their axis is a sequence's length."""
    size = max(len(first), len(second))
    return _filled_up(first, size, fill), _filled_up(second, size, fill)


def padded_sum(first: Array, second: Array) -> Array:
    return np.asarray(np.add(*padded(first, second, 0)))


def sum_in_order(total: Array, rows: Array) -> Array:
    """`total` plus each row in turn, so that it does not matter how many rows come at once."""
    if len(rows) == 1:
        return padded_sum(total, rows[0])
    terms = np.zeros((1 + len(rows), max(len(total), rows.shape[1])))
    terms[0, : len(total)], terms[1:, : rows.shape[1]] = total, rows
    return np.array(np.add.accumulate(terms)[-1])


def _filled_up(values: Array, size: int, fill: float) -> Array:
    return values if len(values) == size else np.concatenate([values, np.full(size - len(values), fill)])
