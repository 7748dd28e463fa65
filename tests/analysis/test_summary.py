import pytest
import torch
from torch import nn

from tests.helpers import assert_same_bits, exact_state, learner, mlp


def test_each_layer_is_described(device):
    learn = learner(device=device).freeze().to_fp16(keep_fp32=["1"])
    rows = [tuple(row.values()) for row in learn.summary().layers]
    assert rows == [
        ("0.0", "Linear", "16×16", 144, "frozen", "fp16", "fp16", ""),
        ("0.1", "BatchNorm1d", "16×16", 32, "yes", "fp32", "fp16", ""),
        ("0.2", "ReLU", "16×16", 0, "", "", "fp16", ""),
        ("1", "Linear", "16×3", 51, "yes", "fp32", "fp32", "keep_fp32 names it"),
    ]


def test_memory_stands_beside_fp32s():
    learn = learner(mlp(norm=False), opt_func=torch.optim.RMSprop).to_fp16()
    learn.fit(1)
    n, steps, activations = 144 + 51, 4 * 4, 16 * (8 + 16)
    assert learn.summary().memory == {
        "weights and buffers": (2 * n, 4 * n),
        "fp32 masters": (4 * n, 0),
        "gradients": (4 * n, 4 * n),
        "optimizer state": (4 * n + steps, 4 * n + steps),
        "activations, 16 rows": (2 * activations, 4 * activations),
    }


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_it_leaves_no_trace(precision):
    learn = getattr(learner(nn.Sequential(mlp(), nn.Dropout()).eval(), splitter=None), f"to_{precision}")()
    before = exact_state(learn), torch.get_rng_state()
    assert f"in {precision}" in str(learn.summary())
    assert_same_bits((exact_state(learn), torch.get_rng_state()), before)
    assert not any(module.training for module in learn.model.modules())


def test_names_stay_text_in_the_notebook_table():
    model = nn.Sequential()
    model.add_module("<b>", nn.Linear(8, 3))
    page = learner(model).summary()._repr_html_()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
