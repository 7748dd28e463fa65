"""What the host does in a step that is replayed."""

import copy
import sys
from collections import Counter

import pytest
import timm
import torch

from learnkit import Callback, DataLoaders, Learner
from tests.helpers import assert_same_bits, batches, blobs, exact_state, mlp


class Count(Callback):
    """Of the sixth step: what the simulated GPU does, and the calls outside it, C functions included."""

    predictable = True

    def __init__(self):
        self.stats, self.calls, self.depth = sys.modules["stand_in_gpu"].stats, 0, 0

    def around_phase(self, run):
        try:
            yield
        finally:
            sys.setprofile(None)

    def note(self, frame, event, arg):
        if event == "call" and (self.depth or frame.f_globals.get("__name__") == "stand_in_gpu"):
            self.depth += 1
        elif self.depth:
            self.depth -= event == "return"
        else:
            self.calls += event in ("call", "c_call")

    def batch_done(self, run):
        if run.iter == 4:
            self.before = Counter(self.stats)
            sys.setprofile(self.note)
        elif run.iter == 5:
            sys.setprofile(None)
            self.found = Counter(self.stats) - self.before


@pytest.mark.cuda
@pytest.mark.skipif("stand_in_gpu" not in sys.modules, reason="only the simulated GPU counts its ops")
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_resnet18_has_two_replays_one_read_and_little_else(where):
    model, count = timm.create_model("resnet18", num_classes=3, channels=(8, 8, 8, 8)), Count()
    rows = batches(torch.randn(48, 3, 32, 32, device=where), torch.randint(3, (48,), device=where), 8)
    Learner(DataLoaders(rows), model, device="cuda").to_fp16().fit_one_cycle(1, cbs=count)
    found = count.found
    assert (found["replays"], found["reads"]) == (2, 1) and found["ops"] - found["reads"] <= 25
    assert 100 < count.calls <= 1000


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"maximize": True, "eps": 1e-3}, {"amsgrad": True}])
def test_fused_adam_steps_as_torchs_own_does(kind, options, device):
    model, rows = mlp().to(device), [(x.to(device), y.to(device)) for x, y in batches(*blobs())]
    reference = copy.deepcopy(model)
    optimizers = []
    for net in (model, reference):
        groups = [{"params": net[0].parameters(), "betas": (0.5, 0.9)}, {"params": net[1].parameters(), "lr": 0.1}]
        optimizers.append(kind(groups, 0.01, weight_decay=0.1, fused=True, **options))
    learn = Learner(DataLoaders(rows), model, torch.nn.functional.cross_entropy)
    learn.opt = optimizers[0]
    learn.fit(1)
    for x, y in rows:
        torch.nn.functional.cross_entropy(reference(x), y).backward()
        optimizers[1].step(), optimizers[1].zero_grad()
    assert_same_bits(exact_state(learn), dict(reference.state_dict()))
    assert_same_bits(*(opt.state_dict()["state"] for opt in optimizers))


@pytest.mark.parametrize("odd", [0.0, torch.nan])
def test_steps_that_the_device_skips_are_not_counted(odd, device):
    rows = batches(*blobs(160))
    for x, _ in rows[4:7]:
        x[0] = odd
    learn = Learner(DataLoaders(rows), mlp(), device=device).to_fp16()
    learn.fit(1)
    assert {int(state["step"]) for state in learn.opt.state.values()} == {10 if odd == 0 else 7}
