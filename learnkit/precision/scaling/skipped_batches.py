"""Count the batches that were skipped for NaN or infinity, and stop when that persists."""

from dataclasses import dataclass

from learnkit._utils.errors import NonFiniteError

PATIENCE = 10

CAUSES = {
    "data": "the data holds NaN or infinity. Fill or drop those values",
    "model": "the model's output is not finite in fp32 either, though the data is. Training has probably diverged: "
    "lower the learning rate, or clip the gradients",
    "loss": "the loss function gives NaN or infinity in fp32 too, though the data and the model's output are finite. "
    "Look for a log or a division of zero in it, or for batches with no counted target",
    "gradient": "the gradients are not finite in fp32 either, though the loss is. Look for a square root, a norm or a "
    "power of zero in the model or the loss function",
    "scale": "the gradients overflow at the fixed loss scale. Lower loss_scale, or leave it dynamic",
    "unknown": "the loss or its gradient is not finite. The cause may be the data, divergence, the loss function, a "
    "callback that changes it, or a layer that needs fp32: pass keep_fp32= for any that a callback uses, or if the "
    "audit is off",
}


@dataclass
class SkippedBatches:
    overflows: int = 0  # Of a scaled gradient, which a lower loss scale prevents.
    bad: int = 0  # The others.
    bad_in_a_row: int = 0
    cause: str = "unknown"  # Of the latest bad one.

    @property
    def total(self) -> int:
        return self.overflows + self.bad

    def add_bad(self, cause: str) -> None:
        self.bad, self.bad_in_a_row, self.cause = self.bad + 1, self.bad_in_a_row + 1, cause
        if self.bad_in_a_row >= PATIENCE:
            self.give_up()

    def give_up(self) -> None:
        n, self.bad_in_a_row = self.bad_in_a_row, 0
        raise NonFiniteError(
            f"{n} batches in a row were skipped, because {CAUSES[self.cause]}. "
            "The weights are as they were after the last good step."
        )

    def reasons(self, scale: float) -> str:
        reasons = []
        if self.overflows:
            reasons.append(f"{self.overflows} overflowed, and the loss scale is now {scale:g}")
        if self.bad:
            reasons.append(f"in {self.bad}, {CAUSES[self.cause]}")
        return "; ".join(reasons)
