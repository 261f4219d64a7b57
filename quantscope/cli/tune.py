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
    """Find the cheapest per-layer settings that reach the config's goal. Exits 1 if it is missed."""
    config, output = open_config(path, overrides, output)
    result = quantscope.tune(config, scheme, output=output, progress=True)
    _print(result, output)
    if result.shortfalls:
        raise typer.Exit(1)


def _print(result: "quantscope.Tuning", output: Path | None) -> None:
    from quantscope.report.text_table import print_table, terminal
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
    header, rows = ["step of the search", *(heading for heading, _ in columns.values())], []
    for step in result.curve:
        figures = ((getattr(step.figures, key), form) for key, (_, form) in columns.items())
        cells = ("-" if value is None else format(value, form) for value, form in figures)
        rows.append([step.description, *cells])
    print_table(terminal(), header, rows, right=range(1, len(header)), names=0)
    say(result.method, *(f"Warning: {warning}" for warning in result.warnings), tuning_verdict(result))
    if output:
        path, folder = (shlex.quote(str(one)) for one in (output / TUNED_CONFIG_FILE, output))
        say(f"To measure it on the evaluation set: quantscope eval {path} --output {folder}")
        print_report_hint(output)
