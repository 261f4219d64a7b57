"""A difference between two results, for the terminal and for a pull request."""

from quantscope.report.plain_text import markdown_table, markdown_text
from quantscope.report.text_table import plain, print_table, terminal
from quantscope.results.difference import Change, Difference

_HEADER = ("", "run", "what", "old", "new", "change")
_LISTED_LAYERS = 8


def print_difference(difference: Difference) -> None:
    console = terminal()
    for line in difference.context:
        console.print(plain(line))
    if shown := _shown(difference):
        rows = ([plain(cell, "red" if change.regression else "") for cell in _cells(change)] for change in shown)
        print_table(console, _HEADER, rows, names=_HEADER.index("what"))
    console.print(plain(_outcome(difference), "bold"))


def diff_markdown(difference: Difference) -> str:
    parts = [f"## quantscope diff: {'regression' if difference.regression else 'no regression'}", _outcome(difference)]
    if shown := _shown(difference):
        parts.append(markdown_table(_HEADER, map(_cells, shown)))
    if difference.context:
        parts.append("\n".join(f"- {markdown_text(line)}" for line in difference.context))
    return "\n\n".join(parts) + "\n"


def _shown(difference: Difference) -> list[Change]:
    """All but the layers, and of those the first that broke, then the ones that moved most."""
    layers = [change for change in difference.changes if change.kind == "layer"]
    layers.sort(key=lambda change: (not change.regression, change.delta is not None, -abs(change.delta or 0)))
    return [change for change in difference.changes if change.kind != "layer"] + layers[:_LISTED_LAYERS]


def _cells(change: Change) -> tuple[str, ...]:
    digits = {"metric": 4, "cost": 3}.get(change.kind, 1)
    delta = "" if change.delta is None else f"{change.delta:+.{digits}f}"
    if change.delta_ci:
        delta += f" [{change.delta_ci[0]:+.4f}, {change.delta_ci[1]:+.4f}]"
    mark = "worse" if change.regression else ""
    return mark, change.run, f"{change.kind} {change.subject}", change.old, change.new, delta


def _outcome(difference: Difference) -> str:
    if not difference.changes:
        return "No figure moved."
    regressions = sum(change.regression for change in difference.changes)
    unlisted = len(difference.changes) - len(_shown(difference))
    rest = f" {unlisted} more layer(s) moved, and are not listed." if unlisted else ""
    return (f"{regressions} regression(s)." if regressions else "No regression.") + rest
