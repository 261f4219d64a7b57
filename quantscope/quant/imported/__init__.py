"""Encodings that another tool chose, fitted to this model's layers."""

from quantscope.quant.imported.assemble import import_encodings, recorded_plan
from quantscope.quant.imported.placed import RUN_THE_FILE, QdqFile
from quantscope.quant.imported.tidl_scheme import apply_tidl_options

__all__ = ["RUN_THE_FILE", "QdqFile", "apply_tidl_options", "import_encodings", "recorded_plan"]
