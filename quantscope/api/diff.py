from collections.abc import Mapping
from pathlib import Path

from quantscope.api.arguments import PathLike
from quantscope.core.results.difference import Difference


def diff(
    old: PathLike,
    new: PathLike,
    *,
    pairs: Mapping[str, str] | None = None,
    max_db: float = 1.0,
    max_drop: float | None = None,
    output: PathLike | None = None,
) -> Difference:
    """Compare two result folders, run by run. With `output`, `diff.json` and `diff.md` go there.

    Runs are matched by name, or as `pairs` says. An output regresses when its SQNR falls by over `max_db`.
    A metric regresses when its whole interval is worse or, with `max_drop`, when it worsens by more than that.
    """
    from quantscope.analysis.difference import Limits
    from quantscope.pipeline.diff import diff_results

    folder = Path(output).expanduser().absolute() if output else None
    return diff_results(Path(old).expanduser(), Path(new).expanduser(), pairs or {}, Limits(max_db, max_drop), folder)
