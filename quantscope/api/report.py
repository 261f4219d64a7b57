from collections.abc import Sequence
from pathlib import Path

from quantscope.api.arguments import PathLike
from quantscope.core.results.report import Report


def render(
    folder: PathLike, *, rules: PathLike | None = None, overrides: Sequence[str] = (), output: PathLike | None = None
) -> Report:
    """Render a saved result again, in place or into `output`. It needs neither the model nor the data.

    `rules` is a YAML file whose `signoff` section replaces the saved one; a whole config serves.
    Each override is `signoff.dotted.key=value`. With either, the runs are judged again.
    """
    from quantscope.pipeline.report import render_again
    from quantscope.report.result import result_folder

    source = result_folder(Path(folder).expanduser().absolute())
    destination = Path(output).expanduser().absolute() if output else source
    return render_again(source, Path(rules).expanduser() if rules else None, overrides, destination)
