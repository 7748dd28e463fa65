"""A second device for machines without one: "meta" tensors whose values are kept on the CPU behind their backs."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

META, aten = torch.device("meta"), torch.ops.aten
MAY_MIX = {aten.copy_, aten._foreach_copy_, aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}


class Values(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = {}

    def on_cpu(self, t):
        if not t.is_meta:
            return t
        storage = t.untyped_storage()
        _, values = self.storages.setdefault(storage._cdata, (storage, torch.UntypedStorage(storage.nbytes())))
        return torch.empty(0, dtype=t.dtype).set_(values, t.storage_offset(), t.shape, t.stride())

    def on_meta(self, t):
        moved = torch.empty_like(t, device=META)
        self.on_cpu(moved).copy_(t)
        return moved

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        there = any(t.is_meta for t in given)
        if func.is_view or torch.Tag.inplace_view in func.tags or not (there or kwargs.get("device") == META):
            return func(*args, **kwargs)
        stray = any(t.is_cpu and t.ndim for t in given) or (func._schema.is_mutable and given[0].is_cpu)
        if there and stray and func.overloadpacket not in MAY_MIX:
            raise RuntimeError(f"{func} was given tensors on two devices")
        stays = (kwargs.get("device") or META) == META
        wide_args, options = tree_map_only(torch.Tensor, self.on_cpu, (args, kwargs))
        result = func(*wide_args, **options | ({"device": "cpu"} if kwargs.get("device") else {}))
        originals = dict(zip(map(id, tree_leaves((wide_args, options))), tree_leaves((args, kwargs)), strict=True))
        moved = lambda t: originals[id(t)] if id(t) in originals else self.on_meta(t) if stays else t  # noqa: E731
        return tree_map_only(torch.Tensor, moved, result)


class Literals(TorchFunctionMode):
    """torch does not copy Python numbers to the meta device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == META and not torch.is_tensor(args[0]):
            return func(*args, **kwargs | {"device": "cpu"}).to(META)
        return func(*args, **kwargs)


@contextmanager
def other_device():
    def as_cpu(f):
        return lambda *args, **kwargs: f(*("cpu" if arg == "meta" else arg for arg in args), **kwargs)

    autocasts = {
        name: as_cpu(getattr(torch, name)) for name in ("autocast", "is_autocast_enabled", "get_autocast_dtype")
    }
    with mock.patch.multiple(torch, **autocasts), Values(), Literals():
        yield META
