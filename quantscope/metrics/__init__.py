"""Task metrics and their confidence intervals."""

from quantscope.metrics.records import Records
from quantscope.metrics.scoreboard import Scoreboard
from quantscope.metrics.scorer import Scorer

__all__ = ["Records", "Scoreboard", "Scorer"]
