"""Runs an exported file as a user would, in onnxruntime with its defaults, beside the simulation."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import onnxruntime as ort

from quantscope.core.arrays import Array
from quantscope.core.errors import EngineError
from quantscope.core.results.export import RuntimeCheck
from quantscope.core.sample import Sample
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.pipeline.spot_check import CHECKED_SAMPLES, TOLERATED_DB, form_of, lead_db, worst_output_db
from quantscope.pipeline.study import Study
from quantscope.quant.plan import Plan


def check_in_plain_runtime(study: Study, plan: Plan, path: Path) -> RuntimeCheck:
    samples = study.prepared(study.splits.eval.take(CHECKED_SAMPLES))[:]
    # Run first, so that its session is gone before the other two load.
    results = iter(_run_plainly(path, study.network.graph.outputs, samples))
    with closing(OnnxRuntimeEngine(plan)) as engine:
        simulated, plain = worst_output_db(study.subject, samples, [form_of(engine), lambda _: next(results)])
    return RuntimeCheck(samples=len(samples), simulated_sqnr_db=simulated, plain_sqnr_db=plain)


def matches_analysis(check: RuntimeCheck) -> bool:
    return abs(lead_db(check.simulated_sqnr_db, check.plain_sqnr_db)) <= TOLERATED_DB


def _run_plainly(path: Path, outputs: Sequence[str], samples: Sequence[Sample]) -> list[dict[str, Array]]:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    try:
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        results = [session.run(list(outputs), dict(sample.inputs)) for sample in samples]
    except Exception as error:  # onnxruntime's exceptions share no base class
        raise EngineError(f"onnxruntime cannot run the exported model: {error} Please report this.") from error
    return [dict(zip(outputs, result, strict=True)) for result in results]
