"""A module's call as plain Python: to capture it, or to make a backward pass that its graph cannot."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import own_parameters
from learnkit.engine.graphs.trees import Tensors, with_tensors
from learnkit.state.snapshot import Snapshot


class EagerCall:
    """`forward(*args, **kwargs)`, to be run again with other tensors. `modules` has the called one first."""

    def __init__(
        self, forward: Callable[..., Any], arguments: tuple[Any, Any], inputs: Tensors, modules: list[nn.Module]
    ) -> None:
        self.forward, self.modules = forward, modules
        self.as_captured = Snapshot().add_model(modules[0], largest=0)  # It copies no tensor.
        self._autocast = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        blanks = [torch.empty(0, device="cpu") for _ in inputs]
        self._arguments, self._blanks = with_tensors(arguments, inputs, blanks), {id(t): t for t in blanks}

    def run(self, inputs: list[Tensor], params: Mapping[Tensor, Tensor]) -> Any:
        """Leaves `params` in the modules in place of their own, until a snapshot is restored."""
        for table in map(own_parameters, self.modules):
            table.update({name: params[p] for name, p in table.items() if p in params})
        args, kwargs = with_tensors(self._arguments, self._blanks, inputs)
        with torch.autocast("cuda", *self._autocast), as_if_capturing():
            return self.forward(*args, **kwargs)


@contextmanager
def as_if_capturing() -> Iterator[None]:
    """Have transformers compute an eager call as it does a captured one.

    Otherwise it reads an attention mask to see whether it can do without. It would then use other kernels than the
    graph, so that a resumed fit would get other bits, and a compiled block would be compiled twice.
    """
    library: Any = sys.modules.get("transformers.utils.import_utils")
    if (is_capturing := getattr(library, "is_cuda_stream_capturing", None)) is None:
        yield
        return
    thread = threading.get_ident()
    try:
        library.is_cuda_stream_capturing = lambda: threading.get_ident() == thread or is_capturing()
        yield
    finally:
        library.is_cuda_stream_capturing = is_capturing
