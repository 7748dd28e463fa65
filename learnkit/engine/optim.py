"""Parameter groups, freezing, and building the optimizer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from learnkit._utils.torch_private import recheck_when_compiled
from learnkit._utils.tree import HALVES
from learnkit.precision.by_hand import params_of
from learnkit.precision.record import Form
from learnkit.precision.switch import NORMS, in_form

Splitter = Callable[[nn.Module], Iterable[Any]]
OptFunc = Callable[..., Optimizer]
PerGroup = float | slice | Sequence[float]
"""One value, one for each group, `slice(lo, hi)` spread evenly in ratio, or `slice(hi)` with a tenth for the rest."""


def split(model: nn.Module, splitter: Splitter | None) -> list[list[nn.Parameter]]:
    """The parameters in groups, from the input to the head. Any that the splitter leaves out join the last."""
    left = dict.fromkeys(model.parameters())
    groups = []
    for part in [model] if splitter is None else splitter(model):
        groups.append([p for p in dict.fromkeys(_parameters(part)) if p in left])
        for p in groups[-1]:
            del left[p]
    if not groups:
        raise ValueError("The splitter returned no groups. Return a list such as [model.body, model.head].")
    groups[-1] += left
    return groups


def _parameters(part: Any) -> list[nn.Parameter]:
    if isinstance(part, nn.Module):
        return list(part.parameters())
    if isinstance(part, nn.Parameter):
        return [part]
    if not isinstance(part, Iterable) or isinstance(part, (str, Tensor)):
        raise TypeError(f"A splitter's groups are modules, parameters or lists of those, not a {type(part).__name__}.")
    return [p for item in part for p in _parameters(item)]


def freeze_to(model: nn.Module, splitter: Splitter | None, n: int, train_norms: bool) -> None:
    groups = split(model, splitter)
    if not -len(groups) <= n <= len(groups):
        raise ValueError(f"Cannot freeze to group {n}: the model has {len(groups)}. Pass splitter= for more.")
    norms = {p for m in model.modules() if train_norms and isinstance(m, NORMS) for p in m.parameters()}
    frozen = {p for group in groups[:n] for p in group} - norms
    for p in model.parameters():
        p.requires_grad_(p not in frozen and (p.is_floating_point() or p.is_complex()))
    for module in model.modules():
        recheck_when_compiled(module)


def default_optimizer(groups: list[dict[str, Any]], lr: float) -> Optimizer:
    """Fused AdamW, with no decay on norms and biases."""
    parts = [
        {**group, "params": params, **({} if decays else {"weight_decay": 0.0, "decays": False})}
        for group in groups
        for decays in (True, False)
        if (params := [p for p in group["params"] if (p.ndim > 1) == decays])
    ]
    fusable = all(p.is_floating_point() and p.device.type in ("cpu", "cuda", "mps") for g in parts for p in g["params"])
    return torch.optim.AdamW(parts, lr, fused=fusable or None)


def build(
    model: nn.Module, splitter: Splitter | None, opt_func: OptFunc, lr: float, old: Optimizer | None
) -> Optimizer:
    """An optimizer that takes over `old`'s state. It is given fp32 weights, since some make their state at once."""
    with in_form(model, Form.TRAINING):
        groups = split(model, splitter)
        parts = [{"params": params, "group": i, "n_groups": len(groups)} for i, params in enumerate(groups) if params]
        if not parts:
            raise ValueError("The model has no parameters to train.")
        opt = opt_func(parts, lr=lr)
    if not isinstance(opt, Optimizer):
        raise TypeError(f"opt_func must be a torch.optim class or a partial of one, but it made {type(opt).__name__}.")
    if old is not None:
        opt.state.update({p: old.state[p] for params in groups for p in params if p in old.state})
    if isinstance(opt, (torch.optim.Adam, torch.optim.RMSprop)) and any(
        getattr(m, "sparse", 0) is True for m in model.modules()
    ):
        opt.register_step_pre_hook(_densify)
    return opt


def _densify(opt: Optimizer, *call: Any) -> None:
    for p in params_of(opt):
        if p.grad is not None and p.grad.is_sparse:
            p.grad = p.grad.to_dense()


def align_state(opt: Optimizer) -> None:
    """Have the state follow weights that were moved or laid out anew. Fused optimizers would ignore its strides."""
    for group in opt.param_groups:
        for p in group["params"]:
            state, dtype = opt.state.get(p, {}), torch.float32 if p.dtype in HALVES else p.dtype
            for key, value in state.items():
                if not isinstance(value, Tensor) or value.layout != torch.strided:
                    continue
                if key == "step":
                    state[key] = value.to(p.device) if group.get("fused") or group.get("capturable") else value
                elif value.shape == p.shape:
                    own = dtype if value.is_floating_point() else value.dtype  # 8-bit optimizers keep integers.
                    if (value.stride(), value.device, value.dtype) != (p.stride(), p.device, own):
                        state[key] = torch.empty_like(p, dtype=own).copy_(value)


def per_group(opt: Optimizer, value: PerGroup, name: str = "lr") -> list[float]:
    """A value for each of `opt.param_groups`, of which the default optimizer has two for each of the splitter's."""
    n = opt.param_groups[0].get("n_groups", len(opt.param_groups))
    if isinstance(value, slice):
        lo, hi = value.start, value.stop
        if not all(end is not None and end > 0 for end in (hi, hi if lo is None else lo)):
            raise ValueError(f"{name} must be slice(hi) or slice(lo, hi) with numbers above 0, not {value}.")
        values = [hi / 10 if lo is None else lo * (hi / lo) ** (i / (n - 1)) for i in range(n - 1)] + [hi]
    else:
        values = list(value) if isinstance(value, Iterable) and getattr(value, "ndim", None) != 0 else [value] * n
    if len(values) != n:
        raise ValueError(f"{name} has {len(values)} values, but the model has {n} parameter groups.")
    if any(isinstance(v, str) or not 0 <= v < float("inf") for v in values):
        raise ValueError(f"{name} must be a finite number that is not negative, but is {value!r}.")
    return [float(values[min(group.get("group", i), n - 1)]) for i, group in enumerate(opt.param_groups)]


def set_hypers(opt: Optimizer, lr: PerGroup, wd: PerGroup | None) -> None:
    """`wd=None` is the optimizer's own decay."""
    lrs = per_group(opt, lr)
    if wd is not None and "weight_decay" not in opt.defaults:
        raise ValueError(f"{type(opt).__name__} has no weight decay. Leave wd=None.")
    decays = [None] * len(lrs) if wd is None else per_group(opt, wd, "wd")
    for group, rate, decay in zip(opt.param_groups, lrs, decays, strict=True):
        group["lr"] = rate
        if decay is not None and group.get("decays", True):
            group.setdefault("own_weight_decay", group["weight_decay"])
            group["weight_decay"] = decay
        elif "own_weight_decay" in group:
            group["weight_decay"] = group.pop("own_weight_decay")
