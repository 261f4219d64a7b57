"""Runs an exported file as a user would, in onnxruntime with its defaults, beside the simulation."""

from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime as ort

from quantscope.core.errors import EngineError
from quantscope.core.export_result import RuntimeCheck
from quantscope.core.statistics import Powers, left_out
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.pipeline.study import Study
from quantscope.quant.plan import Plan

_CHECKED_SAMPLES = 32
# Two right implementations break ties differently, which moves the SQNR of a few samples this much.
_TOLERATED_DB = 2.0
# Above this, the order of float32 sums decides the figure.
_FLOAT_NOISE_DB = 90.0


def check_in_plain_runtime(study: Study, plan: Plan, path: Path) -> RuntimeCheck:
    samples = study.prepared(study.splits.eval.take(_CHECKED_SAMPLES))
    network = study.network
    names = [name for name in network.graph.outputs if name not in network.data_dependent]
    simulated, plain = ({name: Powers() for name in names} for _ in range(2))
    options = ort.SessionOptions()
    options.log_severity_level = 3
    try:
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        results = [session.run(list(network.graph.outputs), dict(sample.inputs)) for sample in samples]
    except Exception as error:  # onnxruntime's exceptions share no base class
        raise EngineError(f"onnxruntime cannot run the exported model: {error} Please report this.") from error
    del session
    with closing(study.subject.baseline()) as baseline, closing(OnnxRuntimeEngine(plan)) as engine:
        for sample, result in zip(samples, results, strict=True):
            reference, frame = baseline.run(sample, traced=False), engine.run(sample.inputs, traced=False)
            outputs = dict(zip(network.graph.outputs, result, strict=True))
            for name in (name for name in names if reference[name].dtype.kind == "f"):
                excluded = left_out(reference[name], network.mask_levels.get(name))
                simulated[name].update(reference[name], frame.tensors[name].as_operand(), excluded)
                plain[name].update(reference[name], outputs[name], excluded)
    return RuntimeCheck(samples=len(samples), simulated_sqnr_db=_worst(simulated), plain_sqnr_db=_worst(plain))


def matches_analysis(check: RuntimeCheck) -> bool:
    figures = (check.simulated_sqnr_db, check.plain_sqnr_db)
    simulated, plain = (-np.inf if figure is None else min(figure, _FLOAT_NOISE_DB) for figure in figures)
    return simulated == plain or abs(simulated - plain) <= _TOLERATED_DB


def _worst(outputs: dict[str, Powers]) -> float | None:
    figures = [powers.sqnr_db for powers in outputs.values() if powers.signal or np.isnan(powers.noise)]
    return None if None in figures else min((figure for figure in figures if figure is not None), default=None)
