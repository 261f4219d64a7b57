"""The `devices` section: live runtimes that the whole evaluation set goes through."""

from collections.abc import Collection, Mapping
from typing import Any, Self

from pydantic import Field, JsonValue, ValidationInfo, field_validator, model_validator

from quantscope.config.section import Number, PathOrObject, Section, TextOrObject, hook_reference, require_listed
from quantscope.core import nearest
from quantscope.runtime.hooks import is_hook
from quantscope.runtime.in_memory import InMemory
from quantscope.runtime.plugins import registered_runners

_DAY = 86_400


class DeviceSource(Section):
    """A runner with what it runs: a `model` file, or the export of a `scheme`. The time limits are in seconds."""

    runner: TextOrObject
    model: PathOrObject | None = None
    scheme: str | None = None
    options: dict[str, JsonValue] = {}
    expect: str | None = None
    map: dict[str, str | None] = {}
    layers: bool = True
    timeout: Number = Field(300, gt=0, le=_DAY)
    load_timeout: Number = Field(1800, gt=0, le=_DAY)

    @field_validator("runner")
    @classmethod
    def _locate_runner(cls, name: str, info: ValidationInfo) -> str:
        if isinstance(name, InMemory):
            return name
        if is_hook(name):
            return hook_reference(name, info)
        if name.lower() not in (known := registered_runners()):
            raise ValueError(
                f"there is no runner {name!r}. Did you mean {nearest(name, known)}? "
                f"Use one of {', '.join(known)}, or your own class as file.py:Class"
            )
        return name.lower()

    @field_validator("options", "map", mode="before")
    @classmethod
    def _allow_empty(cls, value: Any) -> Any:
        return {} if value is None else value

    @model_validator(mode="after")
    def _check_subject(self) -> Self:
        if (self.model is None) == (self.scheme is None):
            raise ValueError("give either `model`, the file that the runner loads, or `scheme`, to export for it")
        return self

    @property
    def expected(self) -> str | None:
        """The scheme that the device's tensors are held against."""
        return self.expect or self.scheme

    @property
    def is_hook(self) -> bool:
        return is_hook(self.runner)


def check_schemes(devices: Mapping[str, DeviceSource], schemes: Collection[str]) -> None:
    for name, device in devices.items():
        require_listed(f"devices.{name}.scheme", device.scheme, "scheme", schemes)
        require_listed(f"devices.{name}.expect", device.expect, "scheme", schemes)


def without_needless_calibration(config: Any) -> Any:
    """A config, not yet validated, that sets no samples aside if it has devices and no scheme to calibrate."""
    if not isinstance(config, dict) or not config.get("devices") or config.get("schemes"):
        return config
    if not isinstance(data := config.get("data"), dict) or data.get("calibration") is not None:
        return config
    return {**config, "data": {**data, "calibration": "none"}}
