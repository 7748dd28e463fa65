"""From a source's batch to the model's: checks, the move to the device, transforms and normalization."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from learnkit._utils.tree import map_tensors, tensors
from learnkit.data.batches import as_batch, join_batch, split_batch, to_device, to_half
from learnkit.data.gpu_cache import GpuCache
from learnkit.data.model_limits import check_ids, check_labels_for_own_loss, count_classes, has_tables
from learnkit.data.setting import Setting, Transform
from learnkit.data.targets.heads import Heads
from learnkit.data.targets.kinds import Category, Picture, Target, check_labels
from learnkit.data.targets.losses import ignored_by


class Preparation:
    """Prepares the batches of one epoch. The device is read once; the transforms and the normalization may change.

    has_target: whether a batch from the source holds a target.
    for_loss: the labels are checked against the vocabulary.
    may_refill: as for `to_device`.
    """

    def __init__(
        self,
        setting: Setting,
        tfms: list[Transform],
        has_target: Callable[[Any], bool],
        for_loss: bool = True,
        may_refill: bool = True,
    ) -> None:
        self.setting, self.tfms, self.has_target, self.may_refill = setting, tfms, has_target, may_refill
        self.device, self.pixels = setting.live.device, setting.pixels
        self.stays_on_host = self.device is None or self.device.type == "cpu"
        self.gpu = self.device if self.device is not None and self.device.type == "cuda" else None
        self.checks_labels = for_loss and not self.stays_on_host
        model = getattr(setting.owner, "model", None)
        self.model: Any = model if has_tables(model) else None
        self.n_classes = None if self.model is None else count_classes(self.model)
        self.labelled: bool | None = None

    def start_pass(self, cache: GpuCache) -> None:
        """Give a source's cache its share of the GPU's memory for this epoch."""
        # A custom step, or one of several ranks, cannot be tried again after the data has given way.
        has_ranks = dist.is_available() and dist.is_initialized()
        can_retry = not (has_ranks or getattr(self.setting.owner, "has_custom_step", False))
        cache.start_pass(self.setting.gpu_share if can_retry else self.setting.gpu_share / 10)
        self.setting.gpu_caches.add(cache)

    def is_ready(self, batch: Any) -> bool:
        has_work = self.tfms or self.setting.normalize or self.pixels or self.model is not None
        return not has_work and self.stays_on_host and _are_host_tensors(batch)

    def __call__(self, batch: Any, moved: Any = None) -> Any:
        """moved: the same batch, if that is on the device already. `batch` is then only checked."""
        if self.is_ready(batch):
            return batch
        normalize, stays = self.setting.normalize, self.stays_on_host and _are_host_tensors(batch)
        batch, tfms = as_batch(batch), [f for f in self.tfms if f is not to_half]
        if self.labelled is None:
            self.labelled = self.has_target(batch)
        # A transform may change the labels and the ids, so only the step can check those.
        if self.labelled and not stays:
            batch = self._with_class_indices(batch, check=self.checks_labels and not tfms)
        if self.model is not None and not tfms:
            self._check_against_model(batch)
        # MPS has no float64, and large raw values need it until they are normalized.
        on_mps = self.device is not None and self.device.type == "mps"
        move_last = on_mps and any(t.dtype == torch.float64 for t in tensors(batch))
        if moved is not None:
            batch = moved
        elif self.device is not None and not (stays or move_last):
            batch = to_device(batch, self.device, self.may_refill)
        if self.pixels:
            inputs, y = self._split(batch)
            y = _each_target(_from_pixels, self.setting.target, y)
            batch = join_batch(batch, map_tensors(_scale_pixels, inputs), y)
        for f in tfms:
            if (batch := f(batch)) is None:
                raise TypeError(f"The transform {getattr(f, '__name__', f)} returned None. It must return the batch.")
            batch = as_batch(batch)
        if normalize is not None:
            inputs, y = self._split(batch)
            batch = join_batch(batch, normalize.encode_inputs(inputs), y)
        return to_device(batch, self.device) if move_last else batch

    def _split(self, batch: Any) -> tuple[Any, Any]:
        return split_batch(batch, bool(self.labelled), self.setting.n_inp)

    def _check_against_model(self, batch: Any) -> None:
        inputs, y = self._split(batch)
        check_ids(self.model, inputs)
        model_gets_labels = isinstance(batch, Mapping) or self.setting.owner.loss_func is None
        if self.n_classes and model_gets_labels:
            check_labels_for_own_loss(y, self.n_classes)

    def _with_class_indices(self, batch: Any, check: bool) -> Any:
        """Class names become indices. With `check`, an index that has no name is an error."""
        setting = self.setting
        if setting.vocab is None and not isinstance(setting.target, Heads):
            return batch
        inputs, y = self._split(batch)
        target = setting.target or setting.inferred
        if target is None and len(batch) > len(inputs) + 1:
            target = Heads.unknown(len(y), setting.vocab)

        def as_indices(kind: Target | None, y: Any) -> Any:
            vocab = kind.vocab if kind and isinstance(target, Heads) else setting.vocab
            if vocab is not None and isinstance(y, (list, tuple)) and y and isinstance(y[0], str):
                return torch.stack([torch.as_tensor((kind or Category(vocab)).encode(label)) for label in y])
            if check and vocab is not None and isinstance(kind, Category) and isinstance(y, Tensor) and y.is_cpu:
                of_loss = ignored_by(getattr(setting.owner, "loss_func", None))
                check_labels(y, len(vocab), of_loss if kind.ignore_index == -100 else kind.ignore_index)
            return y

        labels = _each_target(as_indices, target, y)
        return batch if labels is y else join_batch(batch, inputs, labels)


def _are_host_tensors(batch: Any) -> bool:
    """Whether this is the common batch of plain CPU tensors. It is asked at every step, so it avoids generators."""
    if type(batch) is not tuple and type(batch) is not list:
        return False
    for part in batch:  # noqa: SIM110
        if type(part) is not Tensor or not part.is_cpu:
            return False
    return True


def _each_target(f: Callable[[Target | None, Any], Any], target: Target | None, y: Any) -> Any:
    """`f(kind, y)` for the one target, or for that of each head. If nothing changes, the result is `y` itself."""
    if not isinstance(target, Heads) or y is None:
        return f(target, y)
    target.check_count(y)
    parts = tuple(map(f, target.kinds, y))
    return y if all(new is old for new, old in zip(parts, y, strict=True)) else parts


def _from_pixels(target: Target | None, y: Any) -> Any:
    return map_tensors(_scale_pixels if isinstance(target, Picture) else _to_int64, y)


def _scale_pixels(x: Tensor) -> Tensor:
    return x.float().div_(255) if x.dtype == torch.uint8 else x


def _to_int64(y: Tensor) -> Tensor:
    return y.long() if y.dtype in (torch.uint8, torch.int16, torch.int32) else y
