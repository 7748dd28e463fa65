"""Parameter groups, freezing, and building the optimizer."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from learnkit._utils.params import params_of
from learnkit._utils.torch_private import plain_name, recheck_when_compiled
from learnkit._utils.tree import HALVES
from learnkit.engine.optim.optimizers import Optimizers, named_parts
from learnkit.precision.record import WeightMode
from learnkit.precision.switch import NORMS, weight_mode

Splitter = Callable[[nn.Module], Iterable[Any]]
OptFunc = Callable[..., Optimizer]
OptFuncs = OptFunc | Mapping[str, OptFunc]
PerGroup = float | slice | Sequence[float] | Mapping[str, Any]
"""One value, one for each group, `slice(lo, hi)` spread evenly in ratio, or `slice(hi)` with a tenth for the rest.

For a dict of optimizers, also a dict of those."""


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


def own_rate(opt_func: OptFuncs) -> PerGroup | None:
    """The rate for when the Learner is given none: a partial's, None if the optimizer needs none, and else 1e-3."""
    if isinstance(opt_func, Mapping):
        return {name: own_rate(part) for name, part in opt_func.items()}
    if isinstance(opt_func, partial):
        return opt_func.keywords.get("lr", own_rate(opt_func.func))
    rate = inspect.signature(opt_func).parameters.get("lr") if isinstance(opt_func, type) else None
    return None if rate is not None and rate.default is None else 1e-3


def build(
    model: nn.Module, splitter: Splitter | None, opt_func: OptFuncs, old: Optimizer | None, of_loss: list[nn.Parameter]
) -> Optimizer:
    """An optimizer that takes over `old`'s state. It is given fp32 weights, since some make their state at once.

    of_loss: the loss's parameters, which join the last group, unless `opt_func` names parts of the model.
    """
    with weight_mode(model, WeightMode.MASTER):
        groups, state = split(model, splitter), {} if old is None else old.state
        if not isinstance(opt_func, Mapping):
            return _build_one(model, [*groups[:-1], groups[-1] + of_loss], opt_func, state)
        named, parts = _named_parts(model), {}
        for name, make in opt_func.items():
            if name not in named:
                children = ", ".join(repr(child) for child in named if child and "." not in child)
                raise ValueError(f"opt_func names {name!r}, which is no submodule of the model. It has {children}.")
            own = set(_parameters(named[name]))
            parts[name] = _build_one(named[name], [[p for p in group if p in own] for group in groups], make, state)
        return Optimizers(parts)


def _named_parts(model: nn.Module) -> dict[str, Any]:
    """What `opt_func` can name: modules, and single parameters such as a temperature."""
    return {plain_name(name): part for name, part in (*model.named_modules(), *model.named_parameters())}


def _build_one(
    model: nn.Module | Tensor, groups: list[list[nn.Parameter]], opt_func: OptFunc, state: Mapping[Tensor, Any]
) -> Optimizer:
    parts = [{"params": params, "group": i, "n_groups": len(groups)} for i, params in enumerate(groups) if params]
    if not parts:
        raise ValueError(f"The {type(model).__name__} has no parameters to train.")
    if isinstance(opt_func, Optimizer):
        raise TypeError("opt_func takes torch.optim classes or partials. Optimizers that are made go in learn.opt.")
    opt = opt_func(parts, lr=own_rate(opt_func))
    if not isinstance(opt, Optimizer):
        raise TypeError(f"opt_func must be a torch.optim class or a partial of one, but it made {type(opt).__name__}.")
    opt.state.update({p: state[p] for params in groups for p in params if p in state})
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if isinstance(opt, (torch.optim.Adam, torch.optim.RMSprop)) and any(
        getattr(m, "sparse", 0) is True for m in modules
    ):
        opt.register_step_pre_hook(_densify)
    return opt


def lacks_layers(opt: Optimizer, model: nn.Module, opt_func: OptFuncs, of_loss: list[nn.Parameter]) -> bool:
    """Whether `build` would now put more into the optimizer."""
    held = set(params_of(opt))
    if not isinstance(opt_func, Mapping):
        return not held.issuperset([*model.parameters(), *of_loss])
    named = _named_parts(model)
    return any(name not in named or not held.issuperset(_parameters(named[name])) for name in opt_func)


