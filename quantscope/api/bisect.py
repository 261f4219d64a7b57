from collections.abc import Sequence

from quantscope.api.arguments import ConfigLike, PathLike, output_folder
from quantscope.core.config.root import load_config
from quantscope.core.errors import InputError
from quantscope.core.results.compilation import Bisection


def bisect(
    config_or_path: ConfigLike,
    scheme: str | None = None,
    *,
    tolerance: float | None = None,
    output: PathLike | None = None,
    overrides: Sequence[str] = (),
    progress: bool = False,
) -> Bisection:
    """Find the first TVM pass that changes a scheme's results, and the first layer that it changes.

    It runs on the first `compare.samples` evaluation samples. `tolerance` is relative. Without it, integer layers must
    be exact and others within 1e-4. The result is saved as `bisect.json` in `output`, else in the config's own folder.
    """
    if tolerance is not None and not 0 < tolerance < 1:
        raise InputError(f"The tolerance is {tolerance}. Give a fraction above 0 and below 1, such as 0.01.")
    config = load_config(config_or_path, overrides)
    from quantscope.pipeline.bisect import run_bisection

    return run_bisection(config, scheme, tolerance, output_folder(config, output), progress)
