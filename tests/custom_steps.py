"""Three training steps from research, each beside the loop that one would write for it by hand."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from learnkit import DataLoaders, Learner
from tests.helpers import batches, blobs, switch

ADAM = partial(torch.optim.Adam, lr=2e-3, betas=(0.5, 0.9))
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9)


def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 32), nn.GELU(), nn.Linear(32, n_out))


class Gan:
    """With `noise`, the random numbers come with the rows, so that two processes can have those of one."""

    opt_func = {"generator": ADAM, "critic": ADAM}  # noqa: RUF012
    keep_eval = ()

    def __init__(self, noise=lambda real, n: torch.rand(len(real), n, device=real.device), factor=1.0, n_critic=1):
        self.noise, self.factor, self.n_critic = noise, factor, n_critic

    def model(self):
        return nn.ModuleDict({"generator": mlp(4, 8), "critic": mlp(8, 1)})

    def critic_loss(self, critic, real, fake):
        between = torch.lerp(real, fake, self.noise(real, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return critic(fake).mean() - critic(real).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()

    def __call__(self, run):
        generator, critic, real = run.model.generator, run.model.critic, run.xb[0]
        fake = generator(self.noise(real, 4))
        run.update(self.critic_loss(critic, real, fake.detach()), "critic")
        if run.seen % self.n_critic == 0:
            run.update(-critic(fake).mean() * self.factor, "generator")
        run.log(spread=fake.std())

    def by_hand(self, model, data, clip=None):
        opts = {name: make(model[name].parameters()) for name, make in self.opt_func.items()}
        for i, (real, _) in enumerate(data):
            fake = model.generator(self.noise(real, 4))
            for name in ("critic", "generator")[: 1 + (i % self.n_critic == 0)]:
                opts[name].zero_grad()
                if name == "critic":
                    self.critic_loss(model.critic, real, fake.detach()).backward()
                else:
                    (-model.critic(fake).mean() * self.factor).backward()
                if clip:
                    nn.utils.clip_grad_norm_(model[name].parameters(), clip)
                opts[name].step()


def noise_of_rows(real, n):
    return (real[:, :n] * 3).sin().abs()


class Sam:
    """Sharpness-aware minimization. It guards against no zero norm, and undoes its move by subtracting it."""

    opt_func, keep_eval = SGD, ()

    def model(self):
        return mlp(8, 3)

    @staticmethod
    @torch.no_grad()
    def climb(model):
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
        moves = [0.1 * p.grad / norm for p in model.parameters()]
        torch._foreach_add_(list(model.parameters()), moves)
        model.zero_grad()
        return torch.no_grad()(lambda: torch._foreach_sub_(list(model.parameters()), moves))

    def __call__(self, run):
        if run.backward(run.compute_loss(run.forward())):
            come_back = self.climb(run.model)
            run.backward(run.compute_loss(run.forward()))
            come_back()
        run.update()

    def by_hand(self, model, data):
        opt = SGD(model.parameters())
        for x, y in data:
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            come_back = self.climb(model)
            F.cross_entropy(model(x), y).backward()
            come_back()
            opt.step()


class Distil:
    """Self-distillation from a teacher that follows the student by steps too small for half precision."""

    opt_func, keep_eval = {"student": SGD}, "teacher"

    def model(self):
        student = nn.Sequential(nn.Dropout(0.1), *mlp(8, 3))
        return nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student).requires_grad_(False)})

    @staticmethod
    def loss(model, x, y):
        scores = model.student(x)
        return F.cross_entropy(scores, y) + F.cross_entropy(scores, model.teacher(x).softmax(1))

    @staticmethod
    @torch.no_grad()
    def follow(model):
        for teacher, student in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            teacher.lerp_(student, 1e-3)

    def __call__(self, run):
        if run.update(self.loss(run.model, *run.xb, *run.yb), "student"):
            self.follow(run.model)

    def by_hand(self, model, data):
        opt = SGD(model.student.parameters())
        model.teacher.eval()
        for x, y in data:
            opt.zero_grad()
            self.loss(model, x, y).backward()
            opt.step()
            self.follow(model)


DATA = batches(*blobs(160))


def learner_for(step, precision="fp32", data=DATA, valid=None, half=None, **options):
    torch.manual_seed(0)
    options = {"opt_func": step.opt_func, "keep_eval": step.keep_eval, "device": "cpu", **options}
    dls = data if isinstance(data, DataLoaders) else DataLoaders(data, valid)
    return switch(Learner(dls, step.model(), nn.CrossEntropyLoss(), step=step, **options), precision, **half or {})


def by_hand(step, epochs, data=DATA, device="cpu", **options):
    """The weights before and after."""
    torch.manual_seed(0)
    model = step.model().to(device)
    before = copy.deepcopy(model.state_dict())
    step.by_hand(model, [(x.to(device), y.to(device)) for x, y in data] * epochs, **options)
    return before, model.state_dict()


def gap(found, before, after, prefix=""):
    """How far `found` is from `after`, as a share of the way from `before`."""
    found, before, after = (
        torch.cat([t.cpu().flatten() for name, t in state.items() if name.startswith(prefix)])
        for state in (found, before, after)
    )
    return ((found - after).norm() / (after - before).norm()).item()
