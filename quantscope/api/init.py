from pathlib import Path

from quantscope.api.arguments import PathLike
from quantscope.pipeline.starter import write_config, write_example


def init(model: PathLike, *, output: PathLike = ".") -> Path:
    """Write a commented `config.yaml` for a model into the folder `output`, and return its path."""
    return write_config(Path(model).expanduser(), Path(output).expanduser())


def init_example(folder: PathLike) -> Path:
    """Copy the bundled example into `folder`, and return the path of its config."""
    return write_example(Path(folder).expanduser())
