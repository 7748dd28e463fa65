"""An optimizer's state by parameter name, so that it loads whatever the grouping."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from learnkit._utils import shards
from learnkit._utils.params import params_of
from learnkit._utils.storable import storable
from learnkit._utils.torch_private import plain_name
from learnkit._utils.tree import map_tensors
from learnkit.checkpoint.file_format import CheckpointError, State
from learnkit.engine.optim.groups import align_state
from learnkit.engine.optim.optimizers import Optimizers
from learnkit.precision.record import WeightMode
from learnkit.precision.switch import weight_mode

# These say how a step is computed on this machine, or which parameters a group has.
_LOCAL = {"params", "param_names", "fused", "foreach", "capturable", "differentiable", "group", "n_groups", "decays"}

# For each of torch's optimizers, a parameter's single numbers and its tensors of the parameter's shape.
_MOMENTS = ("exp_avg", "exp_avg_sq")
_STATE: dict[type[Optimizer], tuple[tuple[str, ...], tuple[str, ...]]] = {
    torch.optim.AdamW: (("step",), _MOMENTS),
    torch.optim.Adam: (("step",), _MOMENTS),
    torch.optim.RAdam: (("step",), _MOMENTS),
    torch.optim.SparseAdam: (("step",), _MOMENTS),
    torch.optim.NAdam: (("step", "mu_product"), _MOMENTS),
    torch.optim.Adamax: (("step",), ("exp_avg", "exp_inf")),
    torch.optim.Adadelta: (("step",), ("square_avg", "acc_delta")),
    torch.optim.Adagrad: (("step",), ("sum",)),
    torch.optim.Adafactor: (("step",), ()),
    torch.optim.ASGD: (("step", "eta", "mu"), ("ax",)),
    torch.optim.RMSprop: (("step",), ("square_avg",)),
    torch.optim.Rprop: (("step",), ("prev", "step_size")),
    torch.optim.SGD: ((), ()),
    torch.optim.Muon: ((), ()),
}
_STATE_OF_OPTIONS = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg", "momentum": "momentum_buffer"}


def kind_of(opt: Optimizer) -> str:
    """Optimizers of one kind keep the same state."""
    if isinstance(opt, Optimizers):
        return " and ".join(f"{kind_of(part)} as {key!r}" for key, part in opt.parts.items())
    name = "Adam" if type(opt) is torch.optim.AdamW else type(opt).__name__
    options = [key for key in ("amsgrad", "centered") if opt.defaults.get(key)]
    if isinstance(opt, torch.optim.RMSprop) and opt.defaults["momentum"]:
        options.append("momentum")
    return f"{name} with {' and '.join(options)}" if options else name


def names_in(opt: Optimizer, model: nn.Module) -> dict[Tensor, str]:
    """Parameters from outside the model, such as a loss's, are numbered."""
    names: dict[Tensor, str] = {p: plain_name(name) for name, p in model.named_parameters()}
    outside = [p for p in params_of(opt) if p not in names]
    return {p: names.get(p, "") for p in params_of(opt)} | {p: f"<outside {i}>" for i, p in enumerate(outside)}


def hypers_of(opt: Optimizer) -> list[dict[str, Any]]:
    groups = [
        {key: v for key, v in group.items() if key not in _LOCAL and not callable(v)} for group in opt.param_groups
    ]
    return storable(groups, "A parameter group")  # type: ignore[no-any-return]


def optimizer_state(opt: Optimizer, model: nn.Module) -> State:
    if isinstance(opt, Optimizers):
        return {"kind": kind_of(opt), "parts": [optimizer_state(part, model) for part in opt.parts.values()]}
    names = names_in(opt, model)
    state = {names.get(key, key): value for key, value in opt.state.items() if key in names or isinstance(key, str)}
    return {
        "kind": kind_of(opt),
        "state": storable(state, "The optimizer's state"),
        "shared": [key for key in opt.state if isinstance(key, str)],
        "shapes": {name: tuple(p.shape) for p, name in names.items()},
        "groups": hypers_of(opt),
        "outside": {name: p.detach() for p, name in names.items() if name.startswith("<")},
    }


