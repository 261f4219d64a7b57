"""What moved between two results: their inputs, their settings, and each pair of runs."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from quantscope.core import InputError, nearest
from quantscope.metrics.custom import MeanScore
from quantscope.metrics.intervals import Interval, clustered_score
from quantscope.metrics.paired import Paired
from quantscope.metrics.records import counted_table
from quantscope.metrics.scoreboard import BUILT_IN, Scoreboard, paired_outcomes
from quantscope.report.regression import Limits, run_changes
from quantscope.report.result import SavedResult
from quantscope.results import Report
from quantscope.results.difference import Change, Difference
from quantscope.results.signoff import WORST_FIRST

_LISTED_SETTINGS = 12
_LONGEST_VALUE = 60


def difference_between(old: SavedResult, new: SavedResult, pairs: Mapping[str, str], limits: Limits) -> Difference:
    matched = _match_runs(old.report, new.report, pairs)
    context = [*_changed_inputs(old.report, new.report), *_changed_settings(old.report, new.report)]
    changes: list[Change] = []
    for before, after in matched.items():
        name = before if before == after else f"{before} > {after}"
        is_paired = _samples(old, before) == _samples(new, after)
        if not is_paired:
            context.append(f"{name} ran on other samples, so its figures differ by chance too, and are not paired.")
        intervals = _paired_intervals(old, before, new, after) if is_paired else {}
        both = [metric for metric in old.report.runs[before].metrics if metric in new.report.runs[after].metrics]
        if is_paired and limits.max_drop is None and (unpaired := [one for one in both if one not in intervals]):
            context.append(f"{name}: {', '.join(unpaired)} is not paired, so only a large fall shows. Use --max-drop.")
        changes += run_changes(name, old.report.runs[before], new.report.runs[after], intervals, limits)
    if not pairs:
        gone = [name for name in old.report.runs if name not in matched]
        added = [name for name in new.report.runs if name not in matched.values()]
        changes += [
            Change(run=one, kind="run", subject=one, old="present", new="absent", regression=True) for one in gone
        ]
        changes += [Change(run=one, kind="run", subject=one, old="absent", new="present") for one in added]
        if not any(change.kind == "verdict" and change.regression for change in changes):
            changes += _worse_verdict(old.report, new.report)
    changes.sort(key=lambda change: (not change.regression, change.kind == "layer"))
    return Difference(regression=any(change.regression for change in changes), context=context, changes=changes)


def _worse_verdict(old: Report, new: Report) -> Iterator[Change]:
    """The whole verdict can fall though no run's does: by a run that is new, or that newly decides."""
    if old.verdict and new.verdict and WORST_FIRST.index(new.verdict) < WORST_FIRST.index(old.verdict):
        cause = next(name for name, run in new.runs.items() if run.gating and run.verdict == new.verdict)
        yield Change(
            run=cause, kind="verdict", subject="of the whole result", old=old.verdict, new=new.verdict, regression=True
        )


def _match_runs(old: Report, new: Report, pairs: Mapping[str, str]) -> dict[str, str]:
    for names, report, which in ((list(pairs), old, "first"), (list(pairs.values()), new, "second")):
        for name in names:
            if name not in report.runs:
                raise InputError(
                    f"The {which} result has no run {name!r}. Did you mean {nearest(name, report.runs)!r}?"
                )
    if pairs:
        return dict(pairs)
    if len(old.runs) == len(new.runs) == 1:
        return dict(zip(old.runs, new.runs, strict=True))
    if not (common := {name: name for name in old.runs if name in new.runs}):
        raise InputError(
            f"The results share no run: one has {', '.join(old.runs)} and the other {', '.join(new.runs)}. "
            "Say which to compare with --pair OLD=NEW."
        )
    return common


