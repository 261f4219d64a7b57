"""`postprocess`: a built-in decoder with its options, or a hook."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import ConfigDict, Field, TypeAdapter, ValidationInfo, field_validator, model_validator

from quantscope.config.section import Hook, Integer, Number, Section, TextOrObject, existing_path
from quantscope.core import nearest
from quantscope.runtime.in_memory import InMemory, stands_for_object

_HOOK: TypeAdapter[str] = TypeAdapter(Hook)
# What each maker's own validation uses, and so what its published mAP is measured with.
_YOLO_DEFAULTS: dict[str, dict[str, Any]] = {
    "yolov5": {"conf": 0.001, "iou": 0.6, "max_det": 300, "multi_label": True},
    "yolov8": {"conf": 0.001, "iou": 0.7, "max_det": 300, "multi_label": True},
    "yolox": {"conf": 0.01, "iou": 0.65, "max_det": None, "multi_label": False},
}
_DECODERS = (*_YOLO_DEFAULTS, "ctc")


class YoloOptions(Section):
    """A YOLO decoder. `classes` are the model's, in its order: a list, a file, or `coco`."""

    # The thresholds have their family's defaults. A field's own would drop an equal value from a tuned config.
    model_config = ConfigDict(json_schema_extra={"required": ["decoder"]})

    decoder: Literal["yolov5", "yolov8", "yolox"]
    conf: Number = Field(ge=0, lt=1, description="Lower scores are dropped. The default is the maker's.")
    iou: Number = Field(gt=0, le=1, description="NMS's threshold. The default is the maker's.")
    max_det: Annotated[Integer, Field(ge=1)] | None
    multi_label: bool
    agnostic_nms: bool = False
    classes: tuple[str, ...] | Literal["coco"] | Path | None = None

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, keys: Any) -> Any:
        return {**_YOLO_DEFAULTS.get(str(keys.get("decoder")), {}), **keys} if isinstance(keys, Mapping) else keys

    @field_validator("classes", mode="before")
    @classmethod
    def _read_classes(cls, value: Any, info: ValidationInfo) -> Any:
        return value if value == "coco" else _file_or_list(value, info)


class CtcOptions(Section):
    """The greedy CTC decoder. Without a `vocabulary`, it gives token ids. `blank` is a class id; -1 is the last."""

    decoder: Literal["ctc"]
    vocabulary: tuple[str, ...] | Path | None = None
    blank: Integer | None = None
    word_delimiter: str | None = None
    ignore_case: bool = False
    ignore_punctuation: bool = False

    @field_validator("vocabulary", mode="before")
    @classmethod
    def _read_vocabulary(cls, value: Any, info: ValidationInfo) -> Any:
        return _file_or_list(value, info)

    @field_validator("blank", mode="before", json_schema_input_type=int | Literal["first", "last"] | None)
    @classmethod
    def _read_blank(cls, value: Any) -> Any:
        if value not in (None, "first", "last") and type(value) is not int:
            raise ValueError(f"expected the blank's class id, `first` or `last`, not {value!r}")
        return {"first": 0, "last": -1}.get(value, value)


Postprocess: TypeAlias = TextOrObject | YoloOptions | CtcOptions


def read_postprocess(value: Any, info: ValidationInfo) -> Postprocess | None:
    """Each form is validated here, since a union would report the errors of all."""
    if value is None or isinstance(value, InMemory | YoloOptions | CtcOptions):
        return value
    if isinstance(value, str) and (":" in value or value.endswith(".py") or stands_for_object(value)):
        return _HOOK.validate_python(value, context=info.context)
    keys = dict(value) if isinstance(value, Mapping) else {"decoder": value}
    if "decoder" not in keys:
        raise ValueError(f"say which decoder these options are for, with `decoder:` and one of {', '.join(_DECODERS)}")
    if (name := str(keys["decoder"]).lower()) not in _DECODERS:
        raise ValueError(
            f"there is no decoder {keys['decoder']!r}. Did you mean {nearest(name, _DECODERS)}? Choose from "
            f"{', '.join(_DECODERS)}, or write a hook as file.py:name. Ultralytics' later models take yolov8"
        )
    options = CtcOptions if name == "ctc" else YoloOptions
    if stray := [key for key in keys if key not in options.model_fields]:
        raise ValueError(
            f"{name} has no option {stray[0]!r}. Did you mean {nearest(str(stray[0]), options.model_fields)!r}? "
            f"Valid here: {', '.join(options.model_fields)}"
        )
    return options.model_validate(keys | {"decoder": name}, context=info.context)


def scores_text(metrics: Any, postprocess: Any) -> bool:
    """Whether labels must be read as transcripts. Both may be as the user wrote them."""
    keys = dict(postprocess) if isinstance(postprocess, Mapping | Section) else {"decoder": postprocess}
    names = metrics if isinstance(metrics, list | tuple) else [metrics]
    return str(keys.get("decoder")).lower() == "ctc" or "cer" in names or "wer" in names


def with_text_labels(config: Any) -> Any:
    """A config as written, with `text_labels` on each source where its metrics imply that."""
    if not isinstance(config, Mapping) or not isinstance(data := config.get("data"), Mapping):
        return config
    if not scores_text(config.get("metrics"), config.get("postprocess")):
        return config
    sources = {role: {"text_labels": True, **one} if isinstance(one, Mapping) else one for role, one in data.items()}
    return {**config, "data": sources}


def files_of(postprocess: Postprocess | None) -> list[Path]:
    """The files that a decoder's options name."""
    options = dict(postprocess) if isinstance(postprocess, Section) else {}
    return [value for value in options.values() if isinstance(value, Path)]


def _file_or_list(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str | Path):
        return existing_path(value, info)
    is_list = isinstance(value, list | tuple) and value and all(type(name) in (str, int) for name in value)
    if value is not None and not is_list:
        raise ValueError("expected a file, or a list of names in the model's order. Put each in quotes")
    return value and tuple(map(str, value))
