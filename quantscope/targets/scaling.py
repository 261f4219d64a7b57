"""How a target ties a layer's scales to each other. The defaults leave every scale free."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from quantscope.config.section import Integer, Number, Section
from quantscope.targets.support import OperatorLimits, check_operators

Size = Annotated[Integer, Field(ge=1)]
SumBits = Annotated[Integer, Field(ge=8, le=62)]


class MultiplierFit(Section):
    """A layer with weights requantizes by the nearest `M / 2^n`, with an M of `bits` bits.

    A relative error above `tolerance` is moved into the weights' scale.
    The operators in `rounds_up` take no factor below the real one.
    """

    bits: Annotated[Integer, Field(ge=1, le=23)]
    tolerance: Number = Field(0, ge=0)
    rounds_up: tuple[str, ...] = ()


class ShortBias(Section):
    """A layer that shifts holds its bias in as many bits as a weight, on a scale of its own.

    In steps of the accumulator, a convolution's must fit `bits`, or its weights get coarser. Above `input_gives_way`
    bits, the layer's input gets coarser first. Both are for 8-bit and 16-bit weights, and one less on a signed input.
    """

    bits: tuple[SumBits, SumBits]
    input_gives_way: tuple[SumBits, SumBits]


class TransposedForm(Section):
    """ConvTransposes of one stride. With a `kernel`, only those whose output is at most the stride times the input."""

    stride: Size
    kernel: Size | None = None


class Scaling(Section):
    """What a target's compiler makes of calibrated ranges, as docs/targets.md defines it."""

    clip_sets_range: bool = False
    input_limits: dict[str, tuple[Number | None, Number | None]] = Field(default_factory=dict)
    symmetric: dict[str, OperatorLimits] = Field(default_factory=dict)
    symmetric_outputs: bool = False
    shifts: tuple[str, ...] = ()
    shift_headroom: dict[str, Annotated[Number, Field(ge=1)]] = Field(default_factory=dict)
    truncates_to_8_bits: bool = False
    multiplier: MultiplierFit | None = None
    transposed_as_conv: tuple[TransposedForm, ...] = ()
    sum_bits: tuple[SumBits, SumBits] = (30, 61)
    short_bias: ShortBias | None = None
    weight_ties: Literal["half_even", "half_away"] = "half_even"

    @field_validator("symmetric")
    @classmethod
    def _check_names(cls, rows: dict[str, OperatorLimits]) -> dict[str, OperatorLimits]:
        check_operators(list(rows))
        return rows

    @model_validator(mode="after")
    def _check(self) -> Self:
        for operator, (low, high) in self.input_limits.items():
            if (low is not None and low >= 0) or (high is not None and high <= 0):
                raise ValueError(f"the `input_limits` of {operator} must lie around zero. Write them as [low, high]")
        return self
