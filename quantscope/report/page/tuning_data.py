"""What the page shows of a search: its curve, and the layers that it changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from quantscope.core.name_index import NameIndex
from quantscope.report.result import SavedResult
from quantscope.results import Tuning
from quantscope.signoff.outline import Outline


@dataclass(frozen=True)
class ChangedLayer:
    """The settings that the steps of these numbers gave a layer. Without `op`, `name` is what a rule selects by."""

    name: str
    op: str | None
    settings: dict[str, Any] = field(default_factory=dict)
    steps: set[int] = field(default_factory=set)


def tuning_curve(tuning: Tuning) -> dict[str, Any]:
    """In the figure that the goal is about."""
    goal = tuning.goal
    by_channel = goal.min_sqnr_db is None and goal.min_channel_sqnr_db is not None
    key = "worst_channel_sqnr_db" if by_channel else "sqnr_db"
    return {
        "figure": "Worst channel's SQNR" if by_channel else "Output SQNR",
        "goal": goal.min_channel_sqnr_db if by_channel else goal.min_sqnr_db,
        "curve": [[step.figures.cost, getattr(step.figures, key), step.description] for step in tuning.curve],
    }


def changed_layers(result: SavedResult, tuning: Tuning) -> list[ChangedLayer]:
    """In execution order, after what was set for the whole scheme. The scheme's own rules are no change."""
    whole, rules = ChangedLayer("All layers", None), list[tuple[int, Mapping[str, Any]]]()
    for number, step in enumerate(tuning.curve):
        if step.kind == "rules":
            rules.clear()
        rules += [(number, rule) for rule in step.settings.get("layers", ())]
        if settings := {key: value for key, value in step.settings.items() if key != "layers"}:
            whole.settings.update(settings)
            whole.steps.add(number)
    ops = {row.name: row.op for run in result.report.runs.values() if run.source == "scheme" for row in run.layers}
    outlined = {one.name: one.names for one in Outline.from_arrays(result.details).layers} if result.details else {}
    layers = [ChangedLayer(name, op) for name, op in ops.items()]
    index = NameIndex([one.name, *outlined.get(one.name, ())] for one in layers)
    unplaced: list[ChangedLayer] = []
    for number, rule in rules:
        match, op = rule.get("match"), rule.get("op")
        named = layers if match is None else [layers[place] for place in index.named(match) or index.matching(match)]
        selected = [one for one in [one for one in named if one.name == match] or named if op in (None, one.op)]
        if not selected:
            unplaced += (selected := [ChangedLayer(" ".join(filter(None, (match, op))), None)])
        for layer in selected:
            layer.settings.update({key: value for key, value in rule.items() if key not in ("match", "op")})
            layer.steps.add(number)
    return [one for one in (whole, *layers, *unplaced) if one.steps]
