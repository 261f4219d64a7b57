"""Finds the entries that only repeat a tensor of the model, in another layout, axis order or precision."""

import itertools
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from quantscope.core import Array, decibels, power
from quantscope.device.matching.layouts import squeezed
from quantscope.device.matching.pool import Pool

_COPY_DB = 20.0
_MAX_AXES = 5
_SHORTLIST = 8


def find_copies(pool: Pool, tensors: Mapping[str, Array]) -> dict[str, str]:
    """For free entries, the tensor that each repeats."""
    copies = {}
    for tensor, values in tensors.items() if pool.free else ():
        for entry in pool.nearest(values, 3):
            if entry.name not in copies and (fit := pool.fit(entry, tensor, values)) and fit.score >= _COPY_DB:
                copies[entry.name] = tensor
    others = {name: pool.stored(entry) for name, entry in pool.free.items() if name not in copies}
    sizes = {stored.codes.size for stored in others.values()}
    by_size: dict[int, dict[str, Array]] = defaultdict(dict)
    for tensor, values in tensors.items():
        if values.size in sizes and values.size and np.isfinite(values).all():
            by_size[values.size][tensor] = _moments(values)
    for name, stored in others.items():
        held = stored.as_operand().ravel()
        if stored.encoding is None or held.size not in by_size or not np.isfinite(held).all():
            continue
        own = _moments(held)
        gaps = {tensor: power(moments - own) for tensor, moments in by_size[held.size].items()}
        alike = sorted(gaps, key=gaps.__getitem__)[:_SHORTLIST]
        if tensor := next((one for one in alike if _is_transposed(held, tensors[one])), ""):
            copies[name] = tensor
    return copies


def _moments(values: Array) -> Array:
    """Figures that no order of the values changes."""
    wide = values.astype(np.float64)
    return np.array([wide.mean(), np.abs(wide).mean(), wide.std()])


def _is_transposed(flat: Array, values: Array) -> bool:
    values = values.reshape(squeezed(values.shape)).astype(np.float64)
    orders = itertools.permutations(range(values.ndim)) if values.ndim <= _MAX_AXES else ()
    signal = power(values)
    return any((decibels(signal, power(values.transpose(axes).ravel() - flat)) or 0) >= _COPY_DB for axes in orders)
