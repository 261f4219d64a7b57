"""`quantscope sensitivity`: which layers cause the error at the outputs."""

from pathlib import Path

from quantscope.analysis.sensitivity.ranking import rank_layers
from quantscope.core.config.root import Config
from quantscope.core.results.tuning import SENSITIVITY_FILE, Sensitivity
from quantscope.pipeline.study import open_study
from quantscope.report.folder import staged
from quantscope.report.save import write_json


def run_sensitivity(
    config: Config, scheme_name: str | None, exhaustive: bool, output: Path | None, progress: bool
) -> Sensitivity:
    with staged(output) as folder:
        study = open_study(config)
        name, scheme = study.scheme_without_passes(scheme_name, "sensitivity")
        plan = study.plan_for_no_engine(name, scheme, progress)
        result = rank_layers(name, plan, study.network, study.compared, exhaustive, progress)
        warnings = [*result.warnings, *study.splits.warnings, *study.subject.model.warnings, *plan.notes]
        if study.subject.model.recorded:
            warnings.append(
                "The model is quantized already, so the error of its weights is in the float model too, and is not "
                "counted. To include it, make the fp32 model the config's `model`."
            )
        result = result.model_copy(update={"warnings": warnings})
        if folder:
            write_json(folder / SENSITIVITY_FILE, result.model_dump(mode="json"))
    return result
