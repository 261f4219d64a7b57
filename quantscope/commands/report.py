"""`quantscope report`: render a saved result again, under new rules if there are any."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quantscope.commands.origin import ResultOrigin
from quantscope.core import InputError
from quantscope.report.folder import staged
from quantscope.report.save import write_json, write_result
from quantscope.results import Report
from quantscope.results.files import DETAILS_FILE, ENCODINGS_FILE
from quantscope.results.tuning import SENSITIVITY_FILE, TUNING_FILE
from quantscope.signoff.new_rules import read_rules, with_rules


def render_again(source: Path | Report, rules: Path | None, overrides: Sequence[str], output: Path | None) -> Report:
    with staged(output) as stage:
        origin = ResultOrigin.of(source)
        result = origin.result
        if rules or overrides:
            if not result.details:
                details = source / DETAILS_FILE if isinstance(source, Path) else DETAILS_FILE
                raise InputError(f"New rules need {details}, which is missing. Run eval again.")
            signoff = read_rules(result.report, rules, overrides)
            imported = result.checksums.read_by_hooks() if result.checksums else {}
            result = replace(result, report=with_rules(result.report, result.details, signoff, imported))
        if rules and result.checksums:
            result = replace(result, checksums=result.checksums.following(rules))
        if stage and output:
            write_result(stage, result)
            if isinstance(source, Report):
                _write_side_files(stage, origin)
            elif output.resolve() != source.resolve():
                for name in (ENCODINGS_FILE, SENSITIVITY_FILE, TUNING_FILE):
                    if (source / name).is_file():
                        shutil.copyfile(source / name, stage / name)
    return ResultOrigin(result, origin.encodings, origin.config).report()


def _write_side_files(folder: Path, origin: ResultOrigin) -> None:
    if origin.encodings is not None:
        (folder / ENCODINGS_FILE).write_bytes(origin.encodings)
    for name, record in ((SENSITIVITY_FILE, origin.result.sensitivity), (TUNING_FILE, origin.result.tuning)):
        if record:
            write_json(folder / name, record.model_dump(mode="json"))
