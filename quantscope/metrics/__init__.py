"""Task metrics and their confidence intervals."""

from quantscope.metrics.scoreboard import Records, Scoreboard
from quantscope.metrics.scorer import Scorer

__all__ = ["Records", "Scoreboard", "Scorer"]
