from collections.abc import Sequence
from typing import get_args

from quantscope.api.arguments import ConfigLike, PathLike, output_folder
from quantscope.core.config.root import load_config
from quantscope.core.errors import InputError
from quantscope.core.results.export import Export, ExportFormat


def export(
    config_or_path: ConfigLike,
    scheme: str | None = None,
    *,
    to: ExportFormat = "qdq",
    native: bool = False,
    output: PathLike | None = None,
    overrides: Sequence[str] = (),
    progress: bool = False,
) -> Export:
    """Write a scheme as a QDQ model, as AIMET encodings, or as TIDL compile options, with the plan that `eval` runs.

    A QDQ model is written so that onnxruntime's default optimizations keep its results: 8-bit codes are uint8, for
    one. With `native` it has the target's own types and nothing added, for other tools.
    The files go in `output`, else in the config's own folder.
    """
    if to not in get_args(ExportFormat):
        raise InputError(f"There is no export format {to!r}. Use one of {', '.join(get_args(ExportFormat))}.")
    if native and to != "qdq":
        raise InputError(f"--native applies to a QDQ model, not to {to}. Remove it.")
    config = load_config(config_or_path, overrides)
    if (folder := output_folder(config, output)) is None:
        raise InputError("`export` writes files, and the config names no folder. Pass `output`.")
    from quantscope.pipeline.export import run_export

    return run_export(config, scheme, to, native, folder, progress)
