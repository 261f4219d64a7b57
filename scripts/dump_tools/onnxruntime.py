"""onnxruntime's fused integer kernels. Both operands are unsigned, which saturates on no processor."""

from collections.abc import Callable
from pathlib import Path

from conformance_targets import Job

from dump_tools import Setup
from dump_tools._qdq import QDQ, calibration_reader, dump_codes

INSTALL = [["onnxruntime", "onnx"]]
SETUPS = [Setup("ort-u8", encodings=QDQ)]


def dump(job: Job) -> None:
    from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

    quant_pre_process(job.model, "folded.onnx", skip_symbolic_shape=True)
    types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
    quantize_static("folded.onnx", QDQ, calibration_reader(job), **types)
    dump_codes(Path(QDQ), job, _open)


def _open(path: Path) -> Callable[[dict], list]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)
