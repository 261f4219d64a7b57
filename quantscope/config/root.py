"""The config file as a whole."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from quantscope.config.data import Data
from quantscope.config.decoders import Postprocess, read_postprocess, with_text_labels
from quantscope.config.devices import DeviceSource, check_schemes, without_needless_calibration
from quantscope.config.document import Document, read_document
from quantscope.config.objects import objects_in, with_objects, written_again
from quantscope.config.profiles import builtin_targets, check_target
from quantscope.config.scheme import EngineName, Scheme
from quantscope.config.section import (
    AnyPath,
    Integer,
    Number,
    PathOrObject,
    Section,
    TextOrObject,
    existing_path,
    refuse_stand_in,
)
from quantscope.config.signoff import Signoff
from quantscope.config.traces import TraceSource, check_links, with_default_data
from quantscope.core import InputError
from quantscope.runtime.hooks import is_hook
from quantscope.runtime.in_memory import InMemory

BASELINE = "baseline"


class ModelFile(Section):
    """A model's file, with `shapes` for its inputs' free dimensions. `model: x.onnx` is short for `{path: x.onnx}`.

    What follows the tensors in `cut` runs on the host, in float. `state` has each input that is fed back, with the
    output that feeds it on the next step; `{}` says that there is none.
    """

    path: PathOrObject
    shapes: dict[str, tuple[Integer, ...]] = {}
    state: dict[str, str] | None = None
    cut: tuple[str, ...] | Literal["auto"] = ()

    @field_validator("cut", mode="before")
    @classmethod
    def _read_cut(cls, value: Any) -> Any:
        names = [] if value is None else value if isinstance(value, list | tuple) else [value]
        if any(type(name) not in (str, int) for name in names):
            raise ValueError(f"expected `auto` or a list of tensors' names, not {value!r}")
        return value if value == "auto" else names

    @property
    def named_tensors(self) -> tuple[str, ...]:
        return () if self.cut == "auto" else self.cut

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | PathLike) else value


class Compare(Section):
    """The settings for comparing layers: how many samples, the tolerance band, and whether to find local error."""

    samples: int | Literal["all"] = 32
    rtol: Number = Field(0.1, ge=0)
    atol: Number = Field(0.0, ge=0)
    local: bool = True

    @field_validator("samples", mode="before")
    @classmethod
    def _check_samples(cls, value: Any) -> Any:
        if value != "all" and (type(value) is not int or value < 1):
            raise ValueError(f"expected a whole number above 0, or `all`, not {value!r}")
        return value

    def samples_of(self, available: int) -> int:
        """How many are compared layer by layer."""
        return available if self.samples == "all" else min(self.samples, available)


class TuneGoal(Section):
    """What `tune` must reach on the model's outputs, and within which cost and size."""

    min_sqnr_db: Number | None = None
    min_channel_sqnr_db: Number | None = None
    min_agreement: Number | None = Field(None, ge=0, le=1)
    metric: str | None = None
    max_drop: Number | None = Field(None, ge=0, description="How much worse than the baseline; 0.01 is one point.")
    min_relative: Number | None = Field(None, gt=0, description="The share of the baseline to keep, such as 0.99.")
    max_cost: Number | None = Field(None, gt=0)
    max_weight_bytes: Integer | None = Field(None, gt=0)

    @model_validator(mode="after")
    def _check_metric(self) -> Self:
        if (self.metric is None) != (self.max_drop is None and self.min_relative is None):
            raise ValueError("`metric` and a limit go together, as in {metric: top1, max_drop: 0.01} or `min_relative`")
        if self.min_relative is not None and not 0.1 < self.min_relative <= 1:
            raise ValueError("`min_relative` is the share of the baseline to keep, such as 0.99, and at most 1")
        return self


