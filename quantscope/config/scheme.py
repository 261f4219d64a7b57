"""The `schemes` section: how a model is quantized, as a whole and layer by layer."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from pydantic import Field, ValidationInfo, field_validator, model_validator

from quantscope.config.compile import Compile
from quantscope.config.section import Number, Section, existing_path, resolve_path
from quantscope.config.vendor_options import parse_vendor_options
from quantscope.core.formats import IntegerName, WeightIntegerName
from quantscope.core.precision import PrecisionName
from quantscope.runtime.plugins import registered_engines

if TYPE_CHECKING:
    EngineName: TypeAlias = str
else:
    EngineName = Literal["auto", *registered_engines()]

ActivationMethod: TypeAlias = Literal["minmax", "percentile", "mse", "entropy", "mean", "trimmed_mean"]

TRANSFORMS = ("equalize", "bias_correction", "smooth", "clamp_masks")


class WeightCalibration(Section):
    """How a range is chosen from values. `mse` alone is short for `{method: mse}`."""

    method: Literal["minmax", "percentile", "mse", "median"] = "minmax"
    percentile: Number | None = Field(None, gt=50, le=100)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = {"method": value}
        if isinstance(value, dict) and value.get("percentile") is not None:
            value = {"method": "percentile", **value}
            if value["method"] != "percentile":
                raise ValueError(f"`percentile` has no effect with method {value['method']}. Remove one of the two")
        elif isinstance(value, dict) and value.get("method") == "percentile":
            value = {**value, "percentile": 99.99}
        return value


class Calibration(WeightCalibration):
    """How an activation's range is chosen from the calibration data."""

    method: ActivationMethod = "minmax"  # type: ignore[assignment]
    headroom: Number | None = Field(None, ge=1, le=256)


class LayerOptions(Section):
    """What a scheme sets for all layers, and a rule for some. None leaves a setting as it is."""

    precision: PrecisionName | None = None
    activations: IntegerName | None = None
    weights: WeightIntegerName | None = None
    per_channel: bool | None = None
    block_size: Literal[False] | int | None = None
    calibration: Calibration | None = None
    weight_calibration: WeightCalibration | None = None
    weight_rounding: Literal["nearest", "gptq"] | None = None
    equalize: bool | None = None
    bias_correction: bool | None = None
    smooth: Literal[False] | float | None = None
    clamp_masks: Literal[False] | float | None = None

    @field_validator("block_size", mode="before")
    @classmethod
    def _check_block_size(cls, value: Any) -> Any:
        if value is None or value is False:
            return value
        if not (_number(value).is_integer() and _number(value) >= 2):
            raise ValueError("`block_size` is a number of input channels, from 2 on, such as 32. `false` turns it off")
        return int(_number(value))

    @field_validator("smooth", mode="before")
    @classmethod
    def _check_strength(cls, value: Any) -> Any:
        if value is None or isinstance(value, bool):
            return value and 0.5
        if not 0 < _number(value) <= 1:
            raise ValueError("`smooth` is a strength above 0 and at most 1, such as 0.5. `false` turns it off")
        return _number(value)

    @field_validator("clamp_masks", mode="before")
    @classmethod
    def _check_level(cls, value: Any) -> Any:
        if value is None or isinstance(value, bool):
            return value and -30.0
        if not -math.inf < _number(value) < 0:
            raise ValueError("`clamp_masks` is the negative value that masks get, such as -20. `false` turns it off")
        return _number(value)

    def given(self) -> dict[str, Any]:
        """The options that this scheme or rule sets."""
        values = {key: getattr(self, key) for key in LayerOptions.model_fields}
        return {key: value for key, value in values.items() if value is not None}


class Rule(LayerOptions):
    """A set of options for the layers that `match` and `op` select; with both, a layer must meet both."""

    match: str | None = None
    op: str | None = None
    range: tuple[Number, Number] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.match is None and self.op is None:
            raise ValueError("a rule needs `match` (a name or glob) or `op` (an operator) to select its layers")
        if not self.given():
            raise ValueError("this rule changes nothing. Add a setting, such as `precision: int16`")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError(f"range {list(self.range)} is empty. Write it as [low, high]")
        return self

    def given(self) -> dict[str, Any]:
        return super().given() | ({"range": self.range} if self.range else {})


def _prototxt_options(options: dict[str, Any]) -> dict[str, str]:
    named = (key for key in options if key.strip().removeprefix("advanced_options:") == "quant_params_proto_path")
    return {key: str(options[key]) for key in named if options[key]}


class Scheme(LayerOptions):
    """One way to quantize the model: options for all layers, and rules for some."""

    engine: EngineName | None = None
    compile: Compile | None = None
    encodings: str | None = None
    tidl_options: dict[str, Any] | None = None
    layers: tuple[Rule, ...] = ()

    @field_validator("tidl_options", mode="before", json_schema_input_type=dict[str, Any] | str | None)
    @classmethod
    def _read_tidl_options(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None:
            return None
        expected = "TIDL's compile options, as in {tensor_bits: 8, accuracy_level: 1}"
        options = parse_vendor_options(value, expected, optional_prefix="advanced_options:")
        return options | {key: str(resolve_path(path, info)) for key, path in _prototxt_options(options).items()}

    @property
    def tidl_prototxt(self) -> Path | None:
        """The file that TIDL reads its ranges from. If it is not there or is empty, TIDL calibrates and writes it."""
        paths = map(Path, _prototxt_options(self.tidl_options or {}).values())
        return next((path for path in paths if path.is_file() and path.stat().st_size), None)

    @field_validator("encodings")
    @classmethod
    def _locate_encodings(cls, value: str | None, info: ValidationInfo) -> str | None:
        return value if value in (None, "model") else str(existing_path(str(value), info))

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("encodings") is None and value.get("tidl_options") is None:
            defaults = {"calibration": "minmax", "weight_calibration": "minmax", **dict.fromkeys(TRANSFORMS, False)}
            return {**defaults, **value}
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.compile is not None and self.engine not in (None, "auto", "tvm"):
            raise ValueError(f"`compile` sets TVM's passes, so it cannot go with `engine: {self.engine}`. Remove one")
        if self.encodings is not None and self.tidl_options is not None:
            raise ValueError("`tidl_options` has no effect beside `encodings`, which fixes every scale. Remove one")
        if self.encodings is None and self.tidl_options is None and self.precision is None:
            raise ValueError("a scheme needs `precision` (such as int8), or `encodings` for scales that exist already")
        if self.encodings is not None and self.given():
            raise ValueError(
                f"`{next(iter(self.given()))}` has no effect beside `encodings`, which fixes every scale. "
                "Remove it, or move it into a rule under `layers`"
            )
        return self

    def merged(self, changes: Mapping[str, Any]) -> "Scheme":
        """This scheme with a finding's `fix`: its rules go after the scheme's own, and its other keys replace."""
        keys = self.model_dump(exclude_none=True)
        if "precision" in changes:
            keys = {key: value for key, value in keys.items() if key not in ("activations", "weights")}
        added = [Rule.model_validate(rule) for rule in changes.get("layers", ())]
        repeated = set(added)
        rules = [*(rule for rule in self.layers if rule not in repeated), *added]
        return Scheme.model_validate({**keys, **changes, "layers": rules})


def _number(value: Any) -> float:
    """NaN for what is no number, so that it fails any check of a range."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
