"""`quantscope bisect`: the first pass that changes a scheme's results, and the first layer that it changes."""

from pathlib import Path

from quantscope.commands.compile import plan_for_tvm
from quantscope.commands.experiment import open_experiment
from quantscope.config.root import Config
from quantscope.engines.tvm.tools.bisection import bisect_passes
from quantscope.model.stepping import float_steps
from quantscope.quant import Plan
from quantscope.report.folder import staged
from quantscope.report.save import write_json
from quantscope.results.compilation import BISECT_FILE, Bisection


def run_bisection(
    config: Config, scheme_name: str | None, tolerance: float | None, output: Path | None, progress: bool
) -> Bisection:
    with staged(output) as folder:
        experiment = open_experiment(config)
        name, options, plan = plan_for_tvm(experiment, scheme_name, progress)
        fp32 = Plan.in_fp32(experiment.network, experiment.target)
        result = bisect_passes(
            name, plan, fp32, options, float_steps(experiment.network, experiment.compared), tolerance, progress
        )
        if folder:
            write_json(folder / BISECT_FILE, result.model_dump(mode="json"))
    return result
