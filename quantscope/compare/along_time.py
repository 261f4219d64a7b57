"""An output's error by the step's place in its sequence, in spans that grow with it, so that few are needed."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from quantscope.core import Array, decibels, left_out, padded_sum
from quantscope.core.state import State
from quantscope.results.along_time import AlongTime, StepSpan

# Two spans for each doubling. Steps count from 1.
_FIRST_STEPS = np.unique(np.ceil(2 ** (np.arange(100) / 2)).astype(np.int64))


@dataclass
class TimeCurve:
    """Signal and noise powers by span. `steps` is the length of the longest sequence."""

    signal: Array = field(default_factory=lambda: np.zeros(0))
    noise: Array = field(default_factory=lambda: np.zeros(0))
    steps: int = 0

    def update(self, reference: Array, values: Array, done: int, mask_level: float | None) -> None:
        """Add the stacked steps that follow the first `done` of a sequence."""
        if reference.dtype.kind != "f":
            return
        count, wide = len(reference), reference.astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            errors = wide - values if values.shape == reference.shape else np.full_like(wide, np.nan)
            if (excluded := left_out(reference, mask_level)) is not None:
                wide[excluded] = errors[excluded] = 0
            spans = np.searchsorted(_FIRST_STEPS, np.arange(done, done + count) + 1, side="right") - 1
            powers = (np.bincount(spans, np.square(one).reshape(count, -1).sum(axis=1)) for one in (wide, errors))
            self.merge(TimeCurve(next(powers), next(powers), done + count))

    def merge(self, other: "TimeCurve") -> None:
        self.signal, self.noise = padded_sum(self.signal, other.signal), padded_sum(self.noise, other.noise)
        self.steps = max(self.steps, other.steps)

    def spans(self) -> list[StepSpan]:
        ends = np.minimum(_FIRST_STEPS[1:] - 1, self.steps)
        return [
            StepSpan(first_step=int(first), last_step=int(last), sqnr_db=decibels(float(signal), float(noise)))
            for first, last, signal, noise in zip(_FIRST_STEPS, ends, self.signal, self.noise, strict=False)
        ]


def time_rows(curves: Mapping[str, TimeCurve], state: State) -> list[AlongTime]:
    spans = {name: curve.spans() for name, curve in curves.items()}
    return [AlongTime(tensor=name, is_state=name in state.outputs, spans=own) for name, own in spans.items() if own]
