"""The device runner `qnn`: a QDQ file on Qualcomm's HTP back end, which is an emulator on x86.

Its libraries are proprietary. They are never bundled, and serve only to run models.
"""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnxruntime as ort

from quantscope.core import InputError
from quantscope.vendors.onnx.runner import SessionRunner
from quantscope.vendors.qnn.run_model import PACKAGE, is_emulated, open_session
from quantscope.vendors.runners import requiring


class QnnRunner(SessionRunner):
    """An ONNX file on onnxruntime's QNN provider. `options` are that provider's own, such as `soc_model`."""

    provider = "QNNExecutionProvider"
    hides = ("Transpose",)

    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        if odd := [key for key, value in options.items() if not isinstance(value, str | int)]:
            raise InputError(f"its option {odd[0]} is neither text nor a whole number, which is all that QNN takes.")
        self._settings = {key: str(int(value) if isinstance(value, bool) else value) for key, value in options.items()}
        with requiring(PACKAGE, "qnn"):
            super().__init__(model)
        self.runtime = f"onnxruntime-qnn {version('onnxruntime-qnn')}" + (", the x86 emulator" if is_emulated() else "")

    def open(self, model: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        return open_session(model, options, self._settings)
