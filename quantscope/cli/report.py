from pathlib import Path
from typing import Annotated

import typer

import quantscope
from quantscope.cli.outcome import ResultFolder, finish


def report_command(
    folder: ResultFolder,
    rules: Annotated[
        Path | None,
        typer.Option("--rules", "--config", metavar="FILE", help="Judge by the `signoff` section of this YAML file."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a rule: signoff.rules.0.max_drop=0.02."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Write there, and leave DIR as it is.")
    ] = None,
) -> None:
    """Render a saved result again, or judge it by new rules, without running the model. Exits as eval does."""
    report = quantscope.render(folder, rules=rules, overrides=overrides or (), output=output)
    finish(report, (output or (folder.parent if folder.is_file() else folder)).expanduser().absolute())
