"""Advice for the errors that people meet most in a step."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.memory import release_caches
from learnkit._utils.notices import add_context
from learnkit.data.batches import count_items
from learnkit.engine.events import Run, half_settings

_INTEGER_INPUT = re.compile(r"(dtype|Input type|scalar type).*(Long|Byte|Int|Char|Bool|long|char|\bint)")


def explain_forward_error(error: Exception, run: Run) -> None:
    """The message only chooses the advice. The error is raised either way."""
    message = str(error)
    if isinstance(error, NotImplementedError):
        add_context(error, "A model needs a forward to predict, even if its training step calls only its parts.")
    elif len(run.xb) > 1 and "positional argument" in message:
        add_context(error, f"The batch has {len(run.xb)} inputs. If some are targets, give the data n_inp=.")
    elif _INTEGER_INPUT.search(message):
        add_context(error, "Integer inputs stay integers, since they may be ids. Make any others floats.")


def name_bad_label(pred: Any, run: Run) -> None:
    """After the loss has raised on a CPU: raise an error that names the label and its item, if that was the cause."""
    if isinstance(pred, Tensor) and pred.ndim > 1 and run.yb and pred.is_cpu:
        run.dl.check_labels(run.yb[0], pred.shape[getattr(run.loss_func, "axis", 1)], run.ignore_index)


def unknown_optimizer(name: str, names: Iterable[str]) -> ValueError:
    known = ", ".join(map(repr, filter(None, names)))
    advice = f"The optimizers are {known}." if known else "There is one optimizer, so leave the name out."
    return ValueError(f"The step names the optimizer {name!r}, which the Learner does not have. {advice}")


def memory_in_use(device: torch.device) -> str:
    free, total = torch.cuda.mem_get_info(device)
    sizes = (_as_size(n) for n in (total - free, total, torch.cuda.memory_allocated(device)))
    return "{} of the GPU's {} were in use, {} of that by this process's tensors".format(*sizes)


def _as_size(n_bytes: int) -> str:
    return f"{n_bytes / 2**30:.1f} GiB" if n_bytes >= 2**30 else f"{n_bytes / 2**20:.1f} MiB"


def release_caches_after(error: BaseException) -> None:
    """For an error in work that cannot be tried again, such as a callback's."""
    if isinstance(error, torch.OutOfMemoryError) and release_caches():
        advice = "Set learn.dls.gpu_share = 0 to keep it off the GPU, and try again."
        add_context(error, f"Data that was kept on the GPU for speed has now been released. {advice}")


def explain_out_of_memory(error: BaseException, run: Run, in_use: str, released: bool, was_split: bool) -> None:
    """released: caches held memory, but the batch could not be tried again without them."""
    rows, lines = count_items(run.xb, run.yb), {}
    if released:
        lines["Learner(..., cuda_graphs=False)"] = "memory was held for speed, and this step cannot be tried again"
        lines["learn.dls.gpu_share = 0"] = "keeps the data off the GPU, for the same reason"
    if half_settings(run.cbs) is None:
        lines["learn.to_fp16()"] = "halves the activations"
    if rows > 1 and not was_split:
        lines[f"bs={rows // 2}"] = "where the loaders are made"
        if run.training and not any(cb.weighs_batches for cb in run.cbs):
            lines[f"learn.add_cb(GradientAccumulation({rows}))"] = "with that, for steps of the same size"
        if not run.independent_rows and run.custom_step is None and run.world.size == 1:
            lines["learn.independent_rows = True"] = "if no row depends on another: batches are then split to fit"
    if run.training and was_split:
        lines["learn.freeze()"] = "trains only the last group, so the others need no gradients or optimizer state"
    what = f"A {'training ' if run.training else ''}batch of {rows} ran out of memory"
    text = f"{what}{', even in the smallest micro-batches' if was_split else ''}: {in_use}."
    advice = "".join(f"\n    {line}  # {reason}" for line, reason in lines.items())
    add_context(error, f"{text} These would help:{advice}" if advice else text)
