import platform

import pytest


@pytest.fixture(params=["host", "haswell", "x86-64"])
def cpu(request, monkeypatch):
    """The host's own instructions, AVX2, and SSE2 alone."""
    if request.param != "host":
        from quantscope.engines.tvm.machine import Machine

        if platform.machine() != "x86_64" or (request.param == "haswell" and "avx2" not in Machine.host().features):
            pytest.skip(f"this processor cannot run code for {request.param}")
        monkeypatch.setenv("QUANTSCOPE_TVM_CPU", request.param)
    return request.param
