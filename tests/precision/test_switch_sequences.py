"""Random sequences of everything a user can do between fits."""

import random

import pytest
import torch

from tests.helpers import assert_same_bits, at, blobs, exact_state, learner, throw

STEP_EVENTS = ["before_batch", "after_pred", "after_loss", "after_backward", "before_step", "after_step", "after_batch"]

KEEP_THE_WEIGHTS = [
    lambda learn: learn.to_fp16(),
    lambda learn: learn.to_bf16(),
    lambda learn: learn.to_fp32(),
    lambda learn: learn.model.half(),
    lambda learn: learn.model.float(),
    lambda learn: learn.model[0].half(),
    lambda learn: learn.model[1].float(),
    lambda learn: learn.freeze(),
    lambda learn: learn.unfreeze(),
    lambda learn: learn.predict(blobs(1)[0][0]),
    lambda learn: learn.validate(),
    lambda learn: learn.summary(),
]


def trained(learn, rng, interrupt):
    """Fit, and return the masters as the optimizer last left them."""
    last = {}

    def note(opt, *call):
        last["weights"] = [p.detach().cpu().clone() for group in opt.param_groups for p in group["params"]]

    note(learn.opt)
    hook, before = learn.opt.register_step_post_hook(note), last["weights"]
    if interrupt:
        n = rng.randrange(1, 4)
        stop = throw(KeyboardInterrupt, lambda run: run.iter == n)
        with pytest.raises(KeyboardInterrupt):
            learn.fit(1, cbs=at(**{rng.choice(STEP_EVENTS): stop}))
    else:
        learn.fit_one_cycle(1)
    hook.remove()
    assert not torch.equal(last["weights"][-1], before[-1])
    return last["weights"]


@pytest.mark.parametrize("seed", range(12))
def test_nothing_raises_and_no_trained_weight_is_lost(seed, device):
    rng, learn = random.Random(seed), learner(device=device)
    expected, saved = exact_state(learn), None
    for _ in range(25):
        action = rng.choice(["keep"] * 5 + ["fit", "interrupt", "save", "load"])
        if action == "keep":
            rng.choice(KEEP_THE_WEIGHTS)(learn)
        elif action in ("fit", "interrupt"):
            weights = trained(learn, rng, interrupt=action == "interrupt")
            expected = exact_state(learn)
            names = {p: name for name, p in learn.model.named_parameters()}
            assert_same_bits([expected[names[p]] for group in learn.opt.param_groups for p in group["params"]], weights)
        elif action == "save":
            learn.save("model")
            saved = expected
        elif saved is not None:
            learn.load("model")
            expected = saved
        if rng.random() < 0.5:  # Looking takes edits in, so some steps must go unobserved.
            assert_same_bits(exact_state(learn), expected)
        assert all(p.grad is None for p in learn.model.parameters())
    assert_same_bits(dict(learn.to_fp32().model.state_dict()), expected)
