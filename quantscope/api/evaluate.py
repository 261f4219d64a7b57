from collections.abc import Sequence
from pathlib import Path

from quantscope.api.arguments import ConfigLike, PathLike, output_folder
from quantscope.core.config.root import load_config
from quantscope.core.results.report import Report
from quantscope.core.shards import scheduled_by


def evaluate(
    config_or_path: ConfigLike,
    *,
    output: PathLike | None = None,
    overrides: Sequence[str] = (),
    progress: bool = False,
    scheduler: str | None = None,
) -> Report:
    """Run every scheme of a config, and compare it with the fp32 model.

    The result is saved in `output`, else in the config's own. A config built in code that names none saves nothing.
    Each override is `dotted.key=value`. `scheduler` is the address of a Dask scheduler to spread the samples over.
    Raises `InputError` for bad input and `EngineError` for other failures.
    """
    config = load_config(config_or_path, overrides)
    from quantscope.pipeline.evaluate import run_evaluation

    config_file = Path(config_or_path) if isinstance(config_or_path, str | Path) else None
    with scheduled_by(scheduler):
        return run_evaluation(config, output_folder(config, output), progress, config_file)
