"""Every private torch API that learnkit uses. Each has a test that fails when torch changes it."""

import copy
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache
from time import monotonic
from typing import Any

import torch
from torch._C import DispatchKey
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.data import DataLoader

Kernel = Callable[..., Any]
"""Called as `kernel(dispatch_keys, *args, **kwargs)`."""
HookTable = dict[int, Callable[..., Any]]

_HOOK_KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_optimizer_module = vars(sys.modules[torch.optim.Optimizer.__module__])


def onednn_computes_in(dtype: torch.dtype) -> bool:
    """Whether torch hands matrix products and convolutions in this half dtype to oneDNN on this CPU."""
    name = "_is_mkldnn_fp16_supported" if dtype == torch.float16 else "_is_mkldnn_bf16_supported"
    return hasattr(torch.ops.mkldnn, name) and bool(getattr(torch.ops.mkldnn, name)())  # Some builds lack oneDNN.


@cache
def stock_kernel(op: str) -> Kernel:
    """Torch's own CPU kernel for an aten op such as "mm.out". Ask before the op is first overridden."""
    kernel: Kernel = torch.library.get_kernel(f"aten::{op}", "CPU").call_boxed
    return kernel


# A thread that has entered a Python kernel and waits for the GIL holds no reference to it, and would crash if another
# thread freed the kernel meanwhile. So kernels outlive their registration, until both a second has passed and 64 more
# have ended. Neither is enough alone: 64 can end in milliseconds, and one call can hold the GIL for seconds.
_retired_kernels: deque[tuple[float, list[object]]] = deque()


def override_kernels(kernels: Iterable[tuple[str, DispatchKey, Kernel]]) -> object:
    """Replace aten kernels, given as `(op, dispatch key, kernel)`, for as long as the returned object lives."""
    while len(_retired_kernels) > 64 and monotonic() - _retired_kernels[0][0] > 1:
        _retired_kernels.popleft()
    library = torch._C._dispatch_library("IMPL", "aten", "")
    registered: list[object] = []
    weakref.finalize(library, lambda: _retired_kernels.append((monotonic(), registered)))
    try:
        for op, key, kernel in kernels:
            library.impl(op, key, kernel, True)  # type: ignore[call-arg]
            runs_at = DispatchKey.CPU if key == DispatchKey.CompositeImplicitAutograd else key
            registered.append(torch._C._dispatch_get_computed_kernel_for_dispatch_key(f"aten::{op}", runs_at))
    except BaseException:
        library.reset()  # A notebook keeps the traceback, and with it this frame.
        raise
    return library


def hide_from_compiler(kernel: Kernel) -> Kernel:
    """Keep `torch.compile` out of a function and all that it calls, without the slow import of the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


def traced_without_fast_attention(f: Callable[..., Any], *args: Any) -> Any:
    """Under `torch.compile`, which cannot trace the public switch, and sets nothing that is put back at once."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha._is_fastpath_enabled = False
        return f(*args)
    finally:
        torch.backends.mha._is_fastpath_enabled = was_enabled


def backward_compiled_without_autocast(device_type: str) -> AbstractContextManager[Any]:
    """By default, code that is compiled under autocast has all of its backward pass under it, fp32 parts included."""
    config = sys.modules.get("torch._functorch.config")  # Without it, nothing is being compiled.
    off = [{"device_type": device_type, "enabled": False}]
    return nullcontext() if config is None else config.patch(backward_pass_autocast=off)


def can_hook_saved_tensors() -> bool:
    """False inside `torch.func.grad` and its kin, which refuse hooks on saved tensors."""
    autograd: Any = torch._C._autograd
    return hasattr(autograd, "_top_saved_tensors_default_hooks") and autograd._saved_tensors_hooks_is_enabled()


def current_saved_tensor_hooks() -> tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]:
    """The pack and unpack functions of the innermost `saved_tensors_hooks` block, or a pair that changes nothing.

    Torch runs only the innermost hooks, so new ones must call these: activation checkpointing depends on its own.
    """
    return torch._C._autograd._top_saved_tensors_default_hooks(False) or (torch.Tensor.detach, torch.Tensor.detach)


_own_passes: list[object] = []  # The `inputs` of each call of `backward` that is under way.


