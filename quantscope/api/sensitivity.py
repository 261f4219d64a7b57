from collections.abc import Sequence

from quantscope.api.arguments import ConfigLike, PathLike, output_folder
from quantscope.core.config.root import load_config
from quantscope.core.results.tuning import Sensitivity
from quantscope.core.shards import scheduled_by


def sensitivity(
    config_or_path: ConfigLike,
    scheme: str | None = None,
    *,
    exhaustive: bool = False,
    output: PathLike | None = None,
    overrides: Sequence[str] = (),
    progress: bool = False,
    scheduler: str | None = None,
) -> Sensitivity:
    """Rank a scheme's layers by the error that each causes at the model's outputs when it alone is quantized.

    It runs on the first `compare.samples` evaluation samples. Unless `exhaustive`, a layer stops early once it is
    clearly harmless. The result is saved as `sensitivity.json` in `output`, else in the config's own folder.
    `scheduler` is the address of a Dask scheduler to spread the samples over.
    """
    config = load_config(config_or_path, overrides)
    from quantscope.pipeline.sensitivity import run_sensitivity

    with scheduled_by(scheduler):
        return run_sensitivity(config, scheme, exhaustive, output_folder(config, output), progress)
