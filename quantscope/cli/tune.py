import shlex
from pathlib import Path

import typer

import quantscope
from quantscope.cli.options import ConfigPath, Output, Overrides, SchemeName
from quantscope.cli.outcome import open_config, print_report_hint, say
from quantscope.core import printable


def tune_command(
    path: ConfigPath, scheme: SchemeName = None, output: Output = None, overrides: Overrides = None
) -> None:
    """Find the cheapest per-layer settings that reach the config's goal. Exits 1 if none do."""
    config, output = open_config(path, overrides, output)
    result = quantscope.tune(config, scheme, output=output, progress=True)
    _print(result, output)
    if result.shortfalls:
        raise typer.Exit(1)


def _print(result: "quantscope.Tuning", output: Path | None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from quantscope.report.wording import tuning_verdict
    from quantscope.results.tuning import TUNED_CONFIG_FILE

    columns = {"sqnr_db": ("SQNR, dB", ".1f")}
    if result.goal.min_channel_sqnr_db is not None:
        columns["worst_channel_sqnr_db"] = ("worst channel", ".1f")
    if result.goal.min_agreement is not None:
        columns["agreement"] = ("agreement", ".3f")
    if result.metric:
        columns["metric"] = (printable(result.metric.name), ".4g")
    if any(step.figures.dead_channels for step in result.curve):
        columns["dead_channels"] = ("dead channels", "d")
    if result.goal.max_weight_bytes is not None:
        columns["weight_bytes"] = ("weight bytes", ",")
    columns["cost"] = ("cost", ".3f")
    table = Table("step of the search", box=box.SIMPLE_HEAD, show_edge=False)
    for heading, _ in columns.values():
        table.add_column(Text(heading), justify="right")
    for step in result.curve:
        figures = ((getattr(step.figures, key), form) for key, (_, form) in columns.items())
        cells = ("-" if value is None else format(value, form) for value, form in figures)
        table.add_row(Text(printable(step.description)), *cells)
    Console(highlight=False).print(table)
    say(result.method, *(f"Warning: {warning}" for warning in result.warnings), tuning_verdict(result))
    if output:
        path, folder = (shlex.quote(str(one)) for one in (output / TUNED_CONFIG_FILE, output))
        say(f"To measure it on the evaluation set: quantscope eval {path} --output {folder}")
        print_report_hint(output)
