"""Learners around a pretrained timm network."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from learnkit.data import Category, DataLoaders, Mask, MultiCategory, Normalize, Number, Picture, Target
from learnkit.learner import Learner
from learnkit.metrics import accuracy, accuracy_multi, rmse
from learnkit.vision.encoders import Weights
from learnkit.vision.models import Classifier, UNet
from learnkit.vision.reader import Size


class TimmLearner(Learner):
    """A Learner whose `fine_tune` takes its default rates from the encoder's weights."""

    def fine_tune(self, epochs: int, base_lr: float | None = None, *args: Any, **options: Any) -> None:
        """`Learner.fine_tune`. An encoder with BatchNorm gets a `base_lr` to suit its weights, and `lr_mult=4`."""
        # Adam's steps have a fixed size, and under BatchNorm only their ratio to the weights counts. Those of timm's
        # ResNets are ten times the usual size, and would hardly move at the usual rates.
        encoder = getattr(self.model, "encoder", self.model)
        if any(isinstance(module, nn.BatchNorm2d) for module in encoder.modules()):
            sizes = [p.detach().float().square().mean().sqrt() for p in encoder.parameters() if p.ndim > 1]
            usual = float(f"{min(max(0.05 * float(torch.stack(sizes).median()), 2e-3), 2e-2):.2g}")
            base_lr = usual if base_lr is None else base_lr
            options = options if len(args) > 1 else {"lr_mult": 4, **options}
        super().fine_tune(epochs, 2e-3 if base_lr is None else base_lr, *args, **options)


def vision_learner(
    dls: DataLoaders, arch: str = "resnet18", pretrained: Weights = True, n_out: int | None = None, **options: Any
) -> Learner:
    """A Learner for the timm network `arch` under a new head. Other arguments go to `Learner`.

        learn = vision_learner(dls, "resnet18").to_fp16()
        learn.fine_tune(2)

    `pretrained` may be the path of a weights file. A pretrained encoder starts frozen.
    """
    x, y, target = _sample(dls, options)
    if isinstance(target, Mask | Picture):
        raise ValueError("These loaders have a mask or a picture for each image. Use unet_learner.")
    n_out = n_out or (_n_classes(target) if isinstance(target, Category) else y[0].numel())
    labels = getattr(dls.train.dataset, "labels", None) if isinstance(target, Number) else None
    scaled = isinstance(labels, Tensor) and labels[0].numel() == n_out
    model = Classifier(arch, x.shape[1], n_out, _size(x), pretrained, scaled)
    if labels is not None and scaled:
        std, mean = torch.std_mean(labels.reshape(-1, n_out).double(), dim=0, correction=0)
        model.y_mean.copy_(mean)
        model.y_std.copy_(std.where(std > 0, 1.0))
    return _learner(dls, model, x, target, bool(pretrained), options)


def unet_learner(
    dls: DataLoaders, arch: str = "resnet18", pretrained: Weights = True, n_out: int | None = None, **options: Any
) -> Learner:
    """A Learner for a U-Net on the timm encoder `arch`, for masks or pictures. Arguments as for `vision_learner`."""
    x, y, target = _sample(dls, options)
    if y.ndim < 3:
        raise ValueError("These loaders have a label for each image, not a mask. Use vision_learner.")
    n_out = n_out or (_n_classes(target) if isinstance(target, Category) else y.shape[1] if y.ndim == 4 else 1)
    return _learner(dls, UNet(arch, x.shape[1], n_out, _size(x), pretrained), x, target, bool(pretrained), options)


def encoder_groups(model: nn.Module) -> list[list[nn.Parameter]]:
    """The early half of the encoder, its late half, and the new layers."""
    encoder = list(model.get_submodule("encoder").parameters())
    known, half = set(map(id, encoder)), len(encoder) // 2
    return [encoder[:half], encoder[half:], [p for p in model.parameters() if id(p) not in known]]


def _sample(dls: DataLoaders, options: dict[str, Any]) -> tuple[Tensor, Tensor, Target]:
    if not isinstance(dls, DataLoaders):
        raise TypeError(f"The first argument is a DataLoaders, not a {type(dls).__name__}.")
    inputs, y = dls.train.split(dls.train.first(1))
    if not (isinstance(inputs, tuple) and len(inputs) == 1 and getattr(inputs[0], "ndim", 0) == 4):
        raise ValueError("A vision model needs batches (x, y), with x of shape (items, channels, height, width).")
    if not isinstance(y, Tensor):
        raise ValueError("A ready-made vision model has one head, for one target. Give Learner a model of your own.")
    return inputs[0], y, dls.target_for(options.get("loss_func"))


def _size(x: Tensor) -> Size:
    return x.shape[2], x.shape[3]


def _n_classes(target: Target) -> int:
    if target.vocab is None:
        raise ValueError("The number of classes is not known. Pass vocab= to the DataLoaders, or n_out= here.")
    return len(target.vocab)


def _learner(
    dls: DataLoaders, model: Classifier | UNet, x: Tensor, target: Target, pretrained: bool, options: dict[str, Any]
) -> Learner:
    metric = accuracy if isinstance(target, Category) else accuracy_multi if isinstance(target, MultiCategory) else rmse
    learn = TimmLearner(dls, model, **{"splitter": encoder_groups, "metrics": metric, **options})
    # A user's own dataset may have normalized its images already, which takes them out of 0..1.
    if learn.dls.normalize is None and x.is_floating_point() and x.min() >= 0 and x.max() <= 1:
        learn.dls = dls.view(learn, normalize=_normalization(model.encoder, x.shape[1]))
    if pretrained:
        learn.freeze()
    return learn


def _normalization(encoder: Any, n_channels: int) -> Normalize:
    """The statistics that the encoder's weights were trained with."""
    mean, std = (torch.tensor(encoder.pretrained_cfg[key], dtype=torch.float64) for key in ("mean", "std"))
    return Normalize(mean, std, axis=-3) if len(mean) == n_channels else Normalize(mean.mean(), std.mean())
