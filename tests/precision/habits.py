"""Things that people do to weights and gradients, written once for a plain fp32 loop and for a Learner.

A habit is given the model, after any switch, and returns a function for each event at which it acts.
"""

import copy
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.swa_utils import AveragedModel

from tests.helpers import batches, blobs

DATA = batches(*blobs(192)) * 2
LR = 0.1
HABITS = {}


class Net(nn.Module):
    """`teacher` is frozen, and `other` is left out of `forward`."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(8, 16), nn.Tanh()), nn.Linear(16, 3)
        self.teacher, self.other = nn.Linear(16, 3).requires_grad_(False), nn.Linear(16, 3)
        self.register_buffer("calls", torch.tensor(0))
        self.in_forward = None

    def forward(self, x):
        self.calls += 1
        if self.in_forward:
            self.in_forward(self)
        return self.head(self.body(x))


def plain_loop(model, events, backward=torch.Tensor.backward):
    opt = torch.optim.SGD(model.parameters(), LR)
    run = SimpleNamespace(model=model, opt=opt, step=0)

    def fire(event):
        run.params = [p for p in model.parameters() if p.requires_grad]
        events.get(event, lambda run: None)(run)

    for x, y in DATA:
        run.xb, run.yb = (x.to(model.calls.device),), (y.to(model.calls.device),)
        fire("before_batch")
        run.pred = model(*run.xb)
        fire("after_pred")
        run.loss = F.cross_entropy(run.pred, *run.yb)
        fire("after_loss")
        fire("before_backward")
        backward(run.loss)
        fire("after_backward")
        fire("before_step")
        opt.step()
        run.step += 1
        fire("after_step")
        opt.zero_grad()
        fire("after_batch")
    fire("after_train")


def habit(f):
    HABITS[f.__name__.replace("_", " ")] = f
    return f


def on_weights(name, event, f, when=lambda run: True):
    def edit(run):
        with torch.no_grad():
            for p in run.model.parameters() if when(run) else ():
                f(p)

    HABITS[name] = lambda model: {event: edit}


def in_forward(name, f):
    HABITS[name] = lambda model: setattr(model, "in_forward", f) or {}


def loss_of(run):
    return F.cross_entropy(run.model(*run.xb), *run.yb)


def second_loss(run):
    return F.cross_entropy(run.model.other(run.model.body(*run.xb)), *run.yb)


# Edits of weights.

on_weights("halve through data", "after_step", lambda p: p.data.mul_(0.5), lambda run: run.step == 6)
on_weights("negate through data", "after_batch", lambda p: p.data.neg_(), lambda run: run.step == 6)
on_weights("shrink by 2e-5 a step", "after_step", lambda p: p.data.mul_(1 - 2e-5))
on_weights("decay before the step", "before_step", lambda p: p.mul_(0.97))
on_weights("clamp", "after_step", lambda p: p.clamp_(-0.2, 0.2))
on_weights("assign to data", "before_batch", lambda p: setattr(p, "data", p.data * 0.97))
on_weights("zero a row", "after_step", lambda p: p[0].zero_())
on_weights("scale after training", "after_train", lambda p: p.mul_(0.5))
on_weights("edit through numpy", "after_step", lambda p: p.is_cpu and p.detach().numpy().__imul__(0.97))
in_forward("prune in forward at batch 6", lambda m: m.calls == 6 and m.head.weight.data[:, ::2].zero_())
in_forward("max norm in forward", lambda m: setattr(m.head.weight, "data", m.head.weight.data.renorm(2, 0, 0.3)))


@habit
def edit_through_the_state_dict(model):
    return {"after_step": lambda run: run.model.state_dict()["head.weight"].mul_(0.9)}


@habit
def edit_as_one_vector(model):
    return {
        "after_step": lambda run: vector_to_parameters(parameters_to_vector(run.params).detach() * 0.97, run.params)
    }


@habit
def reset_a_layer(model):
    return {"after_step": lambda run: run.step == 12 and nn.init.eye_(run.model.head.weight)}


@habit
def rewind_to_the_first_weights(model):
    first = copy.deepcopy(model.state_dict())
    return {"after_step": lambda run: run.step == 18 and run.model.load_state_dict(first)}


@habit
def lookahead(model):
    slow = {}

    @torch.no_grad()
    def pull_back(run):
        for p in run.params if run.step % 4 == 0 else ():
            p.copy_(slow.setdefault(p, p.clone()).lerp_(p, 0.2))

    return {"after_step": pull_back}


@habit
def weight_averaging(model):
    average = AveragedModel(model)
    return {
        "after_step": lambda run: average.update_parameters(run.model),
        "after_train": lambda run: run.model.load_state_dict(average.module.state_dict()),
    }


# Teachers, at a momentum whose steps are far below half's rounding.


@torch.no_grad()
def follow(teacher, student):
    for ours, theirs in zip(teacher.parameters(), student.parameters(), strict=True):
        ours.lerp_(theirs, 1e-4)


in_forward("teacher in forward", lambda m: follow(m.teacher, m.head))


@habit
def teacher_in_a_callback(model):
    return {"after_step": lambda run: follow(model.teacher, model.head)}


@habit
def teacher_that_is_a_deep_copy(model):
    teacher = copy.deepcopy(model.teacher)
    return {
        "after_step": lambda run: follow(teacher, model.head),
        "after_train": lambda run: model.teacher.load_state_dict(teacher.state_dict()),
    }


# Further backward passes.


def sharpness_aware(params_of):
    def second_pass(run):
        params = [p for p in params_of(run) if p.grad is not None]
        with torch.no_grad():
            norm = torch.stack([p.grad.norm() for p in params]).norm()
            shifts = [p.grad / norm for p in params]
            torch._foreach_add_(params, shifts)
        run.opt.zero_grad()
        loss_of(run).backward()
        with torch.no_grad():
            torch._foreach_sub_(params, shifts)

    return lambda model: {"before_step": second_pass}


HABITS["sharpness-aware through run.params"] = sharpness_aware(lambda run: run.params)
HABITS["sharpness-aware through the model"] = sharpness_aware(lambda run: run.model.parameters())
for event in ("before_batch", "after_pred", "after_loss", "before_backward", "after_backward"):
    HABITS[f"second loss in {event}"] = lambda model, event=event: {event: lambda run: second_loss(run).backward()}


@habit
def second_loss_on_the_same_graph(model):
    return {"after_loss": lambda run: run.pred.square().mean().backward(retain_graph=True)}


@habit
def penalty_on_the_weights(model):
    return {"after_loss": lambda run: setattr(run, "loss", run.loss + 0.1 * sum(p.square().sum() for p in run.params))}


@habit
def gradients_from_autograd_grad(model):
    def assign(run):
        params = list(model.other.parameters())
        for p, grad in zip(params, torch.autograd.grad(second_loss(run), params), strict=True):
            p.grad = grad

    return {"before_step": assign}


@habit
def second_optimizer(model):
    opt = torch.optim.Adam(model.other.parameters(), 0.02)

    def train_other(run):
        second_loss(run).backward()
        opt.step()
        model.zero_grad()

    return {"after_batch": train_other}


@habit
def a_head_of_the_callbacks_own(model):
    probe = nn.Parameter(torch.ones(3, device=model.calls.device))
    opt = torch.optim.SGD([probe], 0.05)
    return {
        "after_loss": lambda run: setattr(run, "loss", run.loss + (run.pred * probe - 1).square().mean()),
        "after_step": lambda run: (opt.step(), opt.zero_grad()),
    }


# Edits of gradients.


@habit
def clip_by_norm(model):
    return {"before_step": lambda run: nn.utils.clip_grad_norm_(model.parameters(), 0.1)}


@habit
def clip_by_value(model):
    return {"before_step": lambda run: nn.utils.clip_grad_value_(model.parameters(), 0.02)}


@habit
def replace_a_gradient(model):
    return {"before_step": lambda run: setattr(model.head.weight, "grad", model.head.weight.grad * 3)}


@habit
def clear_a_gradient(model):
    return {"after_backward": lambda run: model.head.zero_grad()}


@habit
def hook_that_clamps(model):
    for p in model.body.parameters():
        p.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return {}


@habit
def optimizer_in_backward(model):
    def step(p):
        p.data.sub_(p.grad, alpha=0.5)
        p.grad = None

    model.head.bias.register_post_accumulate_grad_hook(step)
    return {}


@habit
def freeze_and_unfreeze(model):
    return {"after_batch": lambda run: model.body.requires_grad_(run.step % 4 == 0)}


BY_HAND = {
    "adam": partial(torch.optim.Adam, lr=0.01),
    "fused adamw": partial(torch.optim.AdamW, lr=0.01, fused=True),
    "adagrad": partial(torch.optim.Adagrad, lr=0.05),
    "sgd with tiny steps": partial(torch.optim.SGD, lr=1e-5, momentum=0.9),
}
