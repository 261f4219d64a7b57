"""Quantization-aware accuracy analysis of ONNX models for edge accelerators.

The names in `__all__` are the public API. Every submodule is private.
"""

from quantscope.api.bisect import bisect
from quantscope.api.compare import compare
from quantscope.api.compile import compile
from quantscope.api.diff import diff
from quantscope.api.evaluate import evaluate
from quantscope.api.export import export
from quantscope.api.init import init, init_example
from quantscope.api.report import render
from quantscope.api.sensitivity import sensitivity
from quantscope.api.tune import tune
from quantscope.api.verify import verify
from quantscope.core.comparison_results import Difference
from quantscope.core.compile_results import Bisection, Compilation
from quantscope.core.config.root import Config, load_config
from quantscope.core.errors import EngineError, InputError, QuantscopeError
from quantscope.core.export_result import Export
from quantscope.core.metric_result import MetricResult
from quantscope.core.results import Finding, Report, Row, Run
from quantscope.core.sample import Sample
from quantscope.core.tuning_results import Sensitivity, Tuning
from quantscope.core.verification import Verification

__all__ = [
    "Bisection",
    "Compilation",
    "Config",
    "Difference",
    "EngineError",
    "Export",
    "Finding",
    "InputError",
    "MetricResult",
    "QuantscopeError",
    "Report",
    "Row",
    "Run",
    "Sample",
    "Sensitivity",
    "Tuning",
    "Verification",
    "bisect",
    "compare",
    "compile",
    "diff",
    "evaluate",
    "export",
    "init",
    "init_example",
    "load_config",
    "render",
    "sensitivity",
    "tune",
    "verify",
]
