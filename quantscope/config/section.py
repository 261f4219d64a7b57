"""What all sections of a config or a target profile have in common."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator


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


def hook_reference(reference: str, info: ValidationInfo) -> str:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError(f"{reference!r} is not a hook. Write it as file.py:name")
    return f"{existing_path(file, info)}:{name}"


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


AnyPath = Annotated[Path, AfterValidator(resolve_path)]
ExistingPath = Annotated[Path, AfterValidator(existing_path)]
Hook = Annotated[str, AfterValidator(hook_reference)]
Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
