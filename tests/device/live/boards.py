"""A user's runner whose options say how it misbehaves. It logs its calls beside the model."""

import os
import signal
import subprocess
import time

import numpy as np
import onnx
import onnxruntime

from quantscope import Tensor


class Board:
    def __init__(self, model, options):
        self.options, self.folder, self.calls = options, model.parent, 0
        proto = onnx.load(model)
        self.outputs = [value.name for value in proto.graph.output]
        self.inner = options.get("inner", [])
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.inner)
        self.session = onnxruntime.InferenceSession(proto.SerializeToString())
        self.cpu_nodes = options.get("cpu_nodes", [])

    def run(self, inputs, all_layers):
        names = [*self.inner, *self.outputs] if all_layers else self.outputs
        result = dict(zip(names, self.session.run(names, inputs), strict=True))
        if not all_layers:
            self.calls += 1
            with (self.folder / "calls.txt").open("a") as log:
                print(repr(float(next(iter(inputs.values())).flat[0])), file=log)
            if (trouble := self.folder / "trouble.txt").exists() and self.calls == 4:
                result = self.misbehave(trouble.read_text(), result)
        gain = self.options.get("tapped_gain" if all_layers else "gain", self.options.get("gain", 1))
        result = {name: gain * value if name in self.outputs else value for name, value in result.items()}
        if scale := self.options.get("scale"):
            result = {
                name: Tensor.of(np.rint(value / scale).astype("i2") + 3, scale, 3) for name, value in result.items()
            }
        if self.options.get("channels_last"):
            result = {name: np.moveaxis(value, 1, -1) for name, value in result.items()}
        return {self.options.get("names", {}).get(name, name): value for name, value in result.items()}

    def misbehave(self, how, result):
        if how == "raise":
            raise ConnectionError("the cable came out")
        if how == "hang":
            (self.folder / "child.txt").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
            time.sleep(600)
        if how == "slow":
            (self.folder / "slow.txt").touch()
            time.sleep(0.3)
            return result
        if how == "crash":
            if not os.fork():  # a helper that outlives it
                time.sleep(600)
            os.kill(os.getpid(), signal.SIGSEGV)
        return {"shape": {"y": np.zeros((1, 12), "f4")}, "missing": {}, "codes": {"y": np.zeros((1, 10), "i1")}}[how]

    def close(self):
        (self.folder / "closed.txt").touch()
        if self.options.get("closing") == "raise":
            raise ConnectionError("the cable came out")
        if self.options.get("closing") == "exit":
            os._exit(7)
