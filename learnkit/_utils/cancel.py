"""The exceptions by which callbacks and the precision policy steer the loop."""


class Signal(Exception):
    """Steers the loop, and is no error."""


class CancelBackwardException(Signal):
    """Skip this batch's backward pass."""


class CancelStepException(Signal):
    """Skip the optimizer's step, and clear the gradients."""


class CancelBatchException(Signal):
    """Go on at `after_batch`. Gradients stay, and add up with the next batch's."""


class CancelTrainException(Signal):
    """Go on at `after_train`."""


class CancelValidException(Signal):
    """Go on at `after_validate`."""


class CancelEpochException(Signal):
    """Go on at `score_epoch`."""


class CancelFitException(Signal):
    """Go on at `after_fit`."""


class RetryBatchException(Signal):
    """A pass failed in half precision, and new pins prevent that. Run the batch again from `around_batch`."""
