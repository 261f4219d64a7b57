"""GPTQ: rounds one input's weights at a time, and lets those not yet rounded make up for the error.

With H = L D L^T for the Hessian of a layer's inputs, the output's squared error is the sum over j of
D[j] * (e[j] + sum over i > j of L[i, j] * e[i])^2, where e are the weights' errors. Going from the last j to the
first, each code is the one that makes its own term smallest. This form needs no inverse of H.
"""

from dataclasses import dataclass

import numpy as np

from quantscope.core import Array, Encoding
from quantscope.model import Node, operators
from quantscope.quant.hessians import Hessian
from quantscope.quant.linalg import PANEL, factor_in_place, product
from quantscope.quant.weights import InputStatistics, NearestRounding

# Added to the diagonal, as a share of its mean.
_DAMPING = 0.01
# With few vectors for their length, most correlations are chance, and an input that was quiet may not stay so. Each
# entry of the diagonal grows by these shares of itself and of the mean, times length / vectors.
_OWN_SHRINKAGE, _MEAN_SHRINKAGE = 0.3, 0.5


@dataclass(frozen=True)
class GptqRounding:
    """The `WeightQuantizer` that keeps the layer's output close on the calibration data, and not each weight."""

    reads_inputs = True

    def codes(self, weights: Array, encoding: Encoding, inputs: InputStatistics | None) -> Array:
        if inputs is None:
            return NearestRounding().codes(weights, encoding, None)
        hessians = inputs.hessians
        node = hessians.readers(inputs.node)[0]
        if (node, encoding) not in hessians.codes:
            entry = hessians.entry.given(node.outputs, encoding)
            if (codes := entry.load()) is None:
                entry.save(codes := self._fitted(node, weights, encoding, hessians.of(node)))
            hessians.codes[node, encoding] = codes
        return hessians.codes[node, encoding]

    def _fitted(self, node: Node, weights: Array, encoding: Encoding, hessian: Hessian) -> Array:
        scales = np.broadcast_to(encoding.broadcast(weights.ndim)[0].astype(np.float32), weights.shape)
        kernel, steps = (operators.grouped(node, one) for one in (weights, scales))
        groups, outputs = kernel.shape[:2]
        # As [parts, elements, outputs], so that one input's weights lie together.
        rows, steps = (
            one.reshape(groups, outputs, -1).mT.reshape(len(hessian.sums), -1, outputs) for one in (kernel, steps)
        )
        codes = _rounded(rows, steps, encoding.code_range[1], hessian).astype(encoding.dtype)
        codes = operators.ungrouped(node, codes.reshape(groups, -1, outputs).mT.reshape(kernel.shape), weights.shape)
        return np.ascontiguousarray(codes)


def _rounded(rows: Array, steps: Array, last_code: float, hessian: Hessian) -> Array:
    # The strongest inputs come last, so they are rounded first, while most others can still make up for them.
    order = np.argsort(hessian.sums.diagonal(axis1=1, axis2=2), axis=1, kind="stable")
    lower = _damped(hessian, order)
    factor_in_place(lower)
    rows, steps = (np.take_along_axis(one, order[..., None], axis=1) for one in (rows, steps))
    codes, errors, size = np.empty_like(rows), np.empty_like(rows), rows.shape[1]
    for start in reversed(range(0, size, PANEL)):
        end = min(start + PANEL, size)
        feedback = np.ascontiguousarray(lower[:, start:, start:end].mT, np.float32)
        wanted = rows[:, start:end].copy()
        if end < size:
            wanted += product(feedback[..., end - start :], errors[:, end:])
        for at in reversed(range(start, end)):
            own = at - start
            due = np.einsum("pi,pio->po", feedback[:, own, own + 1 : end - start], errors[:, at + 1 : end])
            codes[:, at] = np.clip(np.rint((wanted[:, own] + due) / steps[:, at]), -last_code, last_code)
            errors[:, at] = rows[:, at] - codes[:, at] * steps[:, at]
    return np.take_along_axis(codes, np.argsort(order, axis=1)[..., None], axis=1)


def _damped(hessian: Hessian, order: Array) -> Array:
    """The whole matrices in float64, with their rows and columns in `order`, and safely positive definite."""
    matrices, size = np.empty(hessian.sums.shape), order.shape[1]
    parts, index = np.arange(len(order))[:, None, None], np.arange(size)
    for start in range(0, size, PANEL):
        rows, columns = order[:, start : start + PANEL, None], order[:, None]
        matrices[:, start : start + PANEL] = hessian.sums[parts, np.minimum(rows, columns), np.maximum(rows, columns)]
    diagonal = matrices[:, index, index]
    mean = diagonal.mean(axis=1, keepdims=True)
    shrunk = diagonal + (_OWN_SHRINKAGE * diagonal + _MEAN_SHRINKAGE * mean) * size / max(hessian.count, 1)
    matrices[:, index, index] = shrunk + np.where(mean > 0, _DAMPING * mean, 1)
    return matrices
