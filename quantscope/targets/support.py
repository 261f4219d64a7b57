"""Which operators an accelerator runs, within which limits, and what its runtime does with the others."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeAlias

import onnx.defs
from pydantic import BeforeValidator, Field, field_validator, model_validator

from quantscope.config.section import Number, Section
from quantscope.core import first_repeated, nearest

Fallback: TypeAlias = Literal["float", "integer", "custom", "refuse"]
Fact: TypeAlias = bool | int | float | str


class Allowed(Section):
    """The values that a fact may have. A list is short for `one_of`, and so is a single value."""

    min: Number | None = None
    max: Number | None = None
    one_of: Annotated[tuple[Fact, ...], Field(min_length=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return value
        return {"one_of": value if isinstance(value, list | tuple) else [value]}

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`, so nothing fits. Swap them")
        return self

    def objection(self, value: Fact) -> str | None:
        """What the value should have been, or None if it is allowed."""
        if self.one_of is not None and value not in self.one_of:
            return " or ".join(map(spelled, self.one_of))
        if self.min is not None and (isinstance(value, str) or value < self.min):
            return f"at least {spelled(self.min)}"
        if self.max is not None and (isinstance(value, str) or value > self.max):
            return f"at most {spelled(self.max)}"
        return None


def spelled(value: Fact) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, str) else f"{value:.12g}"


class OperatorLimits(Section):
    """Limits on one node, as docs/operators.md defines them. One on a fact that the node lacks always holds."""

    input_type: Allowed | None = None
    rank: Allowed | None = None
    dimension: Allowed | None = None
    batch: Allowed | None = None
    input_channels: Allowed | None = None
    output_channels: Allowed | None = None
    input_height: Allowed | None = None
    input_width: Allowed | None = None
    output_height: Allowed | None = None
    output_width: Allowed | None = None
    kernel: Allowed | None = None
    kernel_height: Allowed | None = None
    kernel_width: Allowed | None = None
    kernel_area: Allowed | None = None
    stride: Allowed | None = None
    stride_height: Allowed | None = None
    stride_width: Allowed | None = None
    dilation: Allowed | None = None
    padded: Allowed | None = None
    depthwise: Allowed | None = None
    depth_multiplier: Allowed | None = None
    constant_weights: Allowed | None = None
    constant_operand: Allowed | None = None
    broadcast_operands: Allowed | None = None
    axis: Allowed | None = None
    axis_size: Allowed | None = None
    reduced_elements: Allowed | None = None
    scale: Allowed | None = None
    uniform_scale: Allowed | None = None
    step: Allowed | None = None
    single_index: Allowed | None = None
    inverse_root: Allowed | None = None
    exponent: Allowed | None = None
    attributes: dict[str, Allowed] = {}

    def facts(self) -> dict[str, Allowed]:
        return {name: allowed for name, allowed in self if isinstance(allowed, Allowed)}


def _as_alternatives(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value or {}]


Alternatives: TypeAlias = Annotated[tuple[OperatorLimits, ...], BeforeValidator(_as_alternatives), Field(min_length=1)]


class OperatorSupport(Section):
    """An accelerator's operators, by ONNX name. A key of `operators` or `fallback_for` may hold several names.

    A node must meet all the limits of one of its operator's alternatives, and those of `limits` that it leaves out.
    `fallback` is how the runtime runs any other node: on the CPU in `float`, on the CPU on the `integer` codes that
    the converter gave it, only with a `custom` kernel or after a rewrite, or not at all.
    `cpu_parts` says, by operator, which small part of it the converter leaves on the CPU in float.
    `source` says where the list is from.
    """

    source: str = ""
    fallback: Fallback
    fallback_for: dict[str, Fallback] = {}
    cpu_parts: dict[str, str] = {}
    dynamic_shapes: bool = False
    limits: OperatorLimits = OperatorLimits()
    operators: Annotated[dict[str, Alternatives], Field(min_length=1)]

    @field_validator("operators", "fallback_for", "cpu_parts")
    @classmethod
    def _check_names(cls, rows: dict[str, Any]) -> dict[str, Any]:
        check_operators([name for name, _ in _by_operator(rows)], once=True)
        return rows

    @field_validator("operators")
    @classmethod
    def _check_attributes(cls, rows: dict[str, Alternatives]) -> dict[str, Alternatives]:
        for name, alternatives in _by_operator(rows):
            limited = {attribute for limits in alternatives for attribute in limits.attributes}
            if "." not in name and (unknown := limited - set(known := onnx.defs.get_schema(name).attributes)):
                raise ValueError(f"{name} has no attribute {min(unknown)!r}. It has {', '.join(known) or 'none'}")
        return rows

    def alternatives(self, operator: str) -> tuple[OperatorLimits, ...]:
        """None for an operator that is not listed."""
        return next((row for name, row in _by_operator(self.operators) if name == operator), ())

    def fallback_of(self, operator: str) -> Fallback:
        return next((row for name, row in _by_operator(self.fallback_for) if name == operator), self.fallback)


def check_operators(names: Sequence[str], once: bool = False) -> None:
    if once and (repeated := first_repeated(names)):
        raise ValueError(f"{repeated} is listed twice. Keep one, with a list of alternatives if it needs several")
    for name in names:
        # A name with a dot is of another domain, which onnx does not define.
        if "." not in name and not onnx.defs.has(name):
            closest = nearest(name, {schema.name for schema in onnx.defs.get_all_schemas()})
            raise ValueError(f"ONNX has no operator {name!r}. Did you mean {closest}?")


def _by_operator(rows: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((name, row) for names, row in rows.items() for name in names.replace(",", " ").split())
