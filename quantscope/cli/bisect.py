from pathlib import Path
from typing import Annotated

import typer

import quantscope
from quantscope.cli.options import ConfigPath, Output, Overrides, SchemeName
from quantscope.cli.outcome import open_config, say

_SHOWN_LINES = 30


def bisect_command(
    path: ConfigPath,
    scheme: SchemeName = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION", help="How far a value may move. By default 1e-4, and integer layers not at all."
        ),
    ] = None,
    output: Output = None,
    overrides: Overrides = None,
) -> None:
    """Find the first TVM pass that changes the results, and the first layer that it changes."""
    config, output = open_config(path, overrides, output)
    _print(quantscope.bisect(config, scheme, tolerance=tolerance, output=output, progress=True), output)


def _print(result: "quantscope.Bisection", output: Path | None) -> None:
    from quantscope.core.powers import EXACT_DB
    from quantscope.results.compilation import BISECT_FILE

    lines = [f"{'moved' if trial.moved else 'ok':5}  {trial.build}" for trial in result.trials]
    lines += ["", result.message]
    if len(result.layers) > 1:
        lines.append(f"{len(result.layers) - 1} more layer(s) move too, each judged on its own inputs.")
    for change in result.outputs:
        if change.sqnr_db == EXACT_DB:
            lines.append(f"Output {change.name} did not change on the samples that show this.")
        elif change.sqnr_db is None:
            lines.append(f"Output {change.name} has no SQNR: it is no longer finite, or held only zeros and masks.")
        else:
            lines.append(f"Output {change.name} is {change.sqnr_db:.1f} dB from what it was before that step.")
    if diff := (result.diff or "").splitlines():
        lines += ["", *diff[:_SHOWN_LINES]]
        if len(diff) > _SHOWN_LINES:
            lines.append(f"... {len(diff) - _SHOWN_LINES} more lines in {BISECT_FILE}")
    lines += result.notes
    if output:
        lines.append(f"Results: {output / BISECT_FILE}")
    say(*lines)
