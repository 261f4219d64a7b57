"""What all sections of a config or a target profile have in common."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticSerializationUnexpectedValue, core_schema

from quantscope.core import nearest
from quantscope.runtime.in_memory import InMemory, Stored, stands_for_object


class Section(BaseModel):
    """A mapping in a user's file. A validator's ValueError is shown with the file and line, so it states the fix."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _spell_paths(cls, keys: Any) -> Any:
        return {key: paths_as_text(value) for key, value in keys.items()} if isinstance(keys, Mapping) else keys


def paths_as_text(value: Any) -> Any:
    """A path object, alone or in a list, as absolute text: `Path("model")` is a file, and never the keyword."""
    if type(value) in (list, tuple):
        return type(value)(map(paths_as_text, value))
    return str(Path(value).expanduser().absolute()) if isinstance(value, os.PathLike) else value


def resolve_path(path: str | Path, info: ValidationInfo) -> Path:
    """Make a path absolute, from the config file's folder, or the working folder for a config built in code."""
    refuse_stand_in(path)
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    try:
        resolved = folder / Path(path).expanduser()
        exists = resolved.exists()
    except (OSError, RuntimeError) as error:  # a name that is too long, or ~ with an unknown user
        raise ValueError(f"{str(path)[:200]!r} cannot be a path here: {getattr(error, 'strerror', error)}") from error
    if "\\" in str(path) and not exists:  # written on Windows
        resolved = folder / str(path).replace("\\", "/")
    # Not Path.resolve: a linked model's external data lies beside the link.
    return resolved.parent.resolve() / resolved.name if resolved.name != ".." else resolved.resolve()


def existing_path(path: str | Path, info: ValidationInfo) -> Path:
    resolved = resolve_path(path, info)
    if (info.context or {}).get("check_paths", True) and not resolved.exists():
        raise ValueError(f"{resolved} does not exist. Paths are relative to the config file")
    return resolved


def refuse_stand_in(written: str | Path) -> None:
    if stands_for_object(str(written)):
        raise ValueError(f"{written} was a Python object, which no file holds. Give it again in code, or name a file")


def hook_reference(reference: str, info: ValidationInfo) -> str:
    refuse_stand_in(reference)
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError(f"{reference!r} is not a hook. Write it as file.py:name")
    return f"{existing_path(file, info)}:{name}"


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


@dataclass(frozen=True)
class OrObject:
    """An annotation for a key that a file writes as `written`, and that may hold an `InMemory` too."""

    written: Any

    def __get_pydantic_core_schema__(self, _: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        return core_schema.no_info_wrap_validator_function(
            lambda value, validate: value if isinstance(value, InMemory) else validate(value),
            handler.generate_schema(self.written),
            serialization=core_schema.plain_serializer_function_ser_schema(_dumped, info_arg=True),
        )


def _dumped(value: object, info: core_schema.SerializationInfo) -> object:
    if not isinstance(value, str | Path):  # it is for another member of the key's union
        raise PydanticSerializationUnexpectedValue("expected text or a path")
    return str(value) if info.mode_is_json() else value


AnyPath = Annotated[Path, AfterValidator(resolve_path)]
ExistingPath = Annotated[Path, AfterValidator(existing_path)]
PathOrObject = Annotated[Stored, OrObject(ExistingPath)]
TextOrObject = Annotated[str, OrObject(str)]
Hook = Annotated[str, OrObject(Annotated[str, AfterValidator(hook_reference)])]
Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]


def require_listed(key: str, wanted: str | None, kind: str, known: Collection[str]) -> None:
    """For a key that names another entry of the config."""
    if wanted is not None and wanted not in known:
        advice = f"Did you mean {nearest(wanted, known)}?" if known else "Add it to the config"
        raise ValueError(f"{key}: there is no {kind} {wanted!r}. {advice}")
