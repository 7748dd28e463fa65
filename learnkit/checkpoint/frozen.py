"""Files that leave out frozen weights. They hold a checksum of each, which loading compares with the model's."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.shards import whole
from learnkit._utils.torch_private import plain_name
from learnkit.checkpoint.file_format import CheckpointError
from learnkit.checkpoint.state_dicts import some
from learnkit.precision.masters import exact_values
from learnkit.state.checksum import crc32

Checksums = dict[str, int]

_PUBLISHED = "_learnkit_published"
_PIECE = 2**20


def mark_as_published(model: nn.Module, new: Iterable[str] = ()) -> None:
    """Declare that the frozen weights can be downloaded again, so files may leave them out while they are unchanged.

    new: substrings of the names of newly initialized weights, which are always saved.
    """
    parts = list(new)
    names = [name for name in _frozen(model) if not any(part in name for part in parts)]
    vars(model)[_PUBLISHED] = _checksums(model, names)


def left_out(model: nn.Module, with_frozen: bool | None) -> Checksums:
    """The checksums of the weights to leave out. With `with_frozen=None`, only unchanged published weights."""
    published: Checksums = vars(model).get(_PUBLISHED, {})
    if with_frozen or (with_frozen is None and not published):
        return {}
    found = _checksums(model, [name for name in _frozen(model) if with_frozen is False or name in published])
    return {name: value for name, value in found.items() if with_frozen is False or published[name] == value}


def edited(model: nn.Module) -> list[str]:
    """The published weights that have other values now."""
    published: Checksums = vars(model).get(_PUBLISHED, {})
    return [name for name, value in _checksums(model, published).items() if published[name] != value]


def check_same(model: nn.Module, saved: Mapping[str, Any]) -> None:
    own = _checksums(model, saved)
    if other := [name for name in saved if own.get(name) != saved[name]]:
        raise CheckpointError(
            f"it leaves out the frozen weights, and this model's are not those it was trained on: {some(other)}. "
            "Build the learner from the same pretrained model, with the same options"
        )


def _frozen(model: nn.Module) -> list[str]:
    return [plain_name(name) for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad]


def _checksums(model: nn.Module, names: Iterable[str]) -> Checksums:
    params = {plain_name(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    dense = {name: params[name] for name in names if name in params and params[name].layout == torch.strided}
    of_each = {p: _checksum(p) for p in dict.fromkeys(dense.values())}
    return {name: of_each[p] for name, p in dense.items()}


def _checksum(p: Tensor) -> int:
    """The same in any precision and on any device."""
    crc = crc32(str(tuple(p.shape)))
    for piece in torch.split(whole(exact_values(p, spare_gpu=True)).reshape(-1), _PIECE):
        crc = crc32(piece.cpu().float() + 0.0 if piece.is_floating_point() else piece, start=crc)  # -0.0 becomes 0.0.
    return crc
