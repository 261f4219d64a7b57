"""Encodings that another tool chose, fitted to this model's layers."""

from quantscope.quant.imported.assemble import import_encodings
from quantscope.quant.imported.tidl_scheme import apply_tidl_options

__all__ = ["apply_tidl_options", "import_encodings"]
