"""Argument types that several functions share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from quantscope.core.config.root import Config

PathLike: TypeAlias = str | Path
ConfigLike: TypeAlias = PathLike | Mapping[str, Any] | Config


def output_folder(config: Config, output: PathLike | None) -> Path | None:
    """The argument wins over the config."""
    return config.output if output is None else Path(output).expanduser().absolute()
