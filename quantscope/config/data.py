"""The `data` section: where samples come from, and how they are prepared."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationInfo, field_validator, model_validator

from quantscope.config.objects import objects_in
from quantscope.config.section import ExistingPath, Hook, Integer, Number, PathOrObject, Section, TextOrObject
from quantscope.runtime.in_memory import InMemory

_HOOK: TypeAdapter[str] = TypeAdapter(Hook)
_NUMBER: TypeAdapter[float] = TypeAdapter(Annotated[Number, Field(allow_inf_nan=False)])


def _size(value: Any) -> int | tuple[int, int]:
    sides = value if isinstance(value, list | tuple) else [value, value]
    if len(sides) != 2 or not all(str(side).isdecimal() and int(side) > 0 for side in sides):
        raise ValueError(f"{value!r} is not a size. Write a whole number of pixels, or [height, width]")
    return (int(sides[0]), int(sides[1])) if sides is value else int(value)


def _per_channel(value: Any) -> tuple[float, ...]:
    values = value if isinstance(value, list | tuple) else [value]
    try:
        numbers = tuple(_NUMBER.validate_python(number) for number in values)
    except ValueError:
        numbers = ()
    if not numbers:
        raise ValueError(f"expected a number, or a list with one number a channel, not {value!r}")
    return numbers


def _spelling(value: Any) -> Any:
    spellings = {"linear": "bilinear", "cubic": "bicubic", "grey": "gray", "grayscale": "gray"}
    return spellings.get(value.lower(), value.lower()) if isinstance(value, str) else value


_Sides = Annotated[int | tuple[int, int], BeforeValidator(_size)]
_PerChannel = Annotated[tuple[float, ...], BeforeValidator(_per_channel, json_schema_input_type=float | list[float])]
_ANY_SPELLING = BeforeValidator(_spelling)
_ANY_CASE = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)


class Preprocess(Section):
    """The steps from pixels to an input: colour, resize, centre crop, then `(pixel / divide - mean) / std`."""

    resize: _Sides | None = None
    letterbox: bool | Literal["top_left"] = False
    pad: Annotated[Integer, Field(ge=0, le=255)] = 114
    crop: _Sides | None = None
    interpolation: Annotated[Literal["bilinear", "bicubic", "nearest", "area", "lanczos"], _ANY_SPELLING] = "bilinear"
    antialias: bool = True
    color: Annotated[Literal["rgb", "bgr", "gray"], _ANY_SPELLING] | None = None
    layout: Annotated[Literal["NCHW", "NHWC"], _ANY_CASE] | None = None
    divide: Annotated[Number, Field(gt=0)] = 1.0
    mean: _PerChannel = (0.0,)
    std: _PerChannel = (1.0,)

    @field_validator("letterbox", mode="before")
    @classmethod
    def _read_letterbox(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lower() not in ("top_left", "true", "false", "yes", "no", "on", "off"):
            raise ValueError(f"expected true, false or top_left, not {value!r}")
        return value.lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if min(self.std) <= 0:
            raise ValueError("std divides the pixels, so it must be above zero")
        if self.letterbox and self.resize is None:
            raise ValueError("letterbox needs the size to fit the image into. Add resize: [height, width]")
        if not self.antialias and self.interpolation != "bilinear":
            raise ValueError("antialias: false goes with interpolation: bilinear. Remove one of them")
        return self

    @property
    def image_keys(self) -> list[str]:
        """The keys in use that apply to image files only."""
        keys = ("resize", "letterbox", "crop", "interpolation", "antialias", "color")
        return [key for key in keys if getattr(self, key) != Preprocess.model_fields[key].default]


class Source(Section):
    """One data set. Beside `coco`, `images` is the folder that the annotations' file names are in."""

    images: ExistingPath | None = None
    arrays: PathOrObject | None = None
    coco: ExistingPath | None = None
    python: Hook | None = None
    labels: PathOrObject | None = None
    classes: PathOrObject | None = None
    text_labels: bool = Field(False, description="Labels are transcripts. The metrics cer and wer imply it.")
    optional_labels: bool = Field(False, description="Without labels, leave out the metrics that need them.")
    preprocess: Preprocess | TextOrObject | None = None
    limit: Annotated[Integer, Field(ge=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_forms(cls, value: Any) -> Any:
        if not isinstance(value, dict | Source):
            raise ValueError("expected a mapping with one of images, arrays, coco or python, as in {arrays: data.npz}")
        return value

    @field_validator("preprocess", mode="before")
    @classmethod
    def _read_preprocess(cls, value: Any, info: ValidationInfo) -> Any:
        # Each form is validated here, since a union would report the errors of both.
        if value is None:
            return None
        if isinstance(value, str):
            return _HOOK.validate_python(value, context=info.context)
        if not isinstance(value, dict | Preprocess):
            raise ValueError("expected a mapping such as {resize: 256, crop: 224, divide: 255}, or file.py:function")
        return Preprocess.model_validate(value, context=info.context)

    @model_validator(mode="after")
    def _check(self) -> Self:
        kinds = [kind for kind in ("images", "arrays", "coco", "python") if getattr(self, kind) is not None]
        if not kinds:
            raise ValueError("say where the samples are, with one of images, arrays, coco or python")
        if len(kinds) > 1 and kinds != ["images", "coco"]:
            raise ValueError(f"give exactly one of images, arrays, coco or python, not {' and '.join(kinds)}")
        if self.coco and (self.labels or self.classes):
            raise ValueError("COCO annotations hold their own labels and classes. Remove labels and classes")
        if self.python and self.labels and not isinstance(self.python, InMemory):
            raise ValueError("a python source returns its own labels. Remove labels")
        if (self.arrays or self.python) and isinstance(self.preprocess, Preprocess) and self.preprocess.image_keys:
            raise ValueError(
                f"preprocess.{self.preprocess.image_keys[0]} applies to image files. Arrays take divide, mean and std; "
                "for more, write preprocess: file.py:function"
            )
        return self

    @property
    def hooks(self) -> list[str]:
        return [hook for hook in (self.python, self.preprocess) if isinstance(hook, str)]

    @property
    def objects(self) -> list[InMemory]:
        return [held for _, held in objects_in(self)]


class Data(Section):
    """A config's data sets. Without `calibration`, a share of `eval` is set aside for it."""

    eval: Source
    calibration: Source | Literal["none"] | None = None
    tune: Source | None = None

    @field_validator("calibration", mode="before")
    @classmethod
    def _read_calibration(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None:
            return None
        if isinstance(value, str) and value.lower() == "none":
            return "none"
        return Source.model_validate(value, context=info.context)
