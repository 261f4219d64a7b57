from collections.abc import Sequence

from quantscope.api.arguments import ConfigLike, PathLike, output_folder
from quantscope.core.config.root import load_config
from quantscope.core.results.tuning import Tuning


def tune(
    config_or_path: ConfigLike,
    scheme: str | None = None,
    *,
    output: PathLike | None = None,
    overrides: Sequence[str] = (),
    progress: bool = False,
) -> Tuning:
    """Find the cheapest settings with which a scheme reaches the config's `tune` goal.

    It searches on the calibration data, or on `data.tune`, and never on the evaluation set. A missed goal is no
    error: `met` is false, and the result is the best found. `tuned.yaml` and `tuning.json` are saved in `output`,
    else in the config's own folder.
    """
    config = load_config(config_or_path, overrides)
    from quantscope.pipeline.tune import run_tuning

    return run_tuning(config, scheme, output_folder(config, output), progress)
