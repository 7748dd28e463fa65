"""Get and load a model's weights, and explain a mismatch. Names have no `_orig_mod`, whatever is compiled."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils import shards
from learnkit._utils.storable import storable
from learnkit._utils.torch_private import module_versions, own_buffers, plain_name, set_module_versions
from learnkit.precision.autocast import widen
from learnkit.precision.masters import lend
from learnkit.state.modules import device_of


class MismatchError(ValueError):
    """Weights do not fit a model. The message is a clause for the caller's own error."""

    def __init__(self, differences: Sequence[str], some_fit: bool = False) -> None:
        super().__init__("; ".join(differences))
        self.some_fit = some_fit


def weights_of(model: nn.Module, without: Collection[str] = ()) -> dict[str, Any]:
    own = model.state_dict(keep_vars=bool(without))  # Else it would make the master of each weight that is left out.
    weights = OrderedDict(
        (plain_name(key), storable(lend(value) if isinstance(value, nn.Parameter) else value, f"The model's {key}"))
        for key, value in own.items()
        if not _belongs_to(key, without)
    )
    set_module_versions(weights, {plain_name(name): version for name, version in module_versions(own).items()})
    return weights


def _belongs_to(key: str, params: Collection[str]) -> bool:
    """A quantized weight has further entries, such as `weight.absmax`."""
    name = plain_name(key)
    return name in params or f"{name.partition('.weight.')[0]}.weight" in params


def load_weights(
    model: nn.Module, saved: Mapping[str, Any], strict: bool = True, without: Collection[str] = ()
) -> list[str]:
    """Copy `saved` into the model, and return what did not match. After an error the model is partly loaded."""
    own = model.state_dict(keep_vars=True)
    weights = _under_own_names(own, saved)
    mismatches = {key: text for key, t in own.items() if key in weights and (text := _mismatch(key, t, weights[key]))}
    for key in mismatches:
        del weights[key]
    _tie(own, weights)
    weights.update({key: shards.like(value, own.get(key)) for key, value in weights.items()})
    found = model.load_state_dict(weights, strict=False)
    differences = [some(list(mismatches.values()), "; ")] if mismatches else []
    if missing := [
        plain_name(key) for key in found.missing_keys if key not in mismatches and not _belongs_to(key, without)
    ]:
        differences.append(f"the file lacks {some(missing)}")
    if found.unexpected_keys:
        differences.append(f"the model lacks {some(found.unexpected_keys)}")
    some_fit = len(found.missing_keys) < len(own)
    if differences and (strict or not some_fit):
        raise MismatchError(differences, some_fit)
    return differences


def load_constants(model: nn.Module, constants: Mapping[str, Tensor]) -> None:
    """Load tensors that `state_dict` leaves out: plain attributes, and buffers that are not persistent."""
    modules = {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
    for name, value in constants.items():
        owner, _, leaf = name.rpartition(".")
        for table in (own_buffers(modules[owner]), vars(modules[owner])) if owner in modules else ():
            if leaf in table and isinstance(table[leaf], Tensor | None):
                device = device_of(model) if table[leaf] is None else table[leaf].device
                table[leaf] = widen(value.to(device, copy=True))


def _under_own_names(own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    own_key = {plain_name(key): key for key in own}
    # DistributedDataParallel puts "module." before every name.
    wrapped = all(key.startswith("module.") and plain_name(key) not in own_key for key in saved)

    def plain(name: str) -> str:
        return plain_name(name.removeprefix("module").removeprefix(".") if wrapped else name)

    weights = OrderedDict((own_key.get(plain(key), plain(key)), value) for key, value in saved.items())
    for key, t in own.items():  # Sparse tensors may be saved in another sparse layout.
        if _is_sparse(t) and _is_sparse(weights.get(key)):
            weights[key] = weights[key].to_sparse(layout=t.layout)
    versions = {plain(name): version for name, version in module_versions(saved).items()}
    set_module_versions(weights, {name: versions.get(plain_name(name), v) for name, v in module_versions(own).items()})
    return weights


def _mismatch(key: str, own: Any, saved: Any) -> str | None:
    """The shapes of buffers are left to torch, since some modules resize theirs as they load."""
    if not isinstance(own, Tensor) or key.endswith("_extra_state"):
        return None
    if not isinstance(saved, Tensor) or (_is_sparse(own), own.is_complex()) != (_is_sparse(saved), saved.is_complex()):
        return f"{plain_name(key)} is of another kind in the file than in the model, where it is {own.dtype}"
    if isinstance(own, nn.Parameter) and not nn.parameter.is_lazy(own) and saved.shape != own.shape:
        return f"{plain_name(key)} is {tuple(saved.shape)} in the file and {tuple(own.shape)} in the model"
    return None


def _is_sparse(t: Any) -> bool:
    return isinstance(t, Tensor) and not nn.parameter.is_lazy(t) and t.layout != torch.strided


def _tie(own: Mapping[str, Any], weights: dict[str, Any]) -> None:
    """A tied weight may be saved under just one of its names, but not with two values."""
    first: dict[int, str] = {}
    for key, p in own.items():
        if isinstance(p, nn.Parameter) and isinstance(weights.get(key), Tensor):
            other = first.setdefault(id(p), key)
            if other != key and not _same(weights[key], weights[other]):
                raise MismatchError([f"{other} and {key} are tied in the model, but differ in the file"])
    weights.update({key: weights[first[id(p)]] for key, p in own.items() if id(p) in first})


def _same(a: Tensor, b: Tensor) -> bool:
    return shards.local(a).float().allclose(shards.local(b).float(), 0, 0, equal_nan=True)


def some(names: Sequence[str], between: str = ", ") -> str:
    """The first three for a message, and how many more there are."""
    return between.join(name[:200] for name in names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
