"""Readers and writers of trace and encoding files, one module a vendor."""

from quantscope.formats.detect import FORMATS, open_trace

__all__ = ["FORMATS", "open_trace"]
