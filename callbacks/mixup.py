"""Train on blends of two items (Zhang et al., 2018)."""

from torch import Tensor

from learnkit._utils.tree import map_tensors
from learnkit.callbacks.mixing import Mixing, mix_targets
from learnkit.engine.events import Run


class MixUp(Mixing):
    """With probability `p`, blend each row of a training batch with another, in a ratio drawn from Beta(alpha, alpha).

    Every float input is blended. Integer inputs stay those of the row with the larger share.
    """

    def __init__(self, alpha: float = 0.4, p: float = 1.0) -> None:
        super().__init__(alpha, p)

    def mix(self, run: Run, partners: Tensor, share: float) -> None:
        share = max(share, 1 - share)

        def blend(x: Tensor) -> Tensor:
            return x.lerp(x[partners], 1 - share) if x.is_floating_point() and x.shape[:1] == partners.shape else x

        mixed = map_tensors(blend, run.xb)
        if mixed is run.xb:
            raise ValueError("MixUp blends float inputs, but this batch has none. Token ids cannot be blended.")
        run.xb = mixed
        mix_targets(run, partners, share)
