"""The `traces` section: dumps from devices, and the inputs that they were made from."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic import ValidationInfo, field_validator

from quantscope.config.document import read_document
from quantscope.config.objects import key_for
from quantscope.config.section import ExistingPath, PathOrObject, Section, existing_path, require_listed


class TraceSource(Section):
    """A device's dump and its inputs. `map` gives a trace name's tensor, layer or node, or null to leave it out."""

    path: ExistingPath
    inputs: PathOrObject
    format: str = "auto"
    artifacts: ExistingPath | None = None
    labels: PathOrObject | None = None
    map: dict[str, str | None] = {}
    expect: str | None = None
    reference: str | None = None

    @field_validator("map", mode="before")
    @classmethod
    def _read_map_file(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str):
            return value
        return read_document(existing_path(value, info), "Write one `trace name: ONNX name` a line.").values


def check_links(traces: Mapping[str, TraceSource], schemes: Collection[str]) -> None:
    """Each `expect` must name a scheme, and each `reference` another trace."""
    for name, source in traces.items():
        others = [other for other in traces if other != name]
        require_listed(f"traces.{name}.expect", source.expect, "scheme", schemes)
        require_listed(f"traces.{name}.reference", source.reference, "other trace", others)


def with_default_data(config: Any) -> Any:
    """A config, not yet validated, whose data is the first trace's inputs if it has traces and names no data."""
    if not isinstance(config, dict) or config.get("data") is not None or not isinstance(config.get("traces"), dict):
        return config
    first = next(iter(config["traces"].values()), None)
    if isinstance(first, TraceSource):
        first = dict(first)
    if not isinstance(first, dict):
        return config
    samples = {key_for(first.get("inputs")): first.get("inputs"), "labels": first.get("labels")}
    return {**config, "data": {"eval": samples, "calibration": "none"}}
