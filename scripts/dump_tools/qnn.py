"""Qualcomm's HTP emulator, on onnxruntime's QNN quantization or on our export. It is under Qualcomm's licence."""

import runpy
from pathlib import Path

from conformance_targets import Job, qnn

from dump_tools import Setup
from dump_tools._qdq import QDQ, calibration_reader, dump_codes

INSTALL = [*qnn.INSTALL, ["onnx"]]
SETUPS = [
    Setup("htp-u8", "qnn-htp", {"activations": "QUInt8"}, encodings=QDQ),
    Setup("htp-u16", "qnn-htp", {"activations": "QUInt16"}, encodings=QDQ),
    Setup("htp-export", "qnn-htp", export=True),
]
_RUN_MODEL = Path(__file__).resolve().parents[2] / "quantscope/vendors/qnn/run_model.py"


def dump(job: Job) -> None:
    from onnxruntime.quantization import QuantType, quantize
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config, qnn_preprocess_model

    if not job.export:
        source = "fused.onnx" if qnn_preprocess_model(job.model, "fused.onnx", fuse_layernorm=True) else job.model
        activations = QuantType[job.options["activations"]]
        quantize(source, QDQ, get_qnn_qdq_config(source, calibration_reader(job), activation_type=activations))
    dump_codes(Path(job.export or ".") / QDQ, job, runpy.run_path(str(_RUN_MODEL))["open_model"])
