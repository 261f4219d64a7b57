import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from engines.tvm.plans import calibrated, parse

from quantscope.engines.tvm.program import Program
from quantscope.runtime.cache import Cache


def test_two_virtual_machines_never_start_at_once(tmp_path, monkeypatch):
    """TVM's start-up is not thread-safe, but crashes too rarely to test for that."""
    from tvm import relax

    from quantscope.engines.tvm.executable import Executable
    from quantscope.engines.tvm.frontend.module import import_program
    from quantscope.engines.tvm.machine import Machine
    from quantscope.engines.tvm.pipeline import build_passes

    model = parse("(float[1,2] x) => (float[1,1] y) { y = MatMul (x, w) }", w=np.float32([[3], [4]]))
    x, machine = np.float32([[1, 2]]), Machine.host()
    imported = import_program(Program.of(calibrated(model, {"x": x}, precision="fp32")), {"x": x.shape})
    executable = Executable(imported, build_passes(machine), machine, Cache(tmp_path))
    starting, start = threading.Lock(), relax.VirtualMachine

    def slow_start(*arguments):
        assert starting.acquire(blocking=False)
        time.sleep(0.1)
        starting.release()
        return start(*arguments)

    monkeypatch.setattr(relax, "VirtualMachine", slow_start)
    with ThreadPoolExecutor(4) as pool:
        assert [outcome["y"].item() for outcome in pool.map(executable.run, [[x]] * 4)] == [11] * 4
