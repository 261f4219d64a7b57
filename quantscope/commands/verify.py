"""`quantscope verify`: whether a result, and the files that it was computed from, are as recorded."""

from collections.abc import Mapping
from pathlib import Path

from quantscope.report.folder import staged
from quantscope.report.save import write_json
from quantscope.results import Verification
from quantscope.results.files import result_folder
from quantscope.runtime.in_memory import InMemory
from quantscope.signoff.verify import verify_folder


def verify_result(
    path: Path, moved: Mapping[Path, Path], objects: Mapping[str, InMemory], output: Path | None
) -> Verification:
    verification = verify_folder(result_folder(path), moved, objects)
    with staged(output) as stage:
        if stage:
            write_json(stage / "verify.json", verification.model_dump(mode="json"))
    return verification
