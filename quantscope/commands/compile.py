"""`quantscope compile`: the IR after each pass, and the ONNX nodes behind each kernel."""

import json
from collections.abc import Sequence
from pathlib import Path

from quantscope.commands.experiment import Experiment, open_experiment
from quantscope.config.compile import Compile
from quantscope.config.root import Config
from quantscope.core import InputError
from quantscope.engines.tvm.child import shared_child
from quantscope.engines.tvm.program import Program, Snapshots, Toolchain
from quantscope.engines.tvm.tools.builds import build_notes, removed_layers, with_nodes
from quantscope.quant import Plan
from quantscope.quant.selection import find_layer
from quantscope.report.folder import staged
from quantscope.report.save import write_csv, write_json, write_text
from quantscope.results.compilation import INDEX_FILE, IR_FOLDER, KERNELS_FILE, Compilation, Kernel


def run_compilation(
    config: Config, scheme_name: str | None, layer: str | None, output: Path | None, progress: bool
) -> Compilation:
    if output:
        _refuse_foreign(output / IR_FOLDER)
    with staged(output, [IR_FOLDER]) as folder:
        experiment = open_experiment(config)
        layer = None if layer is None else find_layer(layer, experiment.network)
        name, options, plan = plan_for_tvm(experiment, scheme_name, progress)
        first = experiment.network.state.first(experiment.prepared(experiment.splits.eval)[0])
        shapes = first.shapes
        setting = Program.of(plan), shapes, options, Toolchain.from_environment()
        taken: Snapshots = shared_child().call("tools.snapshots.take", *setting, layer, options=options)
        result = Compilation(
            scheme=name,
            plan_hash=plan.hash,
            layer=layer,
            input_shapes={key: list(shape) for key, shape in shapes.items()},
            passes=taken.steps,
            kernels=with_nodes(taken.kernels, plan.network),
            removed_layers=[one for one in removed_layers(taken.summary, plan.network) if layer in (None, one.name)],
            notes=list(build_notes(taken.summary)),
        )
        if folder:
            (folder / IR_FOLDER).mkdir()
            for file, text in taken.files.items():
                write_text(folder / IR_FOLDER / file, text)
            write_json(folder / IR_FOLDER / INDEX_FILE, result.model_dump(mode="json"))
            _write_kernels(folder / IR_FOLDER / KERNELS_FILE, result.kernels)
    return result


def plan_for_tvm(experiment: Experiment, scheme_name: str | None, progress: bool) -> tuple[str, Compile, Plan]:
    """The scheme is built by TVM, whichever engine `eval` would give it."""
    name, scheme = experiment.scheme(scheme_name)
    plan = experiment.plans({name: scheme.model_copy(update={"engine": "tvm"})}, progress)[name]
    return name, scheme.compile or Compile(), plan


def _write_kernels(path: Path, kernels: Sequence[Kernel]) -> None:
    write_csv(path, ["kernel", "purpose", "layers", "nodes"], (kernel.model_dump().values() for kernel in kernels))


def _refuse_foreign(folder: Path) -> None:
    """The folder is replaced whole, so it may hold only what an earlier run wrote."""
    if not folder.exists():
        return
    try:
        index = json.loads((folder / INDEX_FILE).read_bytes())
        ours = {INDEX_FILE, KERNELS_FILE, *(step[key] for step in index["passes"] for key in ("file", "diff"))}
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    paths = sorted(folder.iterdir()) if folder.is_dir() else [folder]
    if foreign := [path for path in paths if path.name not in ours and path.name != ".DS_Store"]:
        raise InputError(
            f"{folder} would be replaced, but quantscope did not write {foreign[0].name}. "
            "Move it, or choose another --output."
        )
