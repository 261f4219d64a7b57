from pathlib import Path
from typing import Annotated

import typer

import quantscope
from quantscope.cli.options import ConfigPath, Output, Overrides, Scheduler, SchemeName
from quantscope.cli.outcome import open_config, print_report_hint, say

_SHOWN_LAYERS = 12


def sensitivity_command(
    path: ConfigPath,
    scheme: SchemeName = None,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Run every layer on every sample.")] = False,
    output: Output = None,
    overrides: Overrides = None,
    scheduler: Scheduler = None,
) -> None:
    """Rank layers by the output error that each causes alone."""
    config, output = open_config(path, overrides, output)
    result = quantscope.sensitivity(
        config, scheme, exhaustive=exhaustive, output=output, progress=True, scheduler=scheduler
    )
    _print(result, output)


def _print(result: "quantscope.Sensitivity", output: Path | None) -> None:
    from quantscope.report.text_table import print_table, terminal
    from quantscope.report.wording import with_module
    from quantscope.results.tuning import SENSITIVITY_FILE

    harmful = [layer for layer in result.layers if layer.status != "exact"]
    rows = [
        [
            with_module(layer.name, layer.module),
            layer.op,
            _decibels(layer.sqnr_db),
            f"{layer.noise_share:.1%}",
            str(layer.samples),
            layer.blame or "",
        ]
        for layer in harmful[:_SHOWN_LAYERS]
    ]
    if rest := harmful[_SHOWN_LAYERS:]:
        rows.append([f"{len(rest)} more", "", "", f"{sum(layer.noise_share for layer in rest):.1%}", "", ""])
    # That the table misses the scheme's real error is said before it.
    leading = int(bool(result.engine and result.engine.differs))
    say(*(f"Warning: {warning}" for warning in result.warnings[:leading]))
    print_table(terminal(), ("layer", "op", "alone, dB", "share", "samples", "blame"), rows, right=(2, 3, 4), names=0)
    own = f"{_decibels(result.engine.sqnr_db)} in {result.engine.name}. Simulated in float: " if result.engine else ""
    typer.echo(
        f"Output SQNR on {result.samples} samples, in dB: {own}{_decibels(result.sqnr_db)} with every layer quantized, "
        f"{_decibels(result.summed_sqnr_db)} from adding up the layers."
    )
    say(*(f"Warning: {warning}" for warning in result.warnings[leading:]))
    if output:
        say(f"Results: {output / SENSITIVITY_FILE}")
        print_report_hint(output)


def _decibels(value: float | None) -> str:
    return "broken" if value is None else f"{value:.1f}"
