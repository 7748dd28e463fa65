"""A fit that is undone afterwards, as those of `lr_find` and `benchmark` are."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from torch import Tensor

from learnkit._utils.notices import quietly
from learnkit._utils.tree import map_tensors
from learnkit.checkpoint.resume.rng_state import forked, fresh_workers
from learnkit.engine.loop import Loop
from learnkit.precision.record import WeightMode
from learnkit.precision.switch import weight_mode
from learnkit.state.snapshot import Snapshot


@contextmanager
def trial(loop: Loop) -> Iterator[None]:
    """However the block ends, restore the model, the optimizer, the Learner's callbacks and the RNGs."""
    run = loop.run
    run.trial, own = True, [cb for cb in run.cbs if not any(cb is other for other in loop.per_call_callbacks)]
    with forked(run), fresh_workers(run), ExitStack() as stack:
        stack.enter_context(weight_mode(run.model, WeightMode.MASTER))  # The snapshot then keeps no half copies.
        stack.enter_context(Snapshot(on_host=True).add_object([run.model, run.opt, run.loss_func, own]))
        for cb in own:  # Its state may be in objects that a snapshot does not look into.
            with suppress(AttributeError):  # It may have none until its first fit.
                stack.callback(cb.load_state_dict, copy.deepcopy(map_tensors(Tensor.detach, cb.state_dict())))
        with quietly():
            yield
