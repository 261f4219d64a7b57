"""`quantscope diff`: what moved between two results."""

import math
from collections.abc import Mapping
from pathlib import Path

from quantscope.commands.origin import ResultOrigin
from quantscope.core import InputError
from quantscope.report.diff import diff_markdown
from quantscope.report.folder import staged
from quantscope.report.regression import Limits
from quantscope.report.result_changes import difference_between
from quantscope.report.save import write_json, write_text
from quantscope.results import Difference, Report


def diff_results(
    first: Path | Report, second: Path | Report, pairs: Mapping[str, str], limits: Limits, output: Path | None
) -> Difference:
    for option, limit in (("--max-db", limits.max_db), ("--max-drop", limits.max_drop)):
        if limit is not None and not 0 <= limit < math.inf:
            raise InputError(f"{option} is {limit}. Give a number of 0 or more.")
    old, new = ResultOrigin.of(first).result, ResultOrigin.of(second).result
    difference = difference_between(old, new, pairs, limits)
    with staged(output) as stage:
        if stage:
            write_json(stage / "diff.json", difference.model_dump(mode="json"))
            write_text(stage / "diff.md", diff_markdown(difference))
    return difference
