"""How a streaming model's error develops over a sequence."""

from quantscope.results.record import Record


class StepSpan(Record):
    """Some steps of every sequence that is long enough, counted from 1, and an output's SQNR over them."""

    first_step: int
    last_step: int
    sqnr_db: float | None


class AlongTime(Record):
    """One output's error along time. `is_state` says whether it is fed back."""

    tensor: str
    is_state: bool
    spans: list[StepSpan]