def _hashes(report: Report) -> dict[str, list[str]]:
    hashes: dict[str, list[str]] = {}
    for digest in report.evidence.inputs if report.evidence else ():
        hashes.setdefault(digest.role, []).append(digest.sha256)
    for held in report.evidence.in_memory if report.evidence else ():
        # As for files, a data set has one role.
        role = ".".join(held.role.split(".")[:2]) if held.role.startswith("data.") else held.role.removesuffix(".path")
        hashes.setdefault(role, []).append(held.sha256 or "unknown")
    return {role: sorted(values) for role, values in hashes.items()}


def _samples(result: SavedResult, run: str) -> tuple[Any, ...]:
    """What two runs must share to be paired: the data, the samples taken, and what code in memory made of them."""
    is_trace = result.report.runs[run].source == "trace"
    roles = (f"traces.{run}.inputs", f"traces.{run}.labels") if is_trace else ("data.eval",)
    indices = result.details.get(f"{run}/samples" if is_trace else "samples")
    hashes, fed = _hashes(result.report), result.details.get(f"{run}/fed" if is_trace else "fed")
    return [hashes.get(role) for role in roles], *(None if one is None else one.tolist() for one in (indices, fed))


def _paired_intervals(old: SavedResult, before: str, new: SavedResult, after: str) -> dict[str, Interval]:
    records, measured = [], []
    for result, name in ((old, before), (new, after)):
        scoreboard = _scoreboard(result, name)
        records.append(Paired.from_details(result.details, name, scoreboard))
        measured.append(scoreboard.metrics)
    earlier, later = records
    if earlier is None or later is None or len(earlier.run) != len(later.run):
        return {}
    intervals, seed = {}, new.report.config["seed"]
    for name in (name for name in measured[0] if name in measured[1]):
        confidence, metric = new.report.runs[after].metrics[name].confidence, scoreboard.metrics[name]
        run, baseline = (counted_table(one.run, name, later.sampling) for one in (later, earlier))
        # Not `score_interval`, which would take the earlier run's agreement for 1, as a baseline's is.
        if (outcomes := paired_outcomes(metric, run, baseline)) is not None:
            intervals[name] = clustered_score(outcomes.kinds, outcomes.times, confidence, 1.0)
        # Not widened: room for unseen changes guards a pass, and here it would hide a fall.
        elif interval := scoreboard.interval(metric, run, baseline, 1.0, confidence, seed, widened=False):
            intervals[name] = interval
    return intervals


def _scoreboard(result: SavedResult, run: str) -> Scoreboard:
    """No code that a result names is run, so of a user's own metrics it has only those that are plain means."""
    measured = result.report.runs[run].metrics
    scoreboard = Scoreboard([name for name in measured if name in BUILT_IN])
    for name, figure in measured.items():
        scores = result.details.get(f"{run}/metrics/{name}.rows")
        if name in BUILT_IN or scores is None or figure.value is None or len(scores) != figure.samples:
            continue
        if math.isclose(scores.mean(), figure.value, rel_tol=1e-9):
            scoreboard.metrics[name] = MeanScore(name)
    return scoreboard


def _changed_inputs(old: Report, new: Report) -> Iterator[str]:
    before, after = _hashes(old), _hashes(new)
    if changed := [role for role in before | after if before.get(role) != after.get(role)]:
        yield f"Files that differ: {', '.join(changed)}."
    held = [one for report in (old, new) if report.evidence for one in report.evidence.in_memory]
    if unknown := dict.fromkeys(one.role for one in held if one.sha256 is None):
        yield f"In memory and not hashed, so they may differ: {', '.join(unknown)}."


def _changed_settings(old: Report, new: Report) -> Iterator[str]:
    before, after = dict(_flattened(old.config, "")), dict(_flattened(new.config, ""))
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    for key in changed[:_LISTED_SETTINGS]:
        yield f"{key}: {_shortened(before.get(key))} > {_shortened(after.get(key))}"
    if len(changed) > _LISTED_SETTINGS:
        yield f"{len(changed) - _LISTED_SETTINGS} more settings differ."


def _flattened(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) or (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(inner, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def _shortened(value: Any) -> str:
    if isinstance(value, str):  # a layer's name, or a path, is of use only whole
        return value
    text = "unset" if value is None else json.dumps(value)
    return text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"
