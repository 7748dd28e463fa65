"""Learners around a pretrained network of timm or transformers."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from learnkit._utils.notices import say
from learnkit._utils.origin import is_from
from learnkit.data import Boxes, Category, DataLoaders, Mask, Normalize, Number, Picture, Points, Target
from learnkit.data.sources.sampling import evenly_spaced
from learnkit.data.targets.losses import loss_family
from learnkit.learner import take_options
from learnkit.pretrained import PretrainedLearner, Unfrozen, checked_range, mean_and_std, usual_metric
from learnkit.vision.encoders import Weights, check_options, require_transformers, timm_name
from learnkit.vision.geometry import size_of
from learnkit.vision.models import MOST_SCALE, Classifier
from learnkit.vision.unet import PointFinder, UNet

Architecture: TypeAlias = "str | os.PathLike[str] | nn.Module | Callable[..., nn.Module]"

_SAMPLE = 32


class TimmLearner(PretrainedLearner):
    """A Learner whose `fine_tune` takes its default rates from the encoder's weights and the data's size."""

    def _unfrozen_defaults(self, head_is_solved: bool, base_lr: float | None) -> Unfrozen:
        encoder = getattr(self.model, "encoder", self.model)
        has_batchnorm = any(isinstance(module, nn.BatchNorm2d) for module in encoder.modules())
        if not head_is_solved:
            return Unfrozen(_rate_under_batchnorm(encoder), 4) if has_batchnorm else Unfrozen()
        # The head is at its best already, so on few items large steps can only undo that.
        share = min(math.sqrt((self.dls.train.n_items or 0) / 1000), 2)
        if not has_batchnorm:
            return Unfrozen(_rate_without_batchnorm(encoder) * min(share, 1), 4)
        # In a short fit, BatchNorm's running statistics would lag behind the weights. Kept as they are, they hold the
        # features where the head expects them; but they no longer steady large steps.
        gentle = _rate_under_batchnorm(encoder) / 5 * share
        return Unfrozen(gentle, 4, (nn.BatchNorm2d,) if (base_lr or 0) <= 5 * gentle else ())


def _magnitude(encoder: nn.Module) -> float:
    """Adam's steps have a fixed size, and only their ratio to the weights counts. timm's ResNets have large ones."""
    sizes = [p.detach().float().square().mean().sqrt() for p in encoder.parameters() if p.ndim > 1]
    return float(torch.stack(sizes).median())


def _rate_under_batchnorm(encoder: nn.Module) -> float:
    return float(f"{min(max(0.05 * _magnitude(encoder), 2e-3), 2e-2):.2g}")


def _rate_without_batchnorm(encoder: nn.Module) -> float:
    """DINOv2's weights are a fifth the size of an ImageNet ViT's, and the rate for timm's ViTs undoes its features."""
    if not any(is_from("transformers", child) for child in encoder.children()):
        return 4e-4
    return float(f"{min(0.0025 * _magnitude(encoder), 4e-4):.1g}")


def vision_learner(
    dls: DataLoaders,
    arch: Architecture = "resnet18",
    pretrained: Weights = True,
    n_out: int | None = None,
    *,
    y_range: Sequence[float] | None = None,
    **options: Any,
) -> PretrainedLearner:
    """A Learner for the network `arch` under a new head.

        learn = vision_learner(dls, "resnet18", drop_path_rate=0.1).to_fp16()
        learn.fine_tune(2)

    arch: a timm name; or an image model of transformers, its folder, or its name, such as "facebook/dinov2-small".
    pretrained: for timm, it may be the path of a weights file. A pretrained encoder starts frozen.
    y_range: the lowest and the highest number to predict.
    Other arguments go to `Learner`, or else to timm or to the model's configuration.
    """
    (x, y, target), of_encoder = _sample(dls, options), take_options(options)
    if isinstance(target, Mask | Picture):
        raise ValueError("These loaders have a mask or a picture for each image. Use unet_learner.")
    model: Classifier | UNet
    if isinstance(target, Points):
        if y_range is not None and tuple(y_range) != (-1, 1):
            raise ValueError("Points are always predicted from -1 to 1, across the image. Leave out y_range.")
        n_points = y[0].numel() // 2
        model = PointFinder(_with_levels(arch), x.shape[1], n_points, size_of(x), pretrained, check_options(of_encoder))
        return _learner(dls, model, x, target, bool(pretrained), options)
    family = loss_family(options.get("loss_func"))
    if isinstance(target, Category) and family == "regression" and not n_out:
        raise ValueError("The labels are classes, but the loss is for numbers. Pass target=Number() to the loaders.")
    one_logit = isinstance(target, Category) and family == "sigmoid" and _n_classes(target) == 2
    n_out = n_out or (_n_classes(target) if isinstance(target, Category) and not one_logit else y[0].numel())
    labels = getattr(dls.train.dataset, "labels", None) if isinstance(target, Number) else None
    scaled = isinstance(labels, Tensor) and labels[0].numel() == n_out
    y_range = checked_range(y_range, target, labels if isinstance(labels, Tensor) else y)
    if (name := timm_name(arch)) is not None:
        model = Classifier(name, x.shape[1], n_out, size_of(x), pretrained, check_options(of_encoder), scaled, y_range)
    else:
        require_transformers()
        from learnkit.vision import transformers_encoder

        encoder = transformers_encoder.load(arch, pretrained, of_encoder)
        model = Classifier(encoder, x.shape[1], n_out, size_of(x), pretrained, None, scaled, y_range)
    if labels is not None and scaled:
        model.y_mean, model.y_std = mean_and_std(labels)
    return _learner(dls, model, x, target, bool(pretrained), options)


