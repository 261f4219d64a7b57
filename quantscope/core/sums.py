"""Float64 sums of products over blocks of a tensor: the inner loops of every comparison."""

import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from quantscope.core.arrays import Array, Shape

# A few temporaries of this many float64 values stay in a core's cache.
BLOCK = 2**15
# BLAS spreads a longer dot product over its own threads, and then the sum depends on how many there are.
_LONGEST_DOT = 2**13
_SHORTEST_DOT = 32
_ALIGNMENT = 8  # float64 values

# A tensor seen as (before, channels, after).
Layout: TypeAlias = tuple[int, int, int]


def channel_layout(shape: Shape, axis: int | None) -> Layout:
    if axis is None or axis >= len(shape):
        return 1, 1, math.prod(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def blocks(layout: Layout) -> Iterator[tuple[slice, slice, slice]]:
    """Slices that cover a tensor in pieces of at most `BLOCK` elements."""
    before, channels, after = layout
    after_step = min(after, BLOCK)
    channel_step = min(channels, BLOCK // after_step)
    before_step = BLOCK // (after_step * channel_step)
    for i in range(0, before, before_step):
        for j in range(0, channels, channel_step):
            for k in range(0, after, after_step):
                yield slice(i, i + before_step), slice(j, j + channel_step), slice(k, k + after_step)


def scratch(rows: int, size: int) -> Array:
    """Room for `rows` blocks of a tensor with `size` elements.

    Each row starts on a cache line, since some BLAS builds add in an order that depends on the address.
    """
    width = -(-min(size, BLOCK) // _ALIGNMENT) * _ALIGNMENT
    memory = np.empty(rows * width + _ALIGNMENT)
    start = -(memory.__array_interface__["data"][0] // memory.itemsize) % _ALIGNMENT
    return memory[start : start + rows * width].reshape(rows, width)


def dot(left: Array, right: Array) -> float:
    """The sum of products of two contiguous arrays of one shape."""
    left, right = left.reshape(-1), right.reshape(-1)
    if left.size <= _LONGEST_DOT:
        return float(left.dot(right))
    whole = left.size - left.size % _LONGEST_DOT
    rows = np.vecdot(left[:whole].reshape(-1, _LONGEST_DOT), right[:whole].reshape(-1, _LONGEST_DOT))
    return float(sum(rows.tolist()) + left[whole:].dot(right[whole:]))


def channel_squares(block: Array) -> Array:
    """Each channel's sum of squares, in a contiguous (before, channels, after) block."""
    before, _, after = block.shape
    if after > _LONGEST_DOT and before == 1:
        return np.array([dot(channel, channel) for channel in block[0]])
    if _SHORTEST_DOT <= after <= _LONGEST_DOT:
        rows: Array = np.vecdot(block, block)
        return np.asarray(rows[0] if before == 1 else rows.sum(axis=0))
    return np.asarray(np.einsum("pcq,pcq->c", block, block))
