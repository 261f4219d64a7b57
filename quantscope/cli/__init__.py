"""The `quantscope` command: one module a subcommand, and one place that turns failures into exit codes.

Every subcommand is imported for `--help`, so each reaches its work through `quantscope`'s lazy names, or imports it
when called.
"""

import faulthandler
import os
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from quantscope.cli.bisect import bisect_command
from quantscope.cli.compare import compare_command
from quantscope.cli.compile import compile_command
from quantscope.cli.diff import diff_command
from quantscope.cli.evaluate import eval_command
from quantscope.cli.export import export_command
from quantscope.cli.init import init_command
from quantscope.cli.inspect import inspect_command
from quantscope.cli.process import Stopped, continue_in_watched_child, outliving_its_reader, unwind_on_signals
from quantscope.cli.report import report_command
from quantscope.cli.sensitivity import sensitivity_command
from quantscope.cli.tune import tune_command
from quantscope.cli.verify import verify_command
from quantscope.core import EngineError, QuantscopeError, printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_COMMANDS: dict[str, Callable[..., None]] = {
    "init": init_command,
    "inspect": inspect_command,
    "eval": eval_command,
    "sensitivity": sensitivity_command,
    "tune": tune_command,
    "export": export_command,
    "compare": compare_command,
    "report": report_command,
    "diff": diff_command,
    "verify": verify_command,
    "compile": compile_command,
    "bisect": bisect_command,
}
for _name, _command in _COMMANDS.items():
    # Click would cut a summary that it derives itself.
    app.command(_name, short_help=f"{str(_command.__doc__).partition('. ')[0].removesuffix('.')}.")(_command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"quantscope {version('quantscope')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Measure what quantization does to an ONNX or .tflite model, before it goes on a device."""


def program() -> None:
    """The command as a process of its own, whose streams and signals are ours."""
    sys.stdout, sys.stderr = map(outliving_its_reader, (sys.stdout, sys.stderr))
    main(watched=hasattr(os, "fork"))


def main(watched: bool = False) -> None:
    unwind_on_signals()
    try:
        if watched and os.environ.get("QUANTSCOPE_DEBUG"):  # one process, for debuggers and profilers
            faulthandler.enable()
        elif watched:
            continue_in_watched_child()
        app(prog_name="quantscope")
    except Stopped as stop:
        sys.exit(*stop.args)
    except Exception as error:
        if os.environ.get("QUANTSCOPE_DEBUG"):
            raise
        if isinstance(error, QuantscopeError):
            _fail(str(error), error.exit_code)
        _fail(
            f"internal failure ({type(error).__name__}: {error}). "
            "Please report it, with what QUANTSCOPE_DEBUG=1 prints for the same command.",
            EngineError.exit_code,
        )


def _fail(message: str, code: int) -> NoReturn:
    typer.echo("\n".join(map(printable, f"error: {message}".split("\n"))), err=True)
    sys.exit(code)
