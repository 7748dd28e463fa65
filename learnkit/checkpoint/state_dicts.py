"""A model's weights under plain names, whichever of its parts are compiled. Call these inside `exact_weights`."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from learnkit._utils.storable import storable
from learnkit._utils.torch_private import module_versions, plain_name, set_module_versions
from learnkit.checkpoint.file_format import CheckpointError


def weights_of(model: nn.Module) -> dict[str, Any]:
    own = model.state_dict()
    weights = OrderedDict((plain_name(key), storable(value, f"The model's {key}")) for key, value in own.items())
    set_module_versions(weights, {plain_name(name): version for name, version in module_versions(own).items()})
    return weights


def put_weights(model: nn.Module, saved: Mapping[str, Any], strict: bool) -> list[str]:
    """Copy `saved` into the model, and return what did not match. After an error the model is partly loaded."""
    own = model.state_dict(keep_vars=True)
    own_key = {plain_name(key): key for key in own}
    # DistributedDataParallel puts "module." before every name.
    wrapped = all(key.startswith("module.") and plain_name(key) not in own_key for key in saved)

    def plain(name: str) -> str:
        return plain_name(name.removeprefix("module").removeprefix(".") if wrapped else name)

    weights = OrderedDict((own_key.get(plain(key), plain(key)), value) for key, value in saved.items())
    versions = {plain(name): version for name, version in module_versions(saved).items()}
    set_module_versions(weights, {name: versions.get(plain_name(name), v) for name, v in module_versions(own).items()})
    misfits = _take_out_misfits(own, weights)
    _tie(own, weights)
    found = model.load_state_dict(weights, strict=False)
    missing = [plain_name(key) for key in found.missing_keys if key not in misfits]
    differences = [some(list(misfits.values()), "; ")] * bool(misfits)
    differences += [f"the file lacks {some(missing)}"] * bool(missing)
    differences += [f"the model lacks {some(found.unexpected_keys)}"] * bool(found.unexpected_keys)
    if differences and (strict or len(found.missing_keys) == len(own)):
        hint = ". To load only the weights that match, pass strict=False" * (len(found.missing_keys) < len(own))
        raise CheckpointError(f"it is from another model: {'; '.join(differences)}{hint}")
    return differences


def _take_out_misfits(own: Mapping[str, Any], weights: dict[str, Any]) -> dict[str, str]:
    """Buffers are left to torch, since some modules resize theirs as they load."""
    misfits = {}
    for key, p in own.items():
        sized = isinstance(p, nn.Parameter) and not nn.parameter.is_lazy(p) and isinstance(weights.get(key), Tensor)
        if sized and (shape := weights[key].shape) != p.shape:
            misfits[key] = f"{plain_name(key)} is {tuple(shape)} in the file and {tuple(p.shape)} in the model"
            del weights[key]
    return misfits


def _tie(own: Mapping[str, Any], weights: dict[str, Any]) -> None:
    """A tied weight may be saved under just one of its names, but not with two values."""
    first: dict[int, str] = {}
    for key, p in own.items():
        if isinstance(p, nn.Parameter) and isinstance(weights.get(key), Tensor):
            other = first.setdefault(id(p), key)
            if other != key and not weights[key].float().allclose(weights[other].float(), 0, 0, equal_nan=True):
                raise CheckpointError(f"{other} and {key} are tied in the model, but differ in the file")
    weights.update({key: weights[first[id(p)]] for key, p in own.items() if id(p) in first})


def some(names: Sequence[str], between: str = ", ") -> str:
    return between.join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