class Config(Section):
    """A whole config file, as docs/config.md defines it. All paths are absolute once it is loaded."""

    version: Literal[1] = 1
    model: ModelFile
    baseline: PathOrObject | None = None
    target: str = "generic"
    engine: EngineName = "auto"
    seed: Integer = Field(0, ge=0, lt=2**32)
    # Before `data`, which may be filled in from a trace's inputs, so that a wrong path is reported where it stands.
    traces: dict[str, TraceSource] = {}
    data: Data
    postprocess: Postprocess | None = None
    schemes: dict[str, Scheme] = {}
    devices: dict[str, DeviceSource] = {}
    compare: Compare = Compare()
    metrics: tuple[TextOrObject, ...] = ()
    signoff: Signoff | None = None
    tune: TuneGoal | None = None
    save_traces: bool = False
    thumbnails: bool = True
    cache: bool = True
    output: AnyPath | None = None

    @field_validator("target")
    @classmethod
    def _locate_target(cls, value: str, info: ValidationInfo) -> str:
        check_target(value)
        return value if value in builtin_targets() else str(existing_path(value, info))

    @field_validator("postprocess", mode="before")
    @classmethod
    def _read_postprocess(cls, value: Any, info: ValidationInfo) -> Postprocess | None:
        return read_postprocess(value, info)

    @field_validator("metrics", mode="before")
    @classmethod
    def _allow_one_metric(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("metrics")
    @classmethod
    def _locate_metric_hooks(cls, names: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        return tuple(name if isinstance(name, InMemory) else _located_metric(name, info) for name in names)

    @field_validator("schemes", "traces", "devices", "metrics", "compare", mode="before")
    @classmethod
    def _allow_empty(cls, value: Any, info: ValidationInfo) -> Any:
        """A section whose entries are all commented out."""
        return cls.model_fields[str(info.field_name)].default if value is None else value

    @field_validator("schemes", mode="before")
    @classmethod
    def _check_depth(cls, schemes: Any) -> Any:
        """A printed fix is indented by two spaces a level. In a config with four, it lands beside its scheme."""
        for name, keys in schemes.items() if isinstance(schemes, Mapping) and len(schemes) > 1 else ():
            is_scheme = isinstance(keys, Scheme) or (isinstance(keys, Mapping) and "method" not in keys)
            if name in Scheme.model_fields and keys is not None and not is_scheme:
                raise ValueError(f"`{name}` is a scheme's key. Indent it as deep as the other keys of its scheme")
        return schemes

    @field_validator("schemes", "traces", "devices")
    @classmethod
    def _check_names(cls, runs: dict[str, Any]) -> dict[str, Any]:
        _check_run_names(list(runs))
        return runs

    @model_validator(mode="before")
    @classmethod
    def _default_data(cls, value: Any, info: ValidationInfo) -> Any:
        if info.context is None and isinstance(value, Mapping):  # built without `load_config`
            value = with_objects(value)
        return with_text_labels(without_needless_calibration(with_default_data(value)))

    @model_validator(mode="after")
    def _check_runs(self) -> Self:
        if not (names := [*self.schemes, *self.traces, *self.devices]):
            raise ValueError(
                "there is nothing to run. Add `schemes`, such as {int8: {precision: int8}}, or `traces` or `devices`"
            )
        _check_run_names(names)
        check_schemes(self.devices, self.schemes)
        if self.model.state and (keys := [key for key in ("traces", "save_traces") if getattr(self, key)]):
            raise ValueError(
                f"`{keys[0]}` cannot be used with `model.state`, since it takes single steps. "
                "Give it a config of its own, with `model.state: {}` and the state as data"
            )
        check_links(self.traces, self.schemes)
        return self

    @property
    def scoring_hooks(self) -> list[str]:
        return [name for name in (self.postprocess, *self.metrics) if isinstance(name, str) and is_hook(name)]

    @property
    def objects(self) -> dict[str, InMemory]:
        """What it holds in place of files, by dotted key."""
        return {".".join(map(str, place)): held for place, held in objects_in(self)}


def _located_metric(written: str, info: ValidationInfo) -> str:
    refuse_stand_in(written)
    file, _, name = written.rpartition(":")
    return f"{existing_path(file, info)}:{name}" if file else name


def _check_run_names(names: Sequence[str]) -> None:
    """A run's name is also the name of its trace folder, on any file system."""
    seen = set()
    for name in names:
        if name.lower() == BASELINE:
            raise ValueError(f"the name {name!r} is reserved for the fp32 model. Choose another")
        if not re.fullmatch(r"\w([\w .+=,@()-]{0,98}[\w)+-])?", name):
            raise ValueError(f"{name!r} cannot name a run. Use up to 100 letters, digits, spaces and _ . + -")
        if name.lower() in seen:
            raise ValueError(f"two runs are named {name!r}, letter case aside. Rename one")
        seen.add(name.lower())


def document_of(source: str | PathLike[str] | Mapping[str, Any] | Config) -> Document:
    if isinstance(source, Config):
        return Document.of(written_again(source))
    if isinstance(source, Mapping):
        return Document.of(with_objects(source))
    if not isinstance(source, str | PathLike):
        raise InputError(
            f"A config is a path or a dict, not a {type(source).__name__}. Write it as "
            "{'model': model, 'data': {'eval': samples}, 'schemes': {'int8': {'precision': 'int8'}}}."
        )
    return read_document(Path(source))


def load_config(source: str | PathLike[str] | Mapping[str, Any] | Config, overrides: Sequence[str] = ()) -> Config:
    """Read and check a config. Each override is `dotted.key=value`, as `--set` takes it.

    Without `output`, a config file's results go to `runs/<its name>` beside it.
    """
    if isinstance(source, Config) and not overrides:
        return source
    config = document_of(source).override(overrides).validate(Config)
    if isinstance(source, Config | Mapping):
        return config
    path = Path(source)
    return (
        config if config.output else config.model_copy(update={"output": path.absolute().parent / "runs" / path.stem})
    )
