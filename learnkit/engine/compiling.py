"""The model under `torch.compile`."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import all_modules, first_parameter, plain_call, route_call, routed_call
from learnkit._utils.tree import map_tensors
from learnkit.precision.bypass import wrappers_as_methods
from learnkit.state.modules import has_forward

MOST_VARIANTS = 32  # torch's 8 are too few for a block: two modes, two input dtypes, a mask or none, and new shapes.

_compilations = count()


class CompiledBlocks:
    """Compiles a model's repeated blocks, or all of a model that has none. Equal blocks share their compiled code."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self._calls: dict[Hashable, Callable[..., Any]] = {}
        self._compiled(None)  # Refuses a wrong option now.

    @contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """Backward passes must be inside too, since they call a checkpointed block again."""
        config: Any = torch.compiler.config
        blocks = [block for block in repeated_blocks(model) or [model] if routed_call(block) is None]
        try:
            for block in blocks:
                route_call(block, partial(_call_block, self._compiled(_kind(block)), block))
            with config.patch(recompile_limit=max(config.recompile_limit, MOST_VARIANTS)):
                yield
        finally:
            for block in blocks:
                route_call(block, None)

    def _compiled(self, kind: Hashable) -> Callable[..., Any]:
        if kind not in self._calls:
            self._calls[kind] = _compile(plain_call, self.options)
        return self._calls[kind]


def _call_block(compiled: Callable[..., Any], block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with wrappers_as_methods(all_modules(block)):
        return compiled(block, *args, **kwargs)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost entries of lists of layers whose class has two of one shape. None if most is outside those."""
    modules = all_modules(model)
    lists = [module for module in modules if isinstance(module, (nn.ModuleList, nn.Sequential))]
    entries = {entry for layers in lists for entry in layers.children() if _is_block(entry)}
    repeated = {kind[0] for kind, n in Counter(map(_kind, entries)).items() if n > 1}
    blocks: list[nn.Module] = []
    inside: set[nn.Module] = set()
    for module in model.modules():
        if module in entries and type(module) in repeated and module not in inside:
            blocks.append(module)
            inside.update(all_modules(module))
    return blocks if 2 * len(inside) >= len(modules) else []


def _is_block(module: nn.Module) -> bool:
    return has_forward(module) and len(all_modules(module)) > 1 and first_parameter(module) is not None


def _kind(block: nn.Module) -> tuple[Any, ...]:
    return type(block), *(p.shape for p in block.parameters())


def _compile(f: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    """torch limits the graphs of each code object, and all half models would share their wrapper's."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return f(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=f"call_{next(_compilations)}")
    compiled: Callable[..., Any] = torch.compile(call, **options)
    return compiled


def uses_own_graphs(options: Mapping[str, Any]) -> bool:
    """Whether these options have the compiler capture CUDA graphs itself."""
    by_name = options.get("mode") in ("reduce-overhead", "max-autotune") or options.get("backend") == "cudagraphs"
    return by_name or bool((options.get("options") or {}).get("triton.cudagraphs"))


class CompiledWithGraphs:
    """The whole model. Each replay overwrites the last one's results, so whatever may outlive a batch is copied."""

    def __init__(self, model: nn.Module, options: Mapping[str, Any]) -> None:
        self.net, self.model = _compile(model, options), model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.copy_gradients()
        return map_tensors(Tensor.clone, self.net(*args, **kwargs))

    def copy_gradients(self) -> None:
        """Those that are being accumulated."""
        for p in self.model.parameters():
            if p.grad is not None:
                p.grad = p.grad.clone()
