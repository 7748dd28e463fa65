from functools import cache

import pytest


@pytest.fixture(scope="module")
def one_onnx_registry():
    """torch builds its table of ONNX ops anew for each export, which takes a third of a small model's time."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib)))
        yield
