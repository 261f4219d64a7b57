"""Data sets: reading samples, preparing them for a model, and splitting them."""

from quantscope.data.dataset import Dataset
from quantscope.data.sources import open_arrays, open_source
from quantscope.data.splits import Splits, open_splits

__all__ = ["Dataset", "Splits", "open_arrays", "open_source", "open_splits"]