def unet_learner(
    dls: DataLoaders,
    arch: Architecture = "resnet18",
    pretrained: Weights = True,
    n_out: int | None = None,
    *,
    detail: bool = True,
    **options: Any,
) -> PretrainedLearner:
    """A Learner for a U-Net on the timm encoder `arch`, for masks or pictures. Arguments as for `vision_learner`.

    detail: end with a stage at the image's full resolution.
    """
    (x, y, target), of_timm = _sample(dls, options), check_options(take_options(options))
    if y.ndim < 3 or isinstance(target, Points):
        raise ValueError("These loaders have a label for each image, not a mask. Use vision_learner.")
    n_out = n_out or (_n_classes(target) if isinstance(target, Category) else y.shape[1] if y.ndim == 4 else 1)
    scale = max(1, y.shape[-1] // x.shape[-1])
    size = scale * x.shape[-2], scale * x.shape[-1]
    if scale > MOST_SCALE or (scale > 1 and size != size_of(y)):
        raise ValueError(f"The targets' size, {size_of(y)}, must be 1 to {MOST_SCALE} times the images', {size_of(x)}.")
    model = UNet(_with_levels(arch), x.shape[1], n_out, size, pretrained, of_timm, detail, scale)
    learn = _learner(dls, model, x, target, bool(pretrained), options)
    if detail and isinstance(target, Picture) and y[0].numel() == n_out * math.prod(size):
        x, y = learn.dls.train.split(learn.dls.train.showcase(_SAMPLE))
        model.start_from_the_input(x[0], y.reshape(-1, n_out, *size))
    return learn


def encoder_groups(model: nn.Module) -> list[list[nn.Parameter]]:
    """The early half of the encoder, its late half, and the new layers."""
    encoder = list(model.get_submodule("encoder").parameters())
    known, half = set(map(id, encoder)), len(encoder) // 2
    return [encoder[:half], encoder[half:], [p for p in model.parameters() if id(p) not in known]]


def _with_levels(arch: Architecture) -> str:
    if (name := timm_name(arch)) is None:
        raise ValueError(
            "Masks, pictures and points need an encoder's feature maps, which learnkit takes only from timm. Pass a "
            "timm name, such as 'resnet18', 'convnext_tiny' or 'vit_small_patch14_dinov2'."
        )
    return name


def _sample(dls: DataLoaders, options: dict[str, Any]) -> tuple[Tensor, Tensor, Target]:
    if not isinstance(dls, DataLoaders):
        raise TypeError(f"The first argument is a DataLoaders, not a {type(dls).__name__}.")
    if isinstance(dls.target, Boxes):
        raise ValueError(
            "For boxes, give Learner one of torchvision's detectors, with num_classes=len(dls.vocab), and "
            "torchmetrics' MeanAveragePrecision() as its metric."
        )
    inputs, y = dls.train.split(dls.train.first(1))
    if not (isinstance(inputs, tuple) and len(inputs) == 1 and getattr(inputs[0], "ndim", 0) == 4):
        raise ValueError("A vision model needs batches (x, y), with x of shape (items, channels, height, width).")
    if not isinstance(y, Tensor):
        raise ValueError("A ready-made vision model has one head, for one target. Give Learner a model of your own.")
    return inputs[0], y, dls.target_for(options.get("loss_func"))


def _n_classes(target: Target) -> int:
    if target.vocab is None:
        raise ValueError("The number of classes is not known. Pass vocab= to the DataLoaders, or n_out= here.")
    return len(target.vocab)


def _learner(
    dls: DataLoaders, model: Classifier | UNet, x: Tensor, target: Target, pretrained: bool, options: dict[str, Any]
) -> PretrainedLearner:
    learn = TimmLearner(dls, model, **{"splitter": encoder_groups, "metrics": usual_metric(target), **options})
    if dls.normalize is None and _needs_normalization(dls, pretrained):
        learn.dls = dls.view(learn, normalize=_normalization(model.encoder, x.shape[1]))
    learn.pretrained = pretrained
    return learn.freeze() if pretrained else learn


def _needs_normalization(dls: DataLoaders, pretrained: bool) -> bool:
    """A user's own dataset may have normalized its images already. Resizing takes a few values just past 0..1."""
    train = dls.train
    if getattr(dls.preprocess, "pixels", False) and not train.tfms:
        return True
    n = 0 if train.dataset is None or train.source.is_stream or train.tfms else train.n_items or 0
    x = train.split(train.take(evenly_spaced(_SAMPLE, n)) if n else train.first(_SAMPLE))[0][0]
    if x.is_floating_point() and ((x < -0.1) | (x > 1.1)).float().mean() < 0.01:
        return True
    if pretrained:
        say(
            f"The images' values run from {float(x.min()):.3g} to {float(x.max()):.3g}, not from 0 to 1, so they are "
            "taken to be normalized already. If they are not, pass normalize= to the DataLoaders."
        )
    return False


def _normalization(encoder: Any, n_channels: int) -> Normalize:
    """The statistics that the encoder's weights were trained with."""
    if encoder.pretrained_cfg is None:
        raise ValueError(
            "This model comes with no image processor for colour images, so its normalization is not known. Save one "
            "in the model's folder, or pass normalize=Normalize(mean, std) to the loaders."
        )
    mean, std = (torch.tensor(encoder.pretrained_cfg[key], dtype=torch.float64) for key in ("mean", "std"))
    return Normalize(mean, std, axis=-3) if len(mean) == n_channels else Normalize(mean.mean(), std.mean())
