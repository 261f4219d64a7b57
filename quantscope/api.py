"""The public functions, one a command. Each imports the heavy libraries only once its arguments are checked."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from quantscope.config.objects import model_of
from quantscope.config.overrides import overridden
from quantscope.config.profiles import check_target
from quantscope.config.root import Config, load_config
from quantscope.core import InputError
from quantscope.results import (
    Bisection,
    Compilation,
    Difference,
    Export,
    ExportFormat,
    Inspection,
    Report,
    Sensitivity,
    Tuning,
    Verification,
)
from quantscope.runtime.hooks import hook_scope
from quantscope.runtime.in_memory import InMemory
from quantscope.runtime.shards import scheduled_by

if TYPE_CHECKING:
    from onnx import ModelProto

PathLike: TypeAlias = str | os.PathLike[str]
ModelLike: TypeAlias = "PathLike | ModelProto"
ConfigLike: TypeAlias = PathLike | Mapping[str, Any] | Config


def output_folder(config: Config, output: PathLike | None) -> Path | None:
    """The argument wins over the config."""
    return config.output if output is None else Path(output).expanduser().absolute()


def _on_cluster(config: Config, scheduler: str | None) -> AbstractContextManager[None]:
    """An object travels only if it has a hash. Code would be looked up again there, and nothing could check it."""
    for key, held in config.objects.items() if scheduler else ():
        if not key.startswith(("traces.", "devices.")) and held.sha256() is None:
            raise InputError(
                f"{key} is {held}, which cannot be hashed, so nothing shows that a cluster's workers get the same. "
                "Put it in a file, as file.py:name, or leave out `scheduler`."
            )
    return scheduled_by(scheduler)


def _path(value: object, argument: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        fix = (
            "Save it with render(report, output=...), and give that folder."
            if isinstance(value, Report)
            else "Save it first."
        )
        raise InputError(f"`{argument}` takes a path here, not a {type(value).__name__}. {fix}")
    return Path(value).expanduser()


@hook_scope()
def evaluate(
    config_or_path: ConfigLike,
    *,
    output: PathLike | None = None,
    overrides: Sequence[str] = (),
    progress: bool = False,
    scheduler: str | None = None,
    resume: bool = False,
) -> Report:
    """Run every scheme, trace and device of a config, and compare it with the fp32 model.

    The result is saved in `output`, else in the config's own. A config built in code that names none saves nothing.
    It may hold objects in place of files: an `onnx.ModelProto` as `model`, arrays or any sequence of samples as
    `data.eval`, and callables as hooks.
    Each override is `dotted.key=value`. `scheduler` is the address of a Dask scheduler to spread the samples over.
    With `resume`, a device is not asked again for the samples that it ran in the last such call.
    Raises `InputError` for bad input and `EngineError` for other failures.
    """
    config = load_config(config_or_path, overrides)
    from quantscope.commands.evaluate import run_evaluation

    config_file = Path(config_or_path) if isinstance(config_or_path, str | os.PathLike) else None
    with _on_cluster(config, scheduler):
        changes = overridden(config_or_path, overrides)
        return run_evaluation(config, output_folder(config, output), progress, config_file, changes, resume)


def compare(
    model: ModelLike,
    trace: PathLike,
    *,
    inputs: PathLike | Any,
    artifacts: PathLike | None = None,
    format: str = "auto",
    target: PathLike = "generic",
    map: PathLike | Mapping[str, str | None] | None = None,
    samples: int | Literal["all"] | None = None,
    output: PathLike | None = None,
    progress: bool = False,
) -> Report:
    """Compare one device trace with the fp32 model, and say whether the device or the quantization is at fault.

    `inputs` holds the trace's samples in order, as the model is fed: a path, arrays or a sequence.
    The run is named `device`.
    `samples` is how many of them are judged layer by layer, if not the default of `compare.samples`.
    Without `output`, nothing is saved. Raises `InputError` for bad input and `EngineError` for other failures.
    """
    paths = {"model": model, "trace": _path(trace, "trace"), "inputs": inputs, "artifacts": artifacts}
    for role, path in {**paths, "map": None if isinstance(map, Mapping) else map}.items():
        if isinstance(path, str | os.PathLike) and not Path(path).expanduser().exists():
            raise InputError(f"{Path(path)} does not exist. Check the path of the {role}.")
    source = {"path": trace, "inputs": inputs, "artifacts": artifacts, "format": format, "map": map or {}}
    config = {"model": model, "target": target, "traces": {"device": source}}
    return evaluate(
        config | ({} if samples is None else {"compare": {"samples": samples}}), output=output, progress=progress
    )


@hook_scope()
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
    from quantscope.commands.sensitivity import run_sensitivity

    with _on_cluster(config, scheduler):
        return run_sensitivity(config, scheme, exhaustive, output_folder(config, output), progress)


@hook_scope()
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
    from quantscope.commands.tune import run_tuning

    return run_tuning(config, scheme, output_folder(config, output), progress)


@hook_scope()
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
    from quantscope.commands.export import run_export

    return run_export(config, scheme, to, native, folder, progress)


@hook_scope()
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
    from quantscope.commands.compile import run_compilation

    return run_compilation(config, scheme, layer, output_folder(config, output), progress)


@hook_scope()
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
    from quantscope.commands.bisect import run_bisection

    return run_bisection(config, scheme, tolerance, output_folder(config, output), progress)


@hook_scope()
def render(
    folder: PathLike | Report,
    *,
    rules: PathLike | None = None,
    overrides: Sequence[str] = (),
    output: PathLike | None = None,
) -> Report:
    """Render a saved result again, in place or into `output`. It needs neither the model nor the data.

    In place of a folder it takes a report, which it saves only with `output`.
    `rules` is a YAML file whose `signoff` section replaces the saved one; a whole config serves.
    Each override is `signoff.dotted.key=value`. With either, the runs are judged again, and the report records that.
    """
    from quantscope.commands.report import render_again
    from quantscope.results.files import result_folder

    source = folder if isinstance(folder, Report) else result_folder(_path(folder, "folder").absolute())
    destination = Path(output).expanduser().absolute() if output else source if isinstance(source, Path) else None
    return render_again(source, Path(rules).expanduser() if rules else None, overrides, destination)


def load_report(folder: PathLike) -> Report:
    """Read a saved result, to show it in a notebook or to ask for its tables and tensors. It writes nothing."""
    from quantscope.commands.origin import ResultOrigin

    return ResultOrigin.of(_path(folder, "folder").absolute()).report()


def diff(
    old: PathLike | Report,
    new: PathLike | Report,
    *,
    pairs: Mapping[str, str] | None = None,
    max_db: float = 1.0,
    max_drop: float | None = None,
    output: PathLike | None = None,
) -> Difference:
    """Compare two reports or result folders, run by run. With `output`, `diff.json` and `diff.md` go there.

    Runs are matched by name, or as `pairs` says. An output regresses when its SQNR falls by over `max_db`.
    A metric regresses when its whole interval is worse or, with `max_drop`, when it worsens by more than that.
    """
    from quantscope.commands.diff import diff_results
    from quantscope.report.regression import Limits

    folder = Path(output).expanduser().absolute() if output else None
    first = old if isinstance(old, Report) else _path(old, "old")
    second = new if isinstance(new, Report) else _path(new, "new")
    return diff_results(first, second, pairs or {}, Limits(max_db, max_drop), folder)


def verify(
    folder: PathLike,
    *,
    moved: Mapping[str, PathLike] | None = None,
    config: ConfigLike | None = None,
    output: PathLike | None = None,
) -> Verification:
    """Check a result's SHA-256 hashes against the model, data, config and result files as they are now.

    `moved` maps recorded paths, of files or folders, to where they are now. With `output`, `verify.json` goes there.
    Inputs that were in memory are `unchecked`, and the result is not `ok`, unless they have a hash and `config` gives
    them again.
    """
    from quantscope.commands.verify import verify_result

    places = {Path(old).expanduser().absolute(): Path(new).expanduser() for old, new in (moved or {}).items()}
    objects = {} if config is None else load_config(config).objects
    return verify_result(
        _path(folder, "folder"), places, objects, Path(output).expanduser().absolute() if output else None
    )


def inspect(
    model: ModelLike,
    target: PathLike,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    values: Mapping[str, float] | None = None,
    cut: Sequence[str] | str = (),
    output: PathLike | None = None,
) -> Inspection:
    """Say where a target runs each layer of a model, on its accelerator or on the CPU, and why. It needs no data.

    `shapes` gives the sizes of inputs that have dynamic axes besides the batch, and `values` the number that an input
    must hold, such as a sample rate. `cut` is as a config's `model.cut`. With `output`, `inspect.json` goes there.
    Under a profile that lists no operators, every placement is `unknown`.
    """
    path = held if isinstance(held := model_of(model, "model"), InMemory) else _path(model, "model")
    if isinstance(path, Path) and not path.exists():
        raise InputError(f"{path} does not exist. Check the path of the model.")
    try:
        check_target(profile := os.fspath(target))
    except ValueError as error:
        raise InputError(f"--target: {error}.") from error
    from quantscope.commands.inspect import run_inspection

    folder = Path(output).expanduser().absolute() if output else None
    names = [cut] if isinstance(cut, str) else list(cut)
    target = str(Path(profile).expanduser())
    return run_inspection(path, target, shapes or {}, values or {}, "auto" if names == ["auto"] else names, folder)


def init(model: PathLike, *, output: PathLike = ".") -> Path:
    """Write a commented `config.yaml` for a model into the folder `output`, and return its path."""
    from quantscope.commands.init import write_config

    return write_config(_path(model, "model"), Path(output).expanduser())


def init_example(folder: PathLike) -> Path:
    """Copy the bundled example into `folder`, and return the path of its config."""
    from quantscope.commands.init import write_example

    return write_example(Path(folder).expanduser())
