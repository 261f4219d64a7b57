from pathlib import Path
from typing import Annotated

import typer

import quantscope
from quantscope.cli.outcome import split_pairs


def diff_command(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The earlier result's folder.", show_default=False)],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The later result's folder.", show_default=False)],
    pair: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Compare these runs, not those of the same name.")
    ] = None,
    max_db: Annotated[float, typer.Option(metavar="DB", help="How far an output's SQNR may fall.")] = 1.0,
    max_drop: Annotated[
        float | None,
        typer.Option(metavar="DROP", help="How far a metric may worsen. Default: as far as chance explains."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Write diff.json and diff.md.")
    ] = None,
) -> None:
    """Show what moved between two results. Exit 1 on a regression."""
    difference = quantscope.diff(
        old, new, pairs=split_pairs(pair, "--pair"), max_db=max_db, max_drop=max_drop, output=output
    )
    from quantscope.report.diff import print_difference

    print_difference(difference)
    if difference.regression:
        raise typer.Exit(1)