def load_optimizer_state(opt: Optimizer, model: nn.Module, saved: State | None, hypers: bool) -> None:
    """None clears the state. Without `hypers`, what the optimizer's constructor takes stays as the user set it."""
    if isinstance(opt, Optimizers):
        for i, part in enumerate(opt.parts.values()):
            load_optimizer_state(part, model, saved and saved["parts"][i], hypers)
        return
    names, own = names_in(opt, model), opt.state_dict()
    own["state"] = {}
    if saved is not None:
        numbers = dict(zip(params_of(opt), (i for group in own["param_groups"] for i in group["params"]), strict=True))
        fitting = {p: name for p, name in names.items() if saved["shapes"].get(name) == tuple(p.shape)}
        own["state"] = {
            numbers[p]: map_tensors(partial(shards.like, own=p), saved["state"][name])
            for p, name in fitting.items()
            if name in saved["state"]
        }
        own["state"] |= {key: saved["state"][key] for key in saved["shared"]}
        settings = (
            () if hypers else {*inspect.signature(type(opt)).parameters, "lr", "weight_decay", "own_weight_decay"}
        )
        if len(saved["groups"]) == len(own["param_groups"]):
            for group, values in zip(own["param_groups"], saved["groups"], strict=True):
                group.update({key: value for key, value in values.items() if key not in settings})
        for live, group in zip(opt.param_groups, own["param_groups"], strict=True):
            for p in live["params"]:
                if state := own["state"].get(numbers[p]):
                    _check_state(opt, group, names[p], p, state)
        for p, name in fitting.items():
            if name in saved["outside"]:
                p.data.copy_(saved["outside"][name].view_as(p))
    groups = list(opt.param_groups)
    with weight_mode(model, WeightMode.MASTER):  # torch rounds the state to the weights' dtype.
        opt.load_state_dict(own)
    for group, loaded in zip(groups, opt.param_groups, strict=True):  # Callbacks may hold the groups.
        group.update(loaded)
    opt.param_groups[:] = groups
    align_state(opt)


def _check_state(opt: Optimizer, group: State, name: str, p: Tensor, state: State) -> None:
    """Fused kernels check no shapes, and would write past the end of a tensor that is too small."""
    known = next((kind for kind in _STATE if isinstance(opt, kind)), None)
    if known is None:
        return
    numbers, moments = _STATE[known]
    shapes = dict.fromkeys(
        (*moments, *(key for option, key in _STATE_OF_OPTIONS.items() if group.get(option))), p.shape
    )
    if known is torch.optim.Adafactor:
        rows, columns = torch.Size((*p.shape[:-1], 1)), torch.Size((*p.shape[:-2], 1, *p.shape[-1:]))
        shapes = {"row_var": rows, "col_var": columns} if p.ndim > 1 else {"variance": p.shape}
    for key in (*numbers, *shapes):
        value, fault = state.get(key), None
        if value is None:
            # A subclass may keep other state, and SGD makes its buffer when it first needs one.
            fault = "is missing" if type(opt) is known and known is not torch.optim.SGD else None
        elif key in numbers:
            single = isinstance(value, (int, float)) or (isinstance(value, Tensor) and value.numel() == 1)
            fault = None if single and value >= 0 else "is not one number from 0 up"
        elif not isinstance(value, Tensor) or (value.layout != torch.strided and known is not torch.optim.SGD):
            fault = "is no dense tensor"
        elif value.shape != shapes[key]:
            fault = f"is {tuple(value.shape)} and should be {tuple(shapes[key])}"
        if fault:
            raise CheckpointError(
                f"its optimizer state is damaged: {key} of {name} {fault}. To load only the weights, call "
                "learn.load(file, with_opt=False)"
            )
