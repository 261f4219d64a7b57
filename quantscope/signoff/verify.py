"""Whether a result, and the files that it was computed from, are as recorded."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quantscope.config.document import read_document
from quantscope.config.overrides import changes
from quantscope.config.signoff import Signoff
from quantscope.core import InputError
from quantscope.results import Digest, Report
from quantscope.results.files import ENCODINGS_FILE, REPORT_FILE, read_report
from quantscope.results.history import Override
from quantscope.results.verification import Check, Verification
from quantscope.runtime.files import file_sha256
from quantscope.runtime.in_memory import InMemory
from quantscope.signoff.checksums import CHECKSUMS_FILE, Checksums, listing_sha256, read_checksums, values_sha256
from quantscope.signoff.disclosure import replaced_rules
from quantscope.signoff.new_rules import rule_changes


def verify_folder(folder: Path, moved: Mapping[Path, Path], objects: Mapping[str, InMemory]) -> Verification:
    """`objects` are given again for the inputs that were in memory, by their keys in the config."""
    checksums = read_checksums(folder)
    if checksums is None:
        checks = [Check(role="result", path=str(folder / CHECKSUMS_FILE), status="missing")]
    else:
        checks = [_check_file("result", folder / name, sha256) for name, sha256 in checksums.results.items()]
    notes: list[str] = []
    overrides: list[Override] = []
    as_configured = False
    # What a changed report says about its inputs proves nothing.
    if not any(check.path == str(folder / REPORT_FILE) and check.status == "changed" for check in checks):
        report = read_report(folder)
        checks = [
            *_check_inputs(folder, report, checksums or Checksums(), moved),
            *_check_objects(report, objects),
            *checks,
        ]
        config = next((check for check in checks if check.role == "config"), None)
        overrides = report.overrides or []
        if config and config.status == "ok":
            overrides = _with_rules_of(Path(config.path), report, overrides)
            as_configured = report.overrides is not None and not (overrides or report.earlier_signoffs)
        notes = list(_notes(report, config, overrides))
    ok = all(check.status == "ok" for check in checks)
    return Verification(ok=ok, as_configured=ok and as_configured, checks=checks, overrides=overrides, notes=notes)


def _notes(report: Report, config: Check | None, overrides: list[Override]) -> Iterator[str]:
    if config is None:
        yield "The config was given in code, so no file vouches for its settings. They are in report.json."
    elif report.overrides is None:
        yield "The version that made this result did not record --set. Its settings are in report.json."
    for digest in report.evidence.in_memory if report.evidence else ():
        if digest.sha256 is None:
            yield f"{digest.role} was {digest.name}, which cannot be hashed. For a result to verify, name a file."
    source = config.path if config else "the config"
    if any(map(_is_rule, overrides)):
        verdict = report.verdict or "none"
        yield f"The verdict ({verdict}) is not by the rules in {source}: --set or --rules replaced them."
    if keys := [one.key for one in overrides if not _is_rule(one)]:
        yield f"The figures are not those of {source}: --set overrode {', '.join(keys)}."
    yield from replaced_rules(report)
    if _has_hooks(report.config):
        yield (
            "Of the files that hooks open or import, only those listed are checked. A change in any other, such as one "
            "whose name a hook computes as it runs, cannot be noticed."
        )


def _is_rule(override: Override) -> bool:
    return override.key.partition(".")[0] == "signoff"


def _has_hooks(config: Mapping[str, Any]) -> bool:
    sources = [source for source in config["data"].values() if isinstance(source, dict)]
    in_data = any(_is_in_a_file(source.get(key)) for source in sources for key in ("python", "preprocess"))
    passes = [entry for one in config["schemes"].values() for entry in (one.get("compile") or {}).get("passes", ())]
    names = [*config["metrics"], *(entry if isinstance(entry, str) else next(iter(entry)) for entry in passes)]
    return in_data or any(map(_is_in_a_file, (config.get("postprocess"), *names)))


def _is_in_a_file(hook: Any) -> bool:
    return isinstance(hook, str) and ":" in hook


def _with_rules_of(config_file: Path, report: Report, overrides: list[Override]) -> list[Override]:
    """The report's rules may have changed since its overrides were recorded, and the file's with them."""
    written = read_document(config_file).values.get("signoff")
    try:
        changed = rule_changes(report, Signoff.model_validate(written) if written else None)
    except ValidationError:  # the file's rules were usable only with --set
        changed = list(changes(written, report.config.get("signoff"), "signoff"))
    rules = [Override(key=key, written=before, used=after) for key, before, after in changed]
    return [*(one for one in overrides if not _is_rule(one)), *rules]


def _check_inputs(folder: Path, report: Report, checksums: Checksums, moved: Mapping[Path, Path]) -> Iterator[Check]:
    if report.evidence is None:
        raise InputError(f"{folder / REPORT_FILE} records no hashes. Run eval again.")
    for digest in (*report.evidence.inputs, *checksums.indirect_inputs):
        if digest.files is None:
            yield _check_file(digest.role, _relocated(Path(digest.path), moved), digest.sha256)
        elif listing_sha256(listing := checksums.listings.get(digest.sha256, {})) == digest.sha256:
            yield _check_folder(digest, listing, moved)
        else:
            yield Check(role=f"list of {digest.role}", path=str(folder / CHECKSUMS_FILE), status="changed")
    if file := checksums.config_file:
        yield _check_file("config", _relocated(Path(file.path), moved), file.sha256)
    is_intact = values_sha256(report.config) == report.evidence.config_sha256
    yield Check(role="resolved config", path=str(folder / REPORT_FILE), status="ok" if is_intact else "changed")
    if report.evidence.encodings_sha256:
        yield _check_file("encodings", folder / ENCODINGS_FILE, report.evidence.encodings_sha256)


def _check_objects(report: Report, objects: Mapping[str, InMemory]) -> Iterator[Check]:
    for digest in report.evidence.in_memory if report.evidence else ():
        if digest.sha256 is None or digest.role not in objects:
            yield Check(role=digest.role, path=digest.name, status="unchecked")
        else:
            is_same = objects[digest.role].sha256() == digest.sha256
            yield Check(role=digest.role, path=digest.name, status="ok" if is_same else "changed")


def _check_file(role: str, path: Path, sha256: str) -> Check:
    if not path.is_file():
        return Check(role=role, path=str(path), status="missing")
    return Check(role=role, path=str(path), status="ok" if file_sha256(path) == sha256 else "changed")


def _check_folder(digest: Digest, listing: Mapping[str, str], moved: Mapping[Path, Path]) -> Check:
    """The folder is only what its files have in common, so each may have moved on its own."""
    statuses = {
        name: _check_file(digest.role, _relocated(Path(digest.path) / name, moved), sha256).status
        for name, sha256 in listing.items()
    }
    folder = _relocated(Path(digest.path), moved)
    differing = [name for name, status in statuses.items() if status != "ok"]
    status = "changed" if "changed" in statuses.values() else "missing" if differing else "ok"
    return Check(role=digest.role, path=str(folder), status=status, files=len(listing), differing=differing)


def _relocated(path: Path, moved: Mapping[Path, Path]) -> Path:
    """The most specific move applies."""
    for old in sorted(moved, key=lambda old: len(old.parts), reverse=True):
        if path.is_relative_to(old):
            return moved[old] / path.relative_to(old)
    return path
