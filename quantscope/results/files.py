"""The names of a result folder's files, and reading those that have a schema."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from quantscope.core import InputError, unreadable
from quantscope.results.report import Report

REPORT_FILE = "report.json"
DETAILS_FILE = "details.npz"
ENCODINGS_FILE = "encodings.json"
PAGE_FILE = "report.html"
RUN_FILE = "run.json"

Schema = TypeVar("Schema", bound=BaseModel)


def result_folder(path: Path) -> Path:
    """A result's folder, given that or its `report.json`."""
    folder = path.parent if path.name == REPORT_FILE and path.is_file() else path
    if not (folder / REPORT_FILE).is_file():
        raise InputError(f"{path} holds no {REPORT_FILE}. Give the output folder of `quantscope eval` or `compare`.")
    return folder


def read_report(folder: Path) -> Report:
    return _read(folder / REPORT_FILE, Report)


def read_optional(path: Path, schema: type[Schema]) -> Schema | None:
    return _read(path, schema) if path.exists() else None


def _read(path: Path, schema: type[Schema]) -> Schema:
    try:
        return schema.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise unreadable(path, error) from error
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{path} is damaged, or from another version of quantscope "
            f"({'.'.join(map(str, problem['loc']))}: {problem['msg']}). Run eval again."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore it, or run eval again.") from error
