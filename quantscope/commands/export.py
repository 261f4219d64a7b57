"""`quantscope export`: a scheme's plan, in the form that another tool takes."""

from dataclasses import replace
from pathlib import Path

from quantscope.commands.experiment import Experiment, open_experiment
from quantscope.compare.export_check import check_export
from quantscope.config.root import Config
from quantscope.core import InputError
from quantscope.quant import Plan
from quantscope.report.folder import staged
from quantscope.results import Export, ExportFormat
from quantscope.vendors.exporters import ExportRequest, exporters


def run_export(
    config: Config, scheme_name: str | None, to: ExportFormat, native: bool, output: Path, progress: bool
) -> Export:
    with staged(output) as folder:
        assert folder
        experiment = open_experiment(config)
        name, scheme = experiment.scheme_without_passes(scheme_name, "export")
        request = export_request(
            experiment, name, experiment.plan_for_no_engine(name, scheme, progress), native, folder
        )
        plan, loaded = request.plan, experiment.loaded
        if loaded.network.host:  # the fp32 parent need not have the tensors of the cut
            loaded = replace(loaded, network=request.network, reference=None)
        written = exporters()[to](request)
        checked = check_export(loaded, plan, written, folder, experiment.prepared(experiment.splits.eval))
        files = [output / file for file in written.files]
        _refuse_to_replace_inputs([*loaded.files, *experiment.cache_keys.encodings_files(scheme)], files)
    notes, warnings = [*plan.notes, *written.notes, *checked.notes], [*written.warnings, *checked.warnings]
    if loaded.network.host:
        outputs = ", ".join(loaded.network.handed_over)
        notes.append(f"The export ends at the cut, and was checked there. Your code runs what follows {outputs}.")
    return Export(
        format=to,
        scheme=name,
        plan_hash=plan.hash,
        files=files,
        check=checked.runtime,
        tool_check=checked.tool,
        notes=notes,
        warnings=warnings,
    )


def export_request(experiment: Experiment, scheme: str, plan: Plan, native: bool, folder: Path) -> ExportRequest:
    """An export ends at the model's cut."""
    network, settings = experiment.network, experiment.resolve(scheme, experiment.config.schemes[scheme]).settings
    if network.host:
        plan, network = plan.before_cut(), network.before_cut()
    return ExportRequest(plan, settings, experiment.loaded.model, network, len(experiment.calibration), native, folder)


def _refuse_to_replace_inputs(inputs: list[Path], files: list[Path]) -> None:
    for file in files:
        if file.exists() and any(other.exists() and file.samefile(other) for other in inputs):
            raise InputError(f"{file} is an input of this config, and would be replaced. Choose another --output.")
