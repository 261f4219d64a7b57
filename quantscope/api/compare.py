from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from quantscope.api.arguments import PathLike
from quantscope.api.evaluate import evaluate
from quantscope.core.errors import InputError
from quantscope.core.results.report import Report

RUN_NAME = "device"


def compare(
    model: PathLike,
    trace: PathLike,
    *,
    inputs: PathLike,
    artifacts: PathLike | None = None,
    format: str = "auto",
    target: str = "generic",
    map: PathLike | Mapping[str, str | None] | None = None,
    samples: int | Literal["all"] | None = None,
    output: PathLike | None = None,
    progress: bool = False,
) -> Report:
    """Compare one device trace with the fp32 model, and say whether the device or the quantization is at fault.

    `inputs` holds the trace's samples in order, as the model is fed. The run is named `device`.
    `samples` is how many of them are judged layer by layer, if not the default of `compare.samples`.
    Without `output`, nothing is saved. Raises `InputError` for bad input and `EngineError` for other failures.
    """
    paths = {"model": model, "trace": trace, "inputs": inputs, "artifacts": artifacts}
    for role, path in {**paths, "map": None if isinstance(map, Mapping) else map}.items():
        if path is not None and not Path(path).expanduser().exists():
            raise InputError(f"{path} does not exist. Check the path of the {role}.")
    source = {"path": trace, "inputs": inputs, "artifacts": artifacts, "format": format, "map": map or {}}
    config = {"model": model, "target": target, "traces": {RUN_NAME: source}}
    return evaluate(
        config | ({} if samples is None else {"compare": {"samples": samples}}), output=output, progress=progress
    )
