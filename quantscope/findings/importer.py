"""Tells a fault of TVM's fp32 build from one of quantization."""

from collections.abc import Mapping, Sequence

from quantscope.config.scheme import Scheme
from quantscope.core import Sample, listing
from quantscope.engines.tvm.program import Recipe
from quantscope.engines.tvm.tools.build_check import BuildCheck, describe
from quantscope.model import Network
from quantscope.model.stepping import float_steps
from quantscope.quant import Plan
from quantscope.results import Finding, Run
from quantscope.targets.profile import Target


def with_importer_check(
    runs: Mapping[str, Run], schemes: Mapping[str, Scheme], network: Network, target: Target, samples: Sequence[Sample]
) -> dict[str, Run]:
    """Before an error of a TVM run is put down to quantization, see that TVM computes the model rightly in fp32.

    One run's error calls for the check, and a fault concerns them all, so it is no part of a run's cached result.
    """
    on_tvm = {name: run.findings for name, run in runs.items() if run.engine == "tvm"}
    candidates = [name for name, findings in on_tvm.items() if any(one.severity == "error" for one in findings)]
    if not candidates:
        return dict(runs)
    samples = float_steps(network, samples)
    count = len(samples)
    check = BuildCheck(Plan.in_fp32(network, target))
    result = check.run(Recipe(), samples)
    gaps = result.gaps
    note = f"TVM's fp32 build agrees with onnxruntime on {count} samples, so the importer is not at fault."
    if result.unchecked:
        note = (
            f"TVM's fp32 build agrees with onnxruntime on {count} samples, where it can be checked. "
            f"These layers follow a TopK or read NaN or infinity, and cannot: {listing(result.unchecked, 5)}."
        )

    def checked(name: str, run: Run) -> Run:
        if not gaps and name in candidates:
            return run.model_copy(update={"notes": [*run.notes, note]})
        if not gaps or run.engine != "tvm":
            return run
        message = (
            f"TVM's fp32 build differs from onnxruntime at {gaps[0].layer}, before any quantization: "
            f"{describe(gaps[0])}. This run's figures include that fault. `quantscope bisect` finds its cause."
        )
        fix = None if schemes[name].compile else {"engine": "onnxruntime"}
        finding = Finding(kind="compiler_mismatch", severity="error", layer=gaps[0].layer, message=message, fix=fix)
        return run.model_copy(update={"findings": [finding, *run.findings]})

    return {name: checked(name, run) for name, run in runs.items()}
