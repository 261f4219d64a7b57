"""A target is an accelerator's quantization rules, read from a YAML profile."""

from pathlib import Path
from typing import Literal, Self, TypeAlias

from pydantic import Field, field_validator, model_validator

from quantscope.config.document import read_document
from quantscope.config.profiles import builtin_targets
from quantscope.config.section import Section
from quantscope.config.shortfall import Shortfall
from quantscope.core import InputError, NumberFormat
from quantscope.core.precision import PRECISIONS, SUBSTITUTES, Precision, PrecisionName
from quantscope.targets.arithmetic import Arithmetic
from quantscope.targets.encodings import FixedEncodings
from quantscope.targets.export_rules import ExportRules
from quantscope.targets.scaling import Scaling
from quantscope.targets.support import OperatorSupport, check_operators

Fusion: TypeAlias = Literal[
    "weighted_activation", "add_activation", "matmul_bias", "norm", "gelu", "silu", "hard_swish"
]


class ActivationRule(Section):
    """How activations of one width are encoded. `signed: auto` is unsigned for a tensor that is never negative."""

    symmetric: bool
    signed: bool | Literal["auto"] = True


class ActivationRules(Section):
    """How activations are encoded, by width."""

    int8: ActivationRule = ActivationRule(symmetric=False)
    int16: ActivationRule = ActivationRule(symmetric=True)


class WeightRule(Section):
    """How weights are encoded: signed and symmetric. `per_channel: depthwise` allows that on depthwise Conv alone.

    `one_to_one` also asks that it has as many output channels as input channels. With `blocks`, a
    scheme may set a `block_size`. Without `per_tensor_int4`, 4-bit weights need a scale for each channel.
    """

    per_channel: bool | Literal["depthwise", "one_to_one"] = True
    blocks: bool = False
    per_tensor_int4: bool = True


class Target(Section):
    """An accelerator's quantization rules, as docs/targets.md defines them."""

    version: Literal[1] = 1
    name: str
    description: str = ""
    verified_against: tuple[str, ...] = ()
    approximates: tuple[str, ...] = ()
    shortfalls: tuple[Shortfall, ...] = ()
    bit_exact: bool = False
    precisions: tuple[PrecisionName | Literal["w16a8"], ...] = Field(min_length=1)
    tune_precisions: tuple[PrecisionName, ...] = ()
    activations: ActivationRules = ActivationRules()
    weights: WeightRule = WeightRule()
    quantizes_norms: bool = False
    wide_bias_bits: Literal[32, 64] = 64
    narrow_operands: dict[str, tuple[Literal[0, 1, 2], ...]] = Field(default_factory=dict)
    power_of_two_scales: bool = False
    scaling: Scaling = Scaling()
    narrowing_operators: tuple[str, ...] | None = None
    fusions: tuple[Fusion, ...] = ("weighted_activation", "add_activation", "matmul_bias", "norm", "gelu")
    shares_encoding: tuple[str, ...] = ()
    imposes_encoding: tuple[str, ...] = ()
    calibrated_in_place: tuple[str, ...] = ()
    splits_layer_norm: bool = False
    fixed_encodings: dict[str, FixedEncodings] = Field(default_factory=dict)
    arithmetic: Arithmetic = Arithmetic()
    support: OperatorSupport | None = None
    export: ExportRules = ExportRules()

    @field_validator("shortfalls")
    @classmethod
    def _check_shortfalls(cls, shortfalls: tuple[Shortfall, ...]) -> tuple[Shortfall, ...]:
        check_operators([name for one in shortfalls for name in one.operators])
        return shortfalls

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.scaling != Scaling() and (self.weights.blocks or self.has_int4):
            raise ValueError("`scaling` has no rules for 4-bit weights or for `weights.blocks`. Remove it, or them")
        return self

    @property
    def has_int4(self) -> bool:
        return not {"w4a8", "w4a16"}.isdisjoint(self.precisions)

    @property
    def activation_formats(self) -> set[NumberFormat]:
        return {PRECISIONS[name].activations for name in self.precisions if name in PRECISIONS}

    def activation_rule(self, format: NumberFormat) -> ActivationRule:
        return self.activations.int8 if format.is_narrow else self.activations.int16

    def require(self, precision: Precision, where: str) -> None:
        """Refuse a precision that this target lacks."""
        # Where 16 bits spread, a wide output brings wide weights with it.
        is_widened = precision.name == "w8a16" and self.narrowing_operators is not None and "int16" in self.precisions
        if precision.name not in self.precisions and not is_widened:
            substitute = next((name for name in SUBSTITUTES[precision.name] if name in self.precisions), None)
            raise InputError(
                f"{where}: target {self.name} has no {precision.name}. "
                f"The nearest precision that it has is {substitute or self.precisions[0]}."
            )


def load_target(name_or_path: str | Path) -> Target:
    """A built-in profile by name, or a profile file. A config has checked the name."""
    path = builtin_targets().get(str(name_or_path), Path(name_or_path))
    return read_document(path, "A profile needs at least `name` and `precisions`.").validate(Target)
