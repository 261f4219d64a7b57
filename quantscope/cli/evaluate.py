from quantscope.api.arguments import output_folder
from quantscope.api.evaluate import evaluate
from quantscope.cli.options import ConfigPath, Output, Overrides, Scheduler
from quantscope.cli.outcome import finish
from quantscope.core.config.root import load_config


def eval_command(
    path: ConfigPath, output: Output = None, overrides: Overrides = None, scheduler: Scheduler = None
) -> None:
    """Compare every scheme and trace with fp32. With sign-off rules, exit 0 for pass, 1 fail, 3 inconclusive."""
    folder = output_folder(load_config(path, overrides or ()), output)
    finish(evaluate(path, output=folder, overrides=overrides or (), progress=True, scheduler=scheduler), folder)
