"""Compares two traces of the same inputs, such as a board's and its emulator's."""

from dataclasses import dataclass

import numpy as np

from quantscope.traces.matched import MatchedTrace
from quantscope.traces.segment import Segment


@dataclass(frozen=True)
class Difference:
    """`steps` is the largest difference in codes, where both traces have the same integer encoding.

    `is_origin` says that the layer's inputs are the same in both.
    """

    values: int
    differing: int
    steps: int | None
    is_origin: bool


def find_differences(ours: MatchedTrace, theirs: MatchedTrace, positions: range) -> dict[str, Difference]:
    """For the tensors that both hold and that are not identical, in execution order."""
    common = dict.fromkeys(name for name in ours.cuts if name in theirs.cuts)
    differences: dict[str, Difference] = {}
    for name in common:
        values, differing, steps = 0, 0, []
        for position in positions:
            one, other = ours.read(name, position), theirs.read(name, position)
            real, reference = one.dequantize(), other.dequantize()
            values += real.size
            differing += int(np.count_nonzero((real != reference) & ~(np.isnan(real) & np.isnan(reference))))
            if one.encoding and one.encoding.is_integer and one.encoding == other.encoding:
                steps.append(int(np.abs(one.codes.astype(np.int64) - other.codes).max(initial=0)))
        if differing:
            segment = Segment(ours.network, [name], common)
            is_origin = differences.keys().isdisjoint(segment.sources)
            differences[name] = Difference(values, differing, max(steps, default=None), is_origin)
    return differences
