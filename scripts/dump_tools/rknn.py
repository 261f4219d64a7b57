"""rknn-toolkit2's `accuracy_analysis`, on its simulator. The toolkit is under Rockchip's licence."""

import numpy as np
from conformance_targets import Job, rknn

from dump_tools import DUMP, Setup

INSTALL = rknn.INSTALL
SETUPS = [
    Setup("rknn-int8", "rknn", {"method": "channel"}),
    Setup("rknn-per-tensor", "rknn", {"method": "layer"}),
    Setup("rknn-fp16", "rknn"),
]


def dump(job: Job) -> None:
    from rknn.api import RKNN

    method, toolkit = job.options.get("method"), RKNN(verbose=False)
    assert not toolkit.config(target_platform="rk3588", quantized_method=method or "channel")
    assert not toolkit.load_onnx(model=str(rknn._with_plain_integers(job)))
    assert not toolkit.build(do_quantization=bool(method), dataset=str(rknn._calibration_list(job)))
    for number, feed in enumerate(job.samples()):
        files = [f"input{place}.npy" for place in range(len(feed))]
        for file, values in zip(files, feed.values(), strict=True):
            np.save(file, values)
        assert not toolkit.accuracy_analysis(inputs=files, output_dir=str(DUMP / str(number)))
