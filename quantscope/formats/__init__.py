"""Readers and writers of trace and encoding files, one module a vendor."""

from quantscope.formats.batches import for_samples
from quantscope.formats.detect import FORMATS, open_trace

__all__ = ["FORMATS", "for_samples", "open_trace"]
