"""BatchNorm over the rows of all processes."""

import sys

from torch import nn

from learnkit.state.modules import BATCH_NORMS


def synchronize(model: nn.Module) -> None:
    """Put a `SyncBatchNorm` in the place of each BatchNorm layer, with the same parameters and buffers."""
    convert, known = nn.SyncBatchNorm.convert_sync_batchnorm, BATCH_NORMS
    if (timm := sys.modules.get("timm.layers")) is not None:  # torch's would drop the activation inside timm's layer.
        convert, known = timm.convert_sync_batchnorm, (*known, timm.BatchNormAct2d)  # type: ignore[assignment]
    norms = {name: m for name, m in model.named_modules(remove_duplicate=False) if name and isinstance(m, BATCH_NORMS)}
    for name, norm in norms.items():
        if type(norm) not in known:
            raise TypeError(
                f"'{name}' is a {type(norm).__name__}, whose own code a SyncBatchNorm would lose. "
                "Derive that class from nn.SyncBatchNorm instead."
            )
    converted = {norm: convert(norm).train(norm.training) for norm in norms.values()}  # type: ignore[no-untyped-call]
    for name, norm in norms.items():
        model.set_submodule(name, converted[norm])
