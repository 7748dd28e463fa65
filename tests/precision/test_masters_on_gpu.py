"""Every fit and every audit brings the masters back to the GPU."""

import pytest
import torch
from torch import nn

from learnkit.precision import set_precision
from tests.data.gpu_counts import counting
from tests.helpers import assert_same_bits


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_edits_of_the_half_copy_are_found_with_no_read(precision):
    model = nn.Conv2d(8, 8, 3).to("cuda", memory_format=torch.channels_last)
    expected = model.weight.detach().cpu()
    set_precision(model, precision)
    model.weight.data[0, :2], expected[0, :2] = 0.5, 0.5
    with counting() as found:
        set_precision(model, "fp32")
    assert_same_bits(model.weight.detach(), expected)
    assert model.weight.stride() == expected.stride() and found["reads"] == found["d2h"] == 0
