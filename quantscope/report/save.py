"""The files of a result."""

import csv
import json
import platform
import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from quantscope.core import printable
from quantscope.report.junit import junit_xml
from quantscope.report.markdown import summary_markdown
from quantscope.report.page.render import render_page
from quantscope.report.result import RunFacts, SavedResult
from quantscope.results import Report, Row
from quantscope.results.files import DETAILS_FILE, PAGE_FILE, REPORT_FILE, RUN_FILE
from quantscope.runtime.files import file_sha256
from quantscope.runtime.shards import thread_count
from quantscope.signoff.checksums import CHECKSUMS_FILE

_PACKAGES = ("quantscope", "numpy", "onnx", "onnxruntime", "apache-tvm")
# Where lists are written with semicolons, as in most of Europe, a spreadsheet starts a new cell after each.
_FORMULA_START = re.compile(r'(^|;)(?=[\s"]*[=+@-])')


class RunLog:
    """A timer for a command's stages. What differs from one run to the next goes in `run.json`, not in the report."""

    def __init__(self) -> None:
        self._started = datetime.now(UTC)
        self._last = time.perf_counter()
        self._seconds: dict[str, float] = {}

    def lap(self, stage: str) -> None:
        now = time.perf_counter()
        self._seconds[stage], self._last = round(now - self._last, 3), now

    def facts(self) -> RunFacts:
        # Not `platform.platform`, which starts a process.
        system = "-".join((platform.system(), platform.release(), platform.machine()))
        return RunFacts(
            started=self._started.isoformat(timespec="seconds"),
            seconds=self._seconds,
            host={"name": platform.node(), "platform": system, "threads": thread_count()},
            versions={"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}},
        )


def write_result(folder: Path, result: SavedResult) -> None:
    """Write a result's files into a staging folder, and last the checksums of all that it then holds."""
    write_json(folder / REPORT_FILE, result.report.model_dump(mode="json"))
    _write_layers(folder / "layers.csv", result.report)
    write_text(folder / PAGE_FILE, render_page(result))
    write_text(folder / "summary.md", summary_markdown(result.report))
    write_text(folder / "junit.xml", junit_xml(result.report))
    if result.details:
        np.savez_compressed(folder / DETAILS_FILE, allow_pickle=False, **result.details)
    if result.facts:
        write_json(folder / RUN_FILE, result.facts.model_dump())
    if result.checksums:  # a result that came without them is not vouched for now
        hashes = {path.name: file_sha256(path) for path in sorted(folder.iterdir()) if path.is_file()}
        checksums = result.checksums.model_copy(update={"results": result.checksums.results | hashes})
        write_json(folder / CHECKSUMS_FILE, checksums.model_dump())


def write_json(path: Path, contents: Any) -> None:
    write_text(path, json.dumps(contents, indent=1, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", newline="\n")


def _write_layers(path: Path, report: Report) -> None:
    rows = ([name, *row.model_dump().values()] for name, run in report.runs.items() for row in run.layers)
    write_csv(path, ["run", *Row.model_fields], rows)


def write_csv(path: Path, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(map(spreadsheet_cell, row) for row in rows)


def spreadsheet_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; an apostrophe before it keeps it text."""
    if isinstance(value, list):
        value = " | ".join(map(str, value))
    return _FORMULA_START.sub(r"\1'", printable(value)) if isinstance(value, str) else value
