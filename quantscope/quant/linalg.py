"""Linear algebra on stacks of matrices, whose every bit is the same for any number of threads.

BLAS and LAPACK split their sums by their own thread count, and one changed bit can change a weight's code and all
those after it. So products go through onnxruntime, on one core each, in pieces of a fixed size.
"""

from functools import cache
from typing import Any

import numpy as np

from quantscope.core import Array, InputSpec
from quantscope.model import Graph, Node, OrtSession
from quantscope.model.passes.opset import WORKING_OPSET
from quantscope.runtime.shards import map_samples

_STRIP = 384
PANEL = 128


def product(left: Array, right: Array) -> Array:
    return _multiplier(left.dtype).run({"left": left, "right": right})["product"]


@cache
def _multiplier(dtype: np.dtype[Any]) -> OrtSession:
    specs = tuple(InputSpec(name, dtype, (None,) * 3) for name in ("left", "right"))
    node = Node.make("MatMul", ["left", "right"], ["product"])
    return OrtSession(Graph((node,), specs, ("product",), {}, {"": WORKING_OPSET}), optimize=False)


def add_gram(total: Array, vectors: Array) -> None:
    """Add `vectors @ vectors.mT` to `total`. Only the upper triangle is complete."""

    def add_strip(start: int) -> None:
        end = start + _STRIP
        with np.errstate(over="ignore", invalid="ignore"):
            total[:, :end, start:end] += product(vectors[:, :end], vectors[:, start:end].mT)

    map_samples(add_strip, range(0, total.shape[1], _STRIP))


def factor_in_place(matrices: Array) -> None:
    """Turn each positive definite H into the unit lower triangular L of H = L D L^T."""
    size, pivots = matrices.shape[1], np.empty(matrices.shape[:2], matrices.dtype)
    for start in range(0, size, PANEL):
        end = min(start + PANEL, size)
        panel = matrices[:, start:, start:end]
        if start:
            panel -= product(matrices[:, start:, :start], (matrices[:, start:end, :start] * pivots[:, None, :start]).mT)
        pivots[:, start:end], inverse = _factor_block(panel[:, : end - start])
        matrices[:, start:end, end:] = 0
        if end < size:
            panel[:, end - start :] = product(panel[:, end - start :], inverse.mT / pivots[:, None, start:end])


def _factor_block(block: Array) -> tuple[Array, Array]:
    """As `factor_in_place`, by Gaussian elimination. Returns the diagonal of D, and the inverse of L."""
    identity = np.eye(block.shape[1], dtype=block.dtype)
    inverse = np.tile(identity, (len(block), 1, 1))
    for at in range(block.shape[1] - 1):
        row, below = slice(at, at + 1), slice(at + 1, None)
        block[:, below, row] /= block[:, row, row]
        block[:, below, below] -= block[:, below, row] * block[:, row, below]
        inverse[:, below, : at + 1] -= block[:, below, row] * inverse[:, row, : at + 1]
    pivots = block.diagonal(axis1=1, axis2=2).copy()
    block[:] = np.tril(block, -1) + identity
    return pivots, inverse
