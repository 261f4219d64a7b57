"""How a target computes with integers. The defaults are those of target `generic`."""

from typing import Annotated, Any, Literal

from pydantic import Field, SerializerFunctionWrapHandler, field_validator, model_serializer

from quantscope.config.section import Integer, Section

# `single` is what LiteRT and TOSA call `half_up`. `truncate` drops the low bits, so it rounds down.
Rounding = Literal["half_even", "half_up", "single", "half_away", "double", "truncate"]
Operator = Literal["Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Mul", "Pool", "Requantize"]
Function = Literal[
    "Softmax",
    "Sigmoid",
    "Tanh",
    "HardSwish",
    "LeakyRelu",
    "PRelu",
    "ReduceSum",
    "Resize",
    "SquaredDifference",
    "Abs",
    "Sqrt",
    "Rsqrt",
    "Exp",
    "Log",
    "Gelu",
]
Routine = Literal["table", "fixed_point", "fixed_point_float32"]
Average = Literal["rescale", "divide", "divide_multiplier", "reciprocal"]


MultiplierBits = Annotated[Integer, Field(ge=1, le=31)]


class OperatorRule(Section):
    """What one operator does differently from its datapath."""

    rounding: Rounding | None = None
    multiplier_bits: MultiplierBits | None = None


class Datapath(Section):
    """The registers and the rounding that serve operands of one width.

    `accumulator_bits` includes the sign, and `multiplier_bits` does not.
    With `add_shift`, Add shifts each input left by that many bits and rescales it to twice the larger input scale,
    before it sums and rescales again. Without, it rounds only once.
    With `conversion_bits`, a change of scale alone has a factor with that many fraction bits, where that can hold it.
    `functions` names the integer routine of each function that has one; the others are computed in float.
    `float_rounding` settles the ties when a layer's float result becomes codes, and `input_rounding` when a model's
    input does. Without them they go to even.
    """

    accumulator_bits: Annotated[Integer, Field(ge=16, le=64)] = 64
    multiplier_bits: MultiplierBits = 31
    rounding: Rounding = "half_even"
    operators: dict[Operator, OperatorRule] = Field(default_factory=dict)
    add_shift: Annotated[Integer, Field(ge=0, le=24)] | None = None
    conversion_bits: Annotated[Integer, Field(ge=2, le=15)] | None = None
    functions: dict[Function, Routine] = Field(default_factory=dict)
    float_rounding: Literal["half_away"] | None = None
    input_rounding: Literal["half_away"] | None = None

    @field_validator("functions")
    @classmethod
    def _check_routines(cls, functions: dict[Function, Routine]) -> dict[Function, Routine]:
        if functions.get("Softmax") == "table":
            raise ValueError("Softmax reads a whole row, so it has no table; use fixed_point")
        for name, routine in functions.items():
            if routine == "table" and name not in ("Sigmoid", "Tanh", "HardSwish"):
                raise ValueError(f"{name} has no table; use fixed_point")
        return functions

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Plan hashes in stored reports cover the dump, so a newer key is in it only where it is used."""
        newer = ("conversion_bits", "functions", "float_rounding", "input_rounding")
        return {key: value for key, value in dump(self).items() if value or key not in newer}

    def ties_away(self, is_input: bool) -> bool:
        return bool(self.input_rounding if is_input else self.float_rounding)

    def rounding_of(self, operator: Operator) -> Rounding:
        return self.operators.get(operator, OperatorRule()).rounding or self.rounding

    def multiplier_bits_of(self, operator: Operator) -> int:
        return self.operators.get(operator, OperatorRule()).multiplier_bits or self.multiplier_bits


class Arithmetic(Section):
    """A target's integer arithmetic: `narrow` serves layers whose operands all have 8 bits, and `wide` the others.

    `overflow` says what becomes of a sum that the accumulator cannot hold.
    `average` says how AveragePool divides by its count, and `mean` how GlobalAveragePool and ReduceMean do.
    docs/targets.md defines each choice.
    """

    narrow: Datapath = Datapath()
    wide: Datapath = Datapath()
    overflow: Literal["wrap", "saturate"] = "wrap"
    average: Average = "rescale"
    mean: Average = "rescale"

    def datapath(self, operand_bits: int) -> Datapath:
        """The datapath for a layer whose widest operand has this many bits."""
        return self.narrow if operand_bits <= 8 else self.wide
