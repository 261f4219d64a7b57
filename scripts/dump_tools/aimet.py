"""AIMET's simulation under its default configuration, through its LayerOutputUtil."""

import onnx
from conformance_targets import Job, aimet

from dump_tools import DUMP, Setup

INSTALL = aimet.INSTALL
SETUPS = [Setup("aimet-int8", encodings="sim.encodings")]


def dump(job: Job) -> None:
    from aimet_onnx.layer_output_utils import LayerOutputUtil
    from aimet_onnx.quantsim import QuantizationSimModel

    simulation = QuantizationSimModel(onnx.load(job.model), param_type="int8", activation_type="int8")
    simulation.compute_encodings(job.calibration_samples())
    simulation.export(".", "sim")
    writer = LayerOutputUtil(simulation.model.model, str(DUMP))
    for feed in job.samples():
        writer.generate_layer_outputs(list(feed.values()))
