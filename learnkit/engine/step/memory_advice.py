"""What to tell the user when a batch has run out of GPU memory."""

import torch

from learnkit._utils.memory import release_caches
from learnkit._utils.notices import add_context
from learnkit.data.batches import count_items
from learnkit.engine.events import Run, half_settings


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
