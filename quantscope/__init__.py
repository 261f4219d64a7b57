"""Quantization-aware accuracy analysis of ONNX models for edge accelerators.

The names in `__all__` are the public API. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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
    from quantscope.core.config.root import Config, load_config
    from quantscope.core.errors import EngineError, InputError, QuantscopeError
    from quantscope.core.results.compilation import Bisection, Compilation
    from quantscope.core.results.difference import Difference
    from quantscope.core.results.export import Export
    from quantscope.core.results.metric import MetricResult
    from quantscope.core.results.report import Finding, Report, Row, Run
    from quantscope.core.results.tuning import Sensitivity, Tuning
    from quantscope.core.results.verification import Verification
    from quantscope.core.sample import Sample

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

# Each name is imported on first use, so that `--help` and a config error wait for no numerical library.
_MODULES = {
    "api.bisect": ["bisect"],
    "api.compare": ["compare"],
    "api.compile": ["compile"],
    "api.diff": ["diff"],
    "api.evaluate": ["evaluate"],
    "api.export": ["export"],
    "api.init": ["init", "init_example"],
    "api.report": ["render"],
    "api.sensitivity": ["sensitivity"],
    "api.tune": ["tune"],
    "api.verify": ["verify"],
    "core.results.difference": ["Difference"],
    "core.results.compilation": ["Bisection", "Compilation"],
    "core.config.root": ["Config", "load_config"],
    "core.errors": ["EngineError", "InputError", "QuantscopeError"],
    "core.results.export": ["Export"],
    "core.results.metric": ["MetricResult"],
    "core.results.report": ["Finding", "Report", "Row", "Run"],
    "core.sample": ["Sample"],
    "core.results.tuning": ["Sensitivity", "Tuning"],
    "core.results.verification": ["Verification"],
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for valid

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"quantscope.{module}"), name)
        raise AttributeError(f"module 'quantscope' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
