"""One epoch of the same training in each library. Each is imported only by the process that runs it."""

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from torch import nn

LR = 1e-4
HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Setup:
    """`same` gives every library fused AdamW and learnkit's memory format. Without it, each has its own defaults."""

    library: str
    precision: str = "fp32"
    same: bool = False
    compiled: bool = False

    @property
    def optimizer(self):
        """For those who have no default, torch's AdamW as it comes."""
        return partial(torch.optim.AdamW, fused=True) if self.same else torch.optim.AdamW


def installed(library):
    return library == "loop" or find_spec(library) is not None


def train(setup, model, batches, device):
    if setup.same and device.type == "cuda" and setup.precision != "fp32" and setup.library != "learnkit":
        model.to(memory_format=torch.channels_last)
    TRAINERS[setup.library](setup, model, batches, device)


def loop(setup, model, batches, device):
    if setup.precision == "fp32":
        return plain_steps(model, batches, setup.optimizer(model.to(device, torch.float32).parameters(), lr=LR))
    autocast_steps(setup, model, device)(batches)


def autocast_steps(setup, model, device):
    """A function that trains `model` on the batches that it is given."""
    opt, loss_func = setup.optimizer(model.to(device).parameters(), lr=LR), nn.CrossEntropyLoss()
    scaler = torch.amp.GradScaler(device.type, enabled=setup.precision == "fp16")

    def steps(batches):
        for batch in batches:
            with torch.autocast(device.type, HALVES[setup.precision]):
                loss = model(**batch).loss if type(batch) is dict else loss_func(model(*batch[:-1]), batch[-1])
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()

    return steps


def plain_steps(model, batches, opt):
    loss_func = nn.CrossEntropyLoss()
    for x, y in batches:
        loss_func(model(x), y).backward()
        opt.step()
        opt.zero_grad()


def learner(setup, model, batches, device, **options):
    from learnkit import DataLoaders, Learner

    # As the applications do. An audit of whole batches would set the peak of the memory.
    options = {"independent_rows": True} | ({"opt_func": setup.optimizer} if setup.same else {}) | options
    loss_func = None if hasattr(model, "config") else nn.CrossEntropyLoss()  # transformers' models have their own.
    learn = Learner(DataLoaders(batches), model, loss_func, lr=LR, device=device, **options)
    getattr(learn, f"to_{setup.precision}")()
    return learn.compile() if setup.compiled else learn


def learnkit(setup, model, batches, device):
    learner(setup, model, batches, device).fit(1)


def fastai(setup, model, batches, device):
    from fastai.callback.all import ProgressCallback  # noqa: F401 (adds the bar and to_fp16 to the Learner)
    from fastai.data.core import DataLoaders
    from fastai.learner import Learner
    from fastai.optimizer import OptimWrapper

    if setup.same:
        torch.backends.cudnn.benchmark = False  # Importing fastai turns it on.
    options = {"opt_func": partial(OptimWrapper, opt=setup.optimizer)} if setup.same else {}
    learn = Learner(DataLoaders(batches, []), model.to(device), nn.CrossEntropyLoss(), lr=LR, **options)
    (learn if setup.precision == "fp32" else getattr(learn, f"to_{setup.precision}")()).fit(1)


def lightning(setup, model, batches, device):
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.loss_func = model, nn.CrossEntropyLoss()

        def training_step(self, batch, index):
            return self.loss_func(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return setup.optimizer(self.parameters(), lr=LR)

    precision = {"fp32": "32-true", "fp16": "16-mixed", "bf16": "bf16-mixed"}[setup.precision]
    Trainer(accelerator=device.type, devices=1, max_epochs=1, precision=precision).fit(Module(), batches)


def accelerate(setup, model, batches, device):
    from accelerate import Accelerator

    precision = "no" if setup.precision == "fp32" else setup.precision
    accelerator, loss_func = Accelerator(mixed_precision=precision, cpu=device.type == "cpu"), nn.CrossEntropyLoss()
    model, opt = accelerator.prepare(model, setup.optimizer(model.to(device).parameters(), lr=LR))
    for x, y in batches:
        accelerator.backward(loss_func(model(x), y))
        opt.step()
        opt.zero_grad()


TRAINERS = {trainer.__name__: trainer for trainer in (loop, learnkit, fastai, lightning, accelerate)}
