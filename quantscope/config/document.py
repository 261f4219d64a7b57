"""Checks a YAML file against a schema, and words each problem with its line and its fix."""

import copy
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from quantscope.config.yaml_syntax import Location, parse_yaml
from quantscope.core import InputError, nearest, read_text

MAX_BYTES = 4 * 2**20

Schema = TypeVar("Schema", bound=BaseModel)


@dataclass(frozen=True)
class Document:
    """A file's values before validation, with the line or the `--set` that each came from."""

    values: dict[str, Any]
    origin: str
    folder: Path
    lines: Mapping[Location, int] = field(default_factory=dict)
    overridden: Mapping[Location, str] = field(default_factory=dict)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        return cls(dict(values), "config", Path.cwd())

    def override(self, assignments: Sequence[str]) -> Self:
        """Apply `dotted.key=value` assignments. A number in the key is a position in a list."""
        values, overridden = dict(self.values), dict(self.overridden)
        for assignment in assignments:
            key, equals, text = assignment.partition("=")
            if not equals or not all(key.strip().split(".")):
                raise InputError(f"--set {assignment}: write it as dotted.key=value, such as data.eval.limit=100.")
            value = parse_yaml(text, f"--set {assignment}")[0]
            overridden[_assign(values, key.strip().split("."), value, assignment)] = assignment
        return replace(self, values=values, overridden=overridden)

    def validate(self, schema: type[Schema], check_paths: bool = True) -> Schema:
        try:
            return schema.model_validate(self.values, context={"folder": self.folder, "check_paths": check_paths})
        except ValidationError as error:
            # A misspelled key also makes the right one go missing; the spelling is the cause.
            problem = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
            location = self._locate(problem["loc"])
            raise InputError(f"{self._place(location)}: {_describe(problem, location, schema)}") from error

    def _locate(self, parts: Location) -> Location:
        """The part of pydantic's location that the user wrote, without its names for union members."""
        value: Any = self.values
        location: Location = ()
        for part in parts:
            in_list = isinstance(value, list | tuple) and isinstance(part, int) and part < len(value)
            if in_list or (isinstance(value, Mapping) and part in value):
                value, location = value[part], (*location, part)
        return location

    def _place(self, location: Location) -> str:
        for assigned, assignment in reversed(list(self.overridden.items())):
            is_new = assigned[: len(location)] == location and location not in self.lines and bool(location)
            if location[: len(assigned)] == assigned or is_new:
                return f"--set {assignment}"
        return f"{self.origin}, line {self.lines[location]}" if location and location in self.lines else self.origin


def read_document(path: Path, example: str = "`quantscope init MODEL.onnx` writes a config.") -> Document:
    """`example` says how to get a right file, for one that holds no settings."""
    if not path.is_file():
        raise InputError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Give a YAML file's path.")
    if path.stat().st_size > MAX_BYTES or path.suffix.lower() in (".onnx", ".tflite"):
        raise InputError(
            f"{path} is not a YAML file of at most {MAX_BYTES >> 20} MB. "
            "To start a config for a model, run `quantscope init MODEL.onnx`."
        )
    values, lines = parse_yaml(read_text(path), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no `key: value` settings. {example}")
    return Document(values, str(path), path.absolute().parent, lines)


def _assign(values: Any, keys: list[str], value: Any, assignment: str) -> Location:
    key: str | int = keys[0]
    if isinstance(values, list):
        if not keys[0].isdecimal() or int(keys[0]) >= len(values):
            raise InputError(f"--set {assignment}: {key!r} is not a position in a list of {len(values)}, from 0.")
        key = int(keys[0])
    elif not isinstance(values, dict):
        raise InputError(f"--set {assignment}: {values!r} has no key {key!r}. Set the whole value instead.")
    if len(keys) == 1:
        values[key] = value
        return (key,)
    # A copy of what changes only: the caller's mapping stays as it is, and some path objects cannot be copied.
    values[key] = {} if isinstance(values, dict) and values.get(key) is None else copy.copy(values[key])
    return (key, *_assign(values[key], keys[1:], value, assignment))


def _describe(problem: ErrorDetails, location: Location, schema: type[BaseModel]) -> str:
    dotted = ".".join(map(str, location))
    prefix = f"{dotted}: " if dotted else ""
    kind, given = problem["type"], problem["input"]
    if kind == "extra_forbidden":
        known = _keys_at(schema, location[:-1])
        advice = f" Did you mean {nearest(str(location[-1]), known)!r}? Valid here: {', '.join(known)}."
        return f"unknown key {dotted!r}.{advice if known else ' Remove it.'}"
    if kind == "missing" and isinstance(problem["loc"][-1], str):
        return f"{prefix}the key {problem['loc'][-1]!r} is missing. Add it."
    if kind in ("missing", "too_short"):
        return f"{prefix}this list is too short."
    if kind == "value_error":
        return f"{prefix}{problem['msg'].removeprefix('Value error, ').rstrip('.')}."
    shown = "an empty value" if given is None else repr(given)[:80] if _is_plain(given) else f"a {type(given).__name__}"
    if kind in ("model_type", "dict_type", "model_attributes_type"):
        return f"{prefix}expected `key: value` settings, not {shown}."
    if kind in ("tuple_type", "list_type"):
        return f"{prefix}expected a list, as in [a, b] or one `- item` a line, not {shown}."
    if kind == "path_type":
        return f"{prefix}expected a path, not {shown}. Put a name that looks like a number in quotes."
    return f"{prefix}{problem['msg'].replace('Input should', 'this should')}, not {shown}."


def _is_plain(value: Any) -> bool:
    """A model or an array would print for pages."""
    return not hasattr(value, "DESCRIPTOR") and not hasattr(value, "shape")


def _keys_at(schema: type[BaseModel], location: Location) -> list[str]:
    """The keys of the section at `location`. Parts that are no field (a run's name, a position) are passed over."""
    sections = [schema]
    skip_next = False
    for part in location:
        fields = [section.model_fields[str(part)] for section in sections if part in section.model_fields]
        if skip_next or not fields:
            skip_next = False
            continue
        sections = [section for info in fields for section in _sections_in(info.annotation)]
        skip_next = any(typing.get_origin(info.annotation) is dict for info in fields)
    return [key for section in sections for key in section.model_fields]


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _sections_in(argument)