def backward(
    loss: torch.Tensor, scale: float = 1.0, retain_graph: bool = False, inputs: list[torch.Tensor] | None = None
) -> None:
    """Of `loss * scale`. The usual case skips torch's checks of the arguments, which are 4% of a small model's step."""
    is_plain = loss.dtype is torch.float32 and not torch.overrides.has_torch_function_unary(loss)
    if inputs is not None or not is_plain or loss.ndim:
        _own_passes.append(inputs)
        try:
            return torch.autograd.backward(loss if scale == 1 else loss * scale, None, retain_graph, inputs=inputs)
        finally:
            _own_passes.pop()
    run = torch.autograd.graph._engine_run_backward
    run((loss,), (_seed(scale, loss.device),), retain_graph, False, (), allow_unreachable=True, accumulate_grad=True)


def _seed(scale: float, device: torch.device) -> torch.Tensor:
    """The same tensor each time, unless a hook has edited it."""
    if (seed := _constant(scale, device))._version:
        _constant.cache_clear()
        seed = _constant(scale, device)
    return seed


@lru_cache(maxsize=8)
def _constant(value: float, device: torch.device) -> torch.Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)


def after_this_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass finishes. If the pass raises, the callback is dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def altered_loader(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A copy with other settings. A DataLoader refuses most edits, and building one anew would lose a subclass."""
    altered = copy.copy(loader)
    vars(altered).update(changes, persistent_workers=False, _iterator=None)
    if not altered.num_workers:
        vars(altered).update(timeout=0, prefetch_factor=None)
    return altered


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters. Writing to it runs no hook."""
    return module._parameters


def recheck_when_compiled(module: torch.nn.Module) -> None:
    """Compiled code in torch 2.11 checks its parameters' dtype and `requires_grad` only if their table has changed."""
    if type(table := module._parameters) is dict:
        for name, p in table.items():
            table[name] = None
            table[name] = p


def replace_children(module: torch.nn.Module, others: dict[torch.nn.Module, torch.nn.Module]) -> None:
    """Give a shallow copy of a module a table of children of its own, with each replaced by its entry in `others`."""
    vars(module)["_modules"] = {name: None if old is None else others[old] for name, old in module._modules.items()}


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of a module's own buffers."""
    return module._buffers


def catch_casts(module: torch.nn.Module, handler: Callable[..., torch.nn.Module]) -> None:
    """Have `.to`, `.half`, `.float`, `.type` and `.cuda` on this one instance call `handler(convert_tensor)`."""
    vars(module)["_apply"] = handler


def stock_cast(module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> None:
    """What a cast does to a module when nothing catches it."""
    type(module)._apply(module, convert, recurse)  # type: ignore[no-untyped-call]


def add_state_dict_hooks(
    module: torch.nn.Module, after_save: Callable[..., None], before_load: Callable[..., None]
) -> None:
    """As `register_state_dict_post_hook` and `register_load_state_dict_pre_hook`, which TorchScript modules hide."""
    base: Any = torch.nn.Module
    base.register_state_dict_post_hook(module, after_save)
    base._register_load_state_dict_pre_hook(module, before_load, with_module=True)


def without_state_dict_hooks(module_state: dict[str, Any], *hooks: Callable[..., None]) -> dict[str, Any]:
    """A module's `__dict__`, without these hooks of `add_state_dict_hooks`."""
    names = module_state.keys() & {"_state_dict_hooks", "_load_state_dict_pre_hooks"}
    tables = {key: module_state[key] for key in names}
    return module_state | {
        key: type(table)((i, entry) for i, entry in table.items() if getattr(entry, "hook", entry) not in hooks)
        for key, table in tables.items()
    }


def module_hooks(modules: Iterable[torch.nn.Module]) -> list[Callable[..., Any]]:
    """The forward and backward hooks that run for these modules, the global ones included."""
    return [hook for table in _hook_tables(modules) for hook in table.values()]


@contextmanager
def only_hooks(modules: Iterable[torch.nn.Module], kept: Iterable[object]) -> Iterator[None]:
    """Inside, no other hook runs for these modules."""
    ids = set(map(id, kept))
    hidden = [(table, dict(table)) for table in _hook_tables(modules) if not ids.issuperset(map(id, table.values()))]
    try:
        for table, hooks in hidden:
            table.clear()
            table.update({key: hook for key, hook in hooks.items() if id(hook) in ids})
        yield
    finally:
        for table, hooks in hidden:
            table.clear()
            table.update(hooks)


def _hook_tables(modules: Iterable[torch.nn.Module]) -> list[dict[int, Callable[..., Any]]]:
    tables = [vars(torch.nn.modules.module)[f"_global{kind}"] for kind in _HOOK_KINDS]
    return list(filter(None, tables + [own.get(kind) for own in map(vars, modules) for kind in _HOOK_KINDS]))


def spectral_norms(model: torch.nn.Module) -> Iterator[tuple[Any, int, Any, Any]]:
    """The weight, its output axis, `u` and `v` of each spectral norm that acts on a parameter, from either API."""
    for module in all_modules(model):
        for hook in vars(module).get("_forward_pre_hooks", {}).values():
            if isinstance(hook, SpectralNorm):
                weight, u, v = (getattr(module, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
                yield weight, hook.dim, u, v
        if isinstance(module, parametrize.ParametrizationList):
            norm = module[0]
            if isinstance(norm, parametrizations._SpectralNorm) and hasattr(norm, "_u"):
                yield module.original, norm.dim, norm._u, norm._v


def routed_call(module: torch.nn.Module) -> Any:
    """What a call of the module runs in place of `plain_call`, as after `module.compile()`. Usually None."""
    return vars(module).get("_compiled_call_impl")


def route_call(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    """Set `routed_call`. A copy or a pickle of the module does not have it."""
    if call is None:
        module.__dict__.pop("_compiled_call_impl", None)
    else:
        module.__dict__["_compiled_call_impl"] = call


def plain_call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The module's hooks and its `forward`."""
    return module._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]


def is_compiled(module: torch.nn.Module) -> bool:
    """A routed call that only passes on to another has that as `inner`."""
    call = routed_call(module)
    while hasattr(call, "inner"):
        call = call.inner
    return call is not None or uncompiled(module) is not module


def has_compiled_part(modules: Iterable[torch.nn.Module]) -> bool:
    return any(is_compiled(m) for m in modules if "_orig_mod" in m._modules or "_compiled_call_impl" in m.__dict__)


def module_tables(modules: Iterable[torch.nn.Module]) -> list[dict[Any, Any]]:
    """The live tables of the modules' attributes, weights, children and hooks, and those of the global hooks."""
    tables = [vars(torch.nn.modules.module)[f"_global{kind}"] for kind in _HOOK_KINDS]
    for own in map(vars, modules):
        tables += [own, own["_parameters"], own["_buffers"], own["_modules"], *map(own.get, _HOOK_KINDS)]
    return tables


def function_modes() -> list[Any]:
    """The active `TorchFunctionMode`s, but for the one behind `torch.set_default_device`."""
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return [mode for mode in modes if type(mode).__module__ != "torch.utils._device"]


def forget_cublas_workspaces() -> None:
    """The next matrix product on each stream allocates a new one."""
    torch._C._cuda_clearCublasWorkspaces()


def backward_ends_at(node: Any) -> bool:
    """Whether the running backward pass wants only this node's gradient, as `autograd.grad` of its output does."""
    try:
        return not any(torch._C._will_engine_execute_node(child) for child, _ in node.next_functions if child)
    except RuntimeError:  # For a leaf whose gradient `autograd.grad` wants.
        return False


def in_users_partial_backward() -> bool:
    """Whether the running backward pass is the user's and wants only certain gradients. torch does not tell which."""
    return not _own_passes and not torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call]


def saved_tensors_are_hooked() -> bool:
    """As inside activation checkpointing, or `save_on_cpu`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def in_func_transform() -> bool:
    """Inside `vmap`, `grad` and their kin, whose tensors cannot be read or kept."""
    return torch._C._are_functorch_transforms_active()


def is_eager(inputs: list[torch.Tensor], device_type: str) -> bool:
    """Whether ops on these inputs simply run: they are not being traced, transformed, captured or recomputed."""
    if in_func_transform() or torch._C._get_tracing_state() or torch._C._current_graph_task_id() != -1:
        return False
    if torch._C._len_torch_dispatch_stack() or torch.fx._symbolic_trace.is_fx_symbolic_tracing():
        return False
    if any(t.is_meta or type(t) not in (torch.Tensor, torch.nn.Parameter) for t in inputs):
        return False
    return device_type != "cuda" or not torch.cuda.is_current_stream_capturing()


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` wrapped, or `module` itself."""
    inner = module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401
    return module if inner is None else inner


def version(tensor: torch.Tensor) -> int:
    """A count that grows with each in-place edit, other than one through `.data`."""
    return tensor._version


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of, if it is one."""
    return tensor._base


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """`target.copy_(source)` for each pair. On a GPU it is one kernel, given one dtype a list and equal strides."""
    if targets:
        torch._foreach_copy_(targets, sources)


def clone_each(sources: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copies of tensors of numbers. On a GPU it is one kernel, given one dtype."""
    return list(torch._foreach_mul(sources, 1)) if sources else []


def add_each(targets: list[torch.Tensor], others: list[torch.Tensor] | int) -> None:
    """`target.add_(other)` for each pair, or for each target and one number."""
    if targets:
        torch._foreach_add_(targets, others)


def scale_each(targets: list[torch.Tensor], factor: float | torch.Tensor) -> None:
    """`target.mul_(factor)` for each target."""
    if targets:
        torch._foreach_mul_(targets, factor)


def scale_and_check(targets: list[torch.Tensor], factor: torch.Tensor, found_inf: torch.Tensor) -> None:
    """Multiply dense real tensors of one dtype by `factor` in one pass, and set `found_inf` if any is not finite."""
    torch._amp_foreach_non_finite_check_and_unscale_(targets, found_inf, factor)


def unwatched() -> Any:
    """A block whose torch calls no `TorchFunctionMode` sees."""
    return torch._C.DisableTorchFunction()


def plain_name(name: str) -> str:
    """A module's or a weight's name without the part that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def module_versions(state_dict: Any) -> dict[str, Any]:
    """What a `state_dict` notes of each module, by which a module tells an old layout of its weights."""
    return dict(getattr(state_dict, "_metadata", {}))


def set_module_versions(state_dict: Any, versions: dict[str, Any]) -> None:
    state_dict._metadata = versions


def lerp_each(targets: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    """`target.lerp_(end, weight)` for each pair."""
    if targets:
        torch._foreach_lerp_(targets, ends, weight)


@contextmanager
def restarting_workers(loaders: list[DataLoader[Any]]) -> Iterator[None]:
    """Inside, loaders with persistent workers start new ones for each epoch."""
    persistent = [loader for loader in loaders if loader.persistent_workers]
    running = [loader._iterator for loader in persistent]
    try:
        for loader in persistent:
            vars(loader).update(persistent_workers=False, _iterator=None)
        yield
    finally:
        for loader, workers in zip(persistent, running, strict=True):
            vars(loader).update(persistent_workers=True, _iterator=workers)


@contextmanager
def recurrent_layers_of_any_length() -> Iterator[None]:
    """Trace LSTMs and GRUs as loops. torch 2.11's ONNX exporter unrolls them, which fixes the sequence length."""
    from torch.export import _patches

    for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        op._dispatch_cache.clear()  # An earlier export leaves the unrolling kernels cached.
    with _patches.register_lstm_while_loop_decomposition(), _patches.register_gru_while_loop_decomposition():
        yield


def watching_results(note: Callable[[Any, Any], None]) -> Any:
    """A block that calls `note(arguments, result)` for each op, those of backward passes included."""

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            note((args, kwargs), result)
            return result

    return Watch()  # type: ignore[no-untyped-call]


def all_modules(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules of `model.modules()`, in another order and in a fifth of its time."""
    found, seen = [model], {model}
    for module in found:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)
    return found


def first_parameter(module: torch.nn.Module) -> torch.Tensor | None:
    """`next(module.parameters(), None)`, in a fifth of its time."""
    for p in module._parameters.values():
        if p is not None:
            return p
    for child in module._modules.values():
        if child is not None and (found := first_parameter(child)) is not None:
            return found
    return None


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    """The names of a module's own buffers that were registered with `persistent=False`."""
    return module._non_persistent_buffers_set


def gradient_hook_tables(tensor: torch.Tensor) -> tuple[HookTable | None, HookTable | None]:
    """The live tables behind `register_hook` and `register_post_accumulate_grad_hook`, once those were called."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def with_gradient_hooks(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [t for t in tensors if t._backward_hooks or t._post_accumulate_grad_hooks]


def step_hooks(opt: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    """The hooks that run before and after this optimizer's step, the global ones included."""
    shared, own = _optimizer_module, vars(opt)
    tables = shared["_global_optimizer_pre_hooks"], shared["_global_optimizer_post_hooks"]
    tables += own["_optimizer_step_pre_hooks"], own["_optimizer_step_post_hooks"]  # type: ignore[assignment]
    return [hook for table in tables for hook in table.values()]


def step_unless(opt: torch.optim.Optimizer, skip_step: torch.Tensor) -> None:
    """A fused optimizer's step, which the device leaves out if `skip_step` is 1, as under `GradScaler`."""
    try:
        vars(opt)["found_inf"] = skip_step
        opt.step()
    finally:
        vars(opt).pop("found_inf", None)


def fused_adam(
    group: dict[str, Any],
    params: list[torch.Tensor],
    grads: list[torch.Tensor],
    means: list[torch.Tensor],
    squares: list[torch.Tensor],
    steps: list[torch.Tensor],
    skip_step: torch.Tensor | None,
) -> None:
    """The kernel behind fused Adam and AdamW, for a parameter group whose `steps` already count this one."""
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    (beta1, beta2), options = group["betas"], {key: group[key] for key in ("lr", "weight_decay", "eps", "maximize")}
    tensors: Any = params, grads, means, squares, [], steps
    kernel(*tensors, beta1=float(beta1), beta2=float(beta2), amsgrad=False, found_inf=skip_step, **options)


def is_reentrant_checkpoint(node: Any) -> bool:
    """Whether this node of an autograd graph builds a graph of its own while it runs."""
    return isinstance(node, CheckpointFunction._backward_cls)


def load_hooks(module_state: dict[str, Any]) -> dict[int, Any]:
    """In a module's `__dict__`, the table of `load_state_dict` pre-hooks. Each entry has the function as `.hook`."""
    return module_state["_load_state_dict_pre_hooks"]  # type: ignore[no-any-return]


def local_shard(t: Any) -> torch.Tensor:
    """Unlike `to_local()`, always the same tensor."""
    return t._local_tensor  # type: ignore[no-any-return]


def gathered_weights(module: Any) -> list[tuple[list[torch.nn.Module], int, int]]:
    """In the order of a sharded module's all-gather: each weight's modules, its axes, and the length of its shard."""
    group = module._get_fsdp_state()._fsdp_param_group
    return [
        (
            [p._module_info.module, *p._module_info.shared_modules],
            p.sharded_param.ndim,
            p.padded_sharded_param_size.numel(),
        )
        for p in (group.fsdp_params if group else ())
    ]


def prepare_fsdp(root: Any) -> None:
    """What FSDP2 otherwise does in the first pass, which may be one that is undone."""
    root._get_fsdp_state()._lazy_init()


def reset_fsdp(root: Any) -> None:
    """Free the gathered weights, and forget a pass that raised or had no backward pass."""
    if hasattr(root, "reset_iter_state"):
        return root.reset_iter_state()  # type: ignore[no-any-return]
    context = root._get_fsdp_state()._state_ctx
    context.iter_forward_root, context.post_backward_final_callback_queued = None, False
    root._get_fsdp_state()._comm_ctx.post_forward_order.clear()
    for state in context.all_states:
        state._training_state = type(state._training_state).IDLE
        if group := state._fsdp_param_group:
            group._training_state = state._training_state
            group._post_forward_indices.clear()
            group.reshard()


def is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed.fsdp")


def without_fsdp(module: torch.nn.Module) -> tuple[type, dict[str, Any]]:
    """The class and the attributes that the module would have if it had not been sharded."""
    kind = type(module).__bases__[-1] if hasattr(module, "_get_fsdp_state") else type(module)
    attributes = {
        key: value for key, value in vars(module).items() if "composable_api" not in key and "fsdp" not in key
    }
    for key, table in attributes.items():
        if key.endswith("_hooks"):
            attributes[key] = type(table)((i, h) for i, h in table.items() if not is_fsdp_hook(getattr(h, "hook", h)))
    return kind, attributes
