"""Runs a QDQ model on Qualcomm's HTP back end, which `onnxruntime-qnn` emulates on x86.

Its libraries are proprietary. They are never bundled, and serve only to run models.
"""

import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

TOOL = "Qualcomm's HTP back end"
PACKAGE = "onnxruntime_qnn"
INSTALL = "install quantscope[qnn], which is under Qualcomm's licence"
# The emulator has to be told a chip. This is the Snapdragon 8 Gen 3.
_EMULATED_CHIP = "57"


def open_model(path: Path) -> Callable[[dict[str, Any]], Any]:
    """It fails if any node would be left to the CPU, unless the analysis left some there too."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    if not _needs_cpu(path):
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = open_session(path, options, {})
    return lambda feed: session.run(None, feed)


def is_emulated() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def open_session(path: Path, options: Any, settings: dict[str, str]) -> Any:
    """`settings` are the provider's options."""
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    ort.disable_telemetry_events()
    if not any(one.ep_name == qnn.get_ep_name() for one in ort.get_ep_devices()):
        ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    usual = {"offload_graph_io_quantization": "0"}
    if "backend_type" not in settings:
        usual["backend_path"] = qnn.get_qnn_htp_path()
    if is_emulated():
        usual["soc_model"] = _EMULATED_CHIP
    devices = [one for one in ort.get_ep_devices() if one.ep_name == qnn.get_ep_name()]
    options.add_provider_for_devices(devices, usual | settings)
    return ort.InferenceSession(str(path), options, enable_fallback=False)


def _needs_cpu(path: Path) -> bool:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return "quantscope.needs_cpu" in session.get_modelmeta().custom_metadata_map
