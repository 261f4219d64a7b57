from collections.abc import Mapping
from pathlib import Path

from quantscope.api.arguments import PathLike
from quantscope.core.results.verification import Verification


def verify(
    folder: PathLike, *, moved: Mapping[str, PathLike] | None = None, output: PathLike | None = None
) -> Verification:
    """Check a result's SHA-256 hashes against the model, data, config and result files as they are now.

    `moved` maps recorded paths, of files or folders, to where they are now. With `output`, `verify.json` goes there.
    """
    from quantscope.pipeline.verify import verify_result

    places = {Path(old).expanduser().absolute(): Path(new).expanduser() for old, new in (moved or {}).items()}
    return verify_result(Path(folder).expanduser(), places, Path(output).expanduser().absolute() if output else None)
