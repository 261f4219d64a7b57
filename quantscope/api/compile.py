from collections.abc import Sequence

from quantscope.api.arguments import ConfigLike, PathLike, output_folder
from quantscope.core.config.root import load_config
from quantscope.core.results.compilation import Compilation


def compile(
    config_or_path: ConfigLike,
    scheme: str | None = None,
    *,
    layer: str | None = None,
    output: PathLike | None = None,
    overrides: Sequence[str] = (),
    progress: bool = False,
) -> Compilation:
    """Build a scheme with TVM one pass at a time, at the first evaluation sample's shapes.

    The IR after each pass that changed it, the diffs, an index and a table of kernels are saved under `ir/` in
    `output`, else in the config's own folder. `layer`, the name of a layer, a node or a tensor, narrows all of them.
    """
    config = load_config(config_or_path, overrides)
    from quantscope.pipeline.compile import run_compilation

    return run_compilation(config, scheme, layer, output_folder(config, output), progress)
