"""The debug executor of TVM 0.16, at opt_level 3. Its wheel needs a venv of Python 3.10, made by hand."""

import onnx
from conformance_targets import Job

from dump_tools import DUMP, Setup

INSTALL = [["hhb-tvm==3.2.3", "numpy<2", "onnx==1.16.2", "tqdm", "tflite"]]
SETUPS = [Setup("tvm-fp32")]


def dump(job: Job) -> None:
    import tvm
    from tvm import relay
    from tvm.contrib.debugger import debug_executor

    feeds = job.samples()
    module, weights = relay.frontend.from_onnx(onnx.load(job.model), {key: one.shape for key, one in feeds[0].items()})
    with tvm.transform.PassContext(opt_level=3):
        built = relay.build(module, "llvm -mtriple=x86_64-linux-gnu -mcpu=core-avx2", params=weights)
    # An executor deletes its dump when it goes, unless the folder has another name by then.
    for number, feed in enumerate(feeds):
        executor = debug_executor.create(built.get_graph_json(), built.get_lib(), tvm.cpu(), dump_root="running")
        executor.set_input(**built.get_params())
        executor.run(**feed)
        DUMP.mkdir(exist_ok=True)
        DUMP.with_name("running").rename(DUMP / str(number))
