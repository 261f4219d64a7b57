"""The public API."""

from .api import (
    bisect as bisect,
    compare as compare,
    compile as compile,
    diff as diff,
    evaluate as evaluate,
    export as export,
    init as init,
    init_example as init_example,
    inspect as inspect,
    load_report as load_report,
    render as render,
    sensitivity as sensitivity,
    tune as tune,
    verify as verify,
)
from .config.root import Config as Config, load_config as load_config
from .core import (
    EngineError as EngineError,
    InputError as InputError,
    QuantscopeError as QuantscopeError,
    Sample as Sample,
    Tensor as Tensor,
)
from .results import (
    Bisection as Bisection,
    Compilation as Compilation,
    Difference as Difference,
    Export as Export,
    Finding as Finding,
    Inspection as Inspection,
    MetricResult as MetricResult,
    Report as Report,
    Row as Row,
    Run as Run,
    Sensitivity as Sensitivity,
    Tuning as Tuning,
    Verification as Verification,
)
