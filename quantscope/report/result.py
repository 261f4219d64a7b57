"""A result folder in memory: all that a renderer may use."""

import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from quantscope.core import Array, InputError
from quantscope.results import Report
from quantscope.results.files import DETAILS_FILE, REPORT_FILE, RUN_FILE, Schema, read_optional, read_report
from quantscope.results.record import Record
from quantscope.results.tuning import SENSITIVITY_FILE, TUNING_FILE, Sensitivity, Tuning
from quantscope.runtime.files import file_sha256
from quantscope.signoff.checksums import Checksums, read_checksums


class RunFacts(Record):
    """The contents of `run.json`: what differs from one run to the next."""

    format: str = "quantscope-run"
    version: int = 1
    started: str
    seconds: dict[str, float] = {}
    host: dict[str, Any] = {}
    versions: dict[str, str] = {}


@dataclass(frozen=True)
class SavedResult:
    """A result folder in memory. `left_out` says why a sensitivity or tuning file there is not shown."""

    report: Report
    details: Mapping[str, Array] = field(default_factory=dict)
    checksums: Checksums | None = None
    facts: RunFacts | None = None
    sensitivity: Sensitivity | None = None
    tuning: Tuning | None = None
    left_out: tuple[str, ...] = ()

    def runs_of_plan(self, *hashes: str) -> list[str]:
        return [name for name, run in self.report.runs.items() if run.plan_hash in hashes]

    @property
    def sensitivity_run(self) -> str:
        """The run that the sensitivity was measured for, else the one that was tuned from its scheme."""
        own = self.runs_of_plan(self.sensitivity.plan_hash) if self.sensitivity else []
        return [*own, *(self.runs_of_plan(self.tuning.tuned_plan_hash) if self.tuning else ())][0]

    def with_sensitivity_and_tuning(self, folder: Path) -> Self:
        """With the folder's sensitivity and tuning files, each only if it is about one of this report's plans.

        The plan that such a tuning started from counts as one.
        """
        left_out: list[str] = []
        plans = {run.plan_hash for run in self.report.runs.values()}

        def read(name: str, schema: type[Schema], *keys: str) -> Schema | None:
            try:
                saved = read_optional(folder / name, schema)
            except InputError:  # a stray file must not cost a finished evaluation
                left_out.append(f"{name} is not shown: it cannot be read.")
                return None
            if saved and plans.isdisjoint(getattr(saved, key) for key in keys):
                left_out.append(f"{name} is not shown: it is about another model, scheme or calibration.")
                return None
            return saved

        if tuning := read(TUNING_FILE, Tuning, "start_plan_hash", "tuned_plan_hash"):
            plans.add(tuning.start_plan_hash)
        sensitivity = read(SENSITIVITY_FILE, Sensitivity, "plan_hash")
        return replace(self, sensitivity=sensitivity, tuning=tuning, left_out=tuple(left_out))


def load_result(folder: Path) -> SavedResult:
    """Only `report.json` must be there. Figures that changed since they were written are refused."""
    checksums = read_checksums(folder)
    for name in (REPORT_FILE, DETAILS_FILE, RUN_FILE):
        recorded = checksums.results.get(name) if checksums else None
        if recorded and (folder / name).exists() and file_sha256(folder / name) != recorded:
            raise InputError(f"{folder / name} has changed since it was written. Restore it, or run eval again.")
    facts = read_optional(folder / RUN_FILE, RunFacts)
    result = SavedResult(read_report(folder), _read_details(folder / DETAILS_FILE), checksums, facts)
    return result.with_sensitivity_and_tuning(folder)


def _read_details(path: Path) -> dict[str, Array]:
    if not path.exists():
        return {}
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or run eval again.") from error
