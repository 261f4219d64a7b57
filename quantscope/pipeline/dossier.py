"""What frames an evaluation: rules are checked and inputs hashed before it, and it is judged and saved after."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from quantscope.core.arrays import Array
from quantscope.core.outline import LayerNames, Outline
from quantscope.core.results.report import Report
from quantscope.core.results.signoff import Digest, Evidence, TargetFacts
from quantscope.data import Dataset
from quantscope.metrics import Scoreboard
from quantscope.metrics.signoff.paired import Paired, limited_to
from quantscope.metrics.signoff.shifts import find_shifts
from quantscope.metrics.signoff.verdict import check_signoff, judge
from quantscope.model.network import Network
from quantscope.pipeline.evidence import hash_inputs, with_indirect_inputs
from quantscope.pipeline.flips import describe_shifts
from quantscope.pipeline.study import Study
from quantscope.quant.settings import names_of
from quantscope.report.checksums import Checksums, hash_config_file, values_sha256
from quantscope.report.result import ENCODINGS_FILE, Result
from quantscope.report.save import RunLog, write_result


@dataclass(frozen=True, eq=False)
class Dossier:
    study: Study
    scoreboard: Scoreboard
    outline: Outline
    inputs: list[Digest]
    checksums: Checksums
    output: Path | None

    def conclude(
        self, report: Report, details: Mapping[str, Array], datasets: Mapping[str, Dataset], encodings: str | None
    ) -> Result:
        """Add evidence, shifts and verdicts. `datasets` are what each run was scored on, by the run's name.

        `encodings` is the text of `encodings.json`.
        """
        config = self.study.config
        details = {**details, **self.outline.to_arrays()}
        runs = dict(report.runs)
        for name, dataset in datasets.items():
            scoreboard = limited_to(self.scoreboard, runs[name].metrics)
            paired = Paired.from_details(details, name, scoreboard)
            samples = details[f"{name}/samples" if f"{name}/samples" in details else "samples"] if paired else None
            if paired and samples is not None and (shifts := find_shifts(scoreboard, paired, samples.tolist())):
                shifts, pictures = describe_shifts(shifts, dataset, config.thumbnails)
                runs[name] = runs[name].model_copy(update={"shifts": shifts})
                details |= {f"{name}/thumbnails/{index}": picture for index, picture in pictures.items()}
        evidence = Evidence(
            inputs=self.inputs,
            config_sha256=values_sha256(report.config),
            encodings_sha256=None if encodings is None else hashlib.sha256(encodings.encode()).hexdigest(),
        )
        target = TargetFacts(**self.study.target.model_dump(include=set(TargetFacts.model_fields)))
        report = report.model_copy(update={"runs": runs, "evidence": evidence, "target": target})
        if config.signoff:
            report = judge(report, details, config.signoff, self.scoreboard, config.seed)
        return Result(report, details, with_indirect_inputs(self.checksums, self.study, self.inputs))

    def save(self, stage: Path, result: Result, encodings: str | None, log: RunLog) -> None:
        if encodings is not None:
            (stage / ENCODINGS_FILE).write_bytes(encodings.encode())
        log.lap("judge")
        write_result(stage, replace(result, facts=log.facts()).with_studies(self.output or stage))


def open_dossier(study: Study, scoreboard: Scoreboard, output: Path | None, config_file: Path | None) -> Dossier:
    """Inputs are hashed now, so that a file that is replaced during a long run is not vouched for."""
    config, outline = study.config, _outline(study.network)
    if config.signoff:
        check_signoff(config.signoff, [*config.schemes, *config.traces], outline, scoreboard)
    inputs, checksums = hash_inputs(study, output)
    if config_file:
        checksums = checksums.model_copy(update={"config_file": hash_config_file(config_file)})
    return Dossier(study, scoreboard, outline, inputs, checksums, output)


def _outline(network: Network) -> Outline:
    layers = [
        LayerNames(
            name=layer.name,
            tensors=list(layer.outputs),
            inner=network.inner_tensors(layer),
            names=list(dict.fromkeys(names_of(layer, network))),
        )
        for layer in network.layers
    ]
    return Outline(layers=layers, outputs=list(network.graph.outputs))