def _densify(opt: Optimizer, *call: Any) -> None:
    for p in params_of(opt):
        if p.grad is not None and p.grad.is_sparse:
            p.grad = p.grad.to_dense()


def align_state(opt: Optimizer) -> None:
    """Have the state follow weights that were moved or laid out anew. Fused optimizers would ignore its strides."""
    states = opt.state
    for group in opt.param_groups:
        for p in group["params"]:
            state, dtype = states.get(p, {}), torch.float32 if p.dtype in HALVES else p.dtype
            for key, value in state.items():
                if type(value) is not Tensor or value.layout != torch.strided:
                    continue
                if key == "step":
                    state[key] = value.to(p.device) if group.get("fused") or group.get("capturable") else value
                elif value.shape == p.shape:
                    own = dtype if value.is_floating_point() else value.dtype  # 8-bit optimizers keep integers.
                    if (value.stride(), value.device, value.dtype) != (p.stride(), p.device, own):
                        state[key] = torch.empty_like(p, dtype=own).copy_(value)


def per_group(opt: Optimizer, value: PerGroup | None, name: str = "lr") -> list[float]:
    """A value for each of `opt.param_groups`, of which the default optimizer has two for each of the splitter's."""
    if isinstance(value, Mapping):
        if value.keys() != (parts := named_parts(opt)).keys():
            raise ValueError(f"{name} names {list(value)}, but the optimizers are {list(parts)}. Name each of them.")
        return [each for key, part in parts.items() for each in per_group(part, value[key], name)]
    if value is None or (isinstance(value, list) and None in value):
        raise ValueError(f"{type(opt).__name__} sets its own rate, so there is none to schedule. Use fit.")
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


def rate_of(group: Mapping[str, Any]) -> float:
    """NaN for an optimizer that sets its own."""
    rate = group.get("lr")
    return math.nan if rate is None else float(rate)


def rates_of(opt: Optimizer) -> PerGroup:
    """Those that it has now, as `set_hypers` takes them."""
    if parts := named_parts(opt):
        return {name: rates_of(part) for name, part in parts.items()}
    return [None if group.get("lr") is None else rate_of(group) for group in opt.param_groups]  # type: ignore[misc]


def set_rate(group: dict[str, Any], rate: float) -> None:
    """Some optimizers need their rate in a tensor. A new one, since groups may share theirs."""
    group["lr"] = torch.full_like(old, rate) if isinstance(old := group.get("lr"), Tensor) else rate


def _set_rates(opt: Optimizer, lr: PerGroup | None) -> None:
    if isinstance(lr, Mapping) and lr.keys() == (parts := named_parts(opt)).keys():
        for name, part in parts.items():
            _set_rates(part, lr[name])
    elif lr is not None:
        unset = (
            [rate is None for rate in lr] if isinstance(lr, list) and None in lr else [False] * len(opt.param_groups)
        )
        rates = per_group(opt, [rate or 0.0 for rate in lr] if isinstance(lr, list) else lr)
        for group, rate, is_unset in zip(opt.param_groups, rates, unset, strict=True):
            if is_unset:
                continue
            if group.get("relative_step"):
                raise ValueError("This optimizer sets its own rate. To give it one, pass it relative_step=False.")
            set_rate(group, rate)
            if "initial_lr" in group and "max_lr" not in group:  # The next scheduler would start from an earlier one's.
                group["initial_lr"] = rate


def set_hypers(opt: Optimizer, lr: PerGroup | None, wd: PerGroup | None) -> None:
    """None is the optimizer's own rate or decay."""
    if wd is not None and "weight_decay" not in opt.defaults:
        raise ValueError(f"{type(opt).__name__} has no weight decay. Leave wd=None.")
    decays = [None] * len(opt.param_groups) if wd is None else per_group(opt, wd, "wd")
    _set_rates(opt, lr)
    for group, decay in zip(opt.param_groups, decays, strict=True):
        if decay is not None and group.get("decays", True):
            group.setdefault("own_weight_decay", group["weight_decay"])
            group["weight_decay"] = decay
        elif "own_weight_decay" in group:
            group["weight_decay"] = group.pop("own_weight_decay")


def untrained(model: nn.Module, opt: Optimizer) -> list[str]:
    """The names of the parameters that are neither frozen nor in `opt`."""
    held = set(params_of(opt))
    return [plain_name(name) for name, p in model.named_parameters() if p.requires_grad and p not in held]
