"""Gives a dump's bare codes the scales of the scheme that the device is expected to run."""

from dataclasses import replace
from typing import Any

import numpy as np

from quantscope.core import Encoding, Tensor
from quantscope.vendors.trace import TraceEntry


def grid_for(dtype: np.dtype[Any], planned: Encoding | None) -> Encoding | None:
    """The planned grid for codes of this type, if they have its width. Compilers switch between signs freely."""
    if planned is None or not planned.is_integer or planned.axis is not None:
        return None
    if dtype.kind not in "iu" or dtype.itemsize != planned.dtype.itemsize:
        return None
    return Encoding.of(dtype, planned.scale, planned.zero_point + np.iinfo(dtype).min - int(planned.code_range[0]))


def on_grid(entry: TraceEntry, grid: Encoding) -> TraceEntry:
    return replace(entry, read=lambda sample: Tensor(entry.read(sample).codes, grid), grid=grid)
