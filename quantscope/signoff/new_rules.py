"""Applies other rules to a saved result."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import ConfigDict

from quantscope.config.document import Document, read_document
from quantscope.config.overrides import SettingChange, changes
from quantscope.config.section import Section
from quantscope.config.signoff import Signoff
from quantscope.core import Array, InputError
from quantscope.metrics.scoreboard import BUILT_IN, Scoreboard
from quantscope.results import Report
from quantscope.results.history import EarlierSignoff
from quantscope.runtime.files import file_sha256
from quantscope.runtime.hooks import hook_file
from quantscope.runtime.in_memory import stands_for_object
from quantscope.signoff.checksums import values_sha256
from quantscope.signoff.verdict import sign_off


class _Rules(Section):
    """A config, of which only the sign-off is read."""

    model_config = ConfigDict(extra="ignore")

    signoff: Signoff


def read_rules(report: Report, path: Path | None, overrides: Sequence[str]) -> Signoff:
    for assignment in overrides:
        if assignment.partition("=")[0].strip().split(".")[0] != "signoff":
            raise InputError(f"--set {assignment}: only `signoff` can change in a saved result. Run eval for the rest.")
    document = read_document(path) if path else Document.of({"signoff": report.config.get("signoff")})
    return document.override(overrides).validate(_Rules).signoff


def with_rules(report: Report, details: Mapping[str, Array], signoff: Signoff, imported: Mapping[Path, str]) -> Report:
    """`imported` has the hashes of what the hooks read when the figures were measured."""
    if rule_changes(report, signoff):  # the same rules keep their hash, whatever keys are new
        earlier = [
            *report.earlier_signoffs,
            EarlierSignoff(signoff=report.config.get("signoff"), verdict=report.verdict),
        ]
        config = {**report.config, "signoff": signoff.model_dump(mode="json")}
        digests = report.evidence and report.evidence.model_copy(update={"config_sha256": values_sha256(config)})
        report = report.model_copy(update={"config": config, "evidence": digests, "earlier_signoffs": earlier})
    return sign_off(report, details, signoff, _scoreboard(report, signoff, imported), report.config["seed"])


def rule_changes(report: Report, signoff: Signoff | None) -> list[SettingChange]:
    """From `signoff` to the report's. That is read again, since an earlier version may have saved fewer keys."""
    saved = report.config.get("signoff")
    sections = signoff, Signoff.model_validate(saved) if saved else None
    before, after = (section and section.model_dump(mode="json") for section in sections)
    return list(changes(before, after, "signoff"))


def _scoreboard(report: Report, signoff: Signoff, imported: Mapping[Path, str]) -> Scoreboard:
    """A user's own metric is code. It is loaded only where the rules need it, and only as it was when measured."""
    names = report.config["metrics"]
    own = {name: result for run in report.runs.values() for name, result in run.metrics.items() if name not in BUILT_IN}
    is_named = any(rule.metric in own for rule in signoff.rules)
    if not is_named and all(result.confidence == signoff.confidence for result in own.values()):
        return Scoreboard([name for name in names if name in BUILT_IN])
    if held := next(filter(stands_for_object, names), None):
        raise InputError(f"These rules need the metric {held}, which a result does not keep. Evaluate again with them.")
    recorded = {digest.sha256 for digest in report.evidence.inputs} if report.evidence else set()
    recorded |= set(imported.values())
    for file in (*(hook_file(name) for name in names if name not in BUILT_IN), *filter(Path.exists, imported)):
        if file_sha256(file) not in recorded:
            raise InputError(f"{file} has changed since the metrics were measured. Restore it, or run eval again.")
    return Scoreboard(names)
