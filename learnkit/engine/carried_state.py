"""Models that carry state from batch to batch, which ties them to one batch size."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from learnkit._utils.notices import add_context
from learnkit._utils.tree import tensors
from learnkit.state.modules import is_stock, own_attributes


def may_carry_state(model: nn.Module) -> bool:
    """A recurrent model may have none yet."""
    return bool(_held(model)) or any(isinstance(m, (nn.RNNBase, nn.RNNCellBase)) for m in model.modules())


def _held(model: nn.Module) -> list[str]:
    """The names of the plain attributes that hold tensors."""
    own = ((prefix, own_attributes(module)) for prefix, module in model.named_modules() if not is_stock(module))
    return [f"{prefix}.{name}".lstrip(".") for prefix, found in own for name, value in found.items() if tensors(value)]


@contextmanager
def explaining_state(model: nn.Module) -> Iterator[None]:
    """State that is left from a batch of another size fails deep inside torch."""
    try:
        yield
    except RuntimeError as error:
        if re.search("size|shape", str(error)) and (held := _held(model)):
            add_context(
                error,
                f"If `{held[0]}` is state that the model carries from batch to batch, it is left from a batch of "
                "another size. Reset it before this call, or leave out each loader's last, smaller batch.",
            )
        raise
