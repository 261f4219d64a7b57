from quantscope.api.arguments import output_folder
from quantscope.api.evaluate import evaluate
from quantscope.cli.options import ConfigPath, Output, Overrides
from quantscope.core.config.root import load_config


def eval_command(path: ConfigPath, output: Output = None, overrides: Overrides = None) -> None:
    """Run every scheme, and compare its layers, outputs and task metrics with fp32."""
    config = load_config(path, overrides or ())
    report = evaluate(config, output=output, progress=True)
    from quantscope.report.terminal import print_summary

    print_summary(report, output_folder(config, output))
