from typing import Annotated

import typer

import quantscope
from quantscope.cli.options import ConfigPath, Output, Overrides, Scheduler
from quantscope.cli.outcome import finish, open_config


def eval_command(
    path: ConfigPath,
    output: Output = None,
    overrides: Overrides = None,
    scheduler: Scheduler = None,
    resume: Annotated[bool, typer.Option("--resume", help="Reuse what the devices answered in the last run.")] = False,
) -> None:
    """Compare every run with fp32. With sign-off rules, exit 0 for pass, 1 fail, 3 inconclusive."""
    _, folder = open_config(path, overrides, output)
    report = quantscope.evaluate(
        path, output=folder, overrides=overrides or (), progress=True, scheduler=scheduler, resume=resume
    )
    finish(report, folder)
