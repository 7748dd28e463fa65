"""`set_seed`, for repeating a run."""

import operator
import os
import random

import numpy as np
import torch

SEEDS = range(2**32)  # Those that numpy takes.


def set_seed(seed: int, reproducible: bool = False) -> None:
    """Seed torch on every device, numpy and `random`. Call it before you make the loaders and the model.

    reproducible: from now on, also use only deterministic kernels. A GPU needs that to repeat a run to the bit.
    """
    if (seed := operator.index(seed)) not in SEEDS:
        raise ValueError(f"A seed is from 0 to {SEEDS[-1]}; got {seed}.")
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    if reproducible:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it when it is first used.
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
