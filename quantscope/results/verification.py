"""What `verify` finds."""

from typing import Literal

from quantscope.results.history import Override
from quantscope.results.record import Record


class Check(Record):
    """One recorded hash against its file. For a folder, `differing` names the files that changed or went missing.

    An input that was in memory is `unchecked` if it has no hash, or if it was not given again.
    """

    role: str
    path: str
    status: Literal["ok", "changed", "missing", "unchecked"]
    files: int | None = None
    differing: list[str] = []


class Verification(Record):
    """The checks of a result's hashes. `notes` are what a reader should know though the hashes match.

    `ok` is about the hashes alone. `as_configured` adds that the config file, as it is, gave the figures and the first
    verdict. `overrides` are the keys whose values are not that file's.
    """

    format: Literal["quantscope-verification"] = "quantscope-verification"
    version: Literal[1] = 1
    ok: bool
    as_configured: bool = False
    checks: list[Check]
    overrides: list[Override] = []
    notes: list[str] = []
