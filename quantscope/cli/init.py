import shlex
from pathlib import Path
from typing import Annotated

import typer

import quantscope
from quantscope.cli.outcome import say
from quantscope.core import InputError


def init_command(
    model: Annotated[Path | None, typer.Argument(metavar="[MODEL]", show_default=False)] = None,
    example: Annotated[Path | None, typer.Option(metavar="DIR", help="Copy the bundled example there instead.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Where config.yaml goes.")
    ] = None,
) -> None:
    """Write a commented config for a model, or set up the bundled example."""
    if model and not example:
        config, step = quantscope.init(model, output=output or "."), "Point `data.eval` at your samples, then run"
    elif example and not model and output in (None, example):
        config, step = quantscope.init_example(example), "Run"
    else:
        raise InputError("Use either `quantscope init MODEL [--output DIR]` or `quantscope init --example DIR`.")
    say(f"Wrote {config}. {step}: quantscope eval {shlex.quote(str(config))}")
