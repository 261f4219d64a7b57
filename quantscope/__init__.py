"""Quantization-aware accuracy analysis of ONNX models for edge accelerators.

The names in `__all__` are the public API. Every submodule is private.
"""

from quantscope.api.evaluate import evaluate
from quantscope.api.init import init, init_example
from quantscope.core.config.root import Config, load_config
from quantscope.core.errors import EngineError, InputError, QuantscopeError
from quantscope.core.metric_result import MetricResult
from quantscope.core.results import Finding, Report, Row, Run
from quantscope.core.sample import Sample

__all__ = [
    "Config",
    "EngineError",
    "Finding",
    "InputError",
    "MetricResult",
    "QuantscopeError",
    "Report",
    "Row",
    "Run",
    "Sample",
    "evaluate",
    "init",
    "init_example",
    "load_config",
]
