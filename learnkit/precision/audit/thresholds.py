"""The audit's thresholds, each with its reason."""

import torch

# When it runs, and on how much.

EARLY_AUDITS = (100, 1000)
"""The batches, after the first, at which it runs early in a fit, when activations grow fastest."""
AUDIT_EVERY = 2000
"""Batches between later audits. Their share of the time then stays well under 2%."""
ROUTINE_ROWS = 4
"""The most rows in a routine audit, if rows are independent. It also takes at most half the batch, since an fp32 row
needs twice the memory."""
FEW_ROWS = 8
"""In a batch smaller than this, a finite fault is confirmed on all rows at once: halves of it make BatchNorm noisy.
Fewer targets than this say little of their spread."""
LARGER_ROWS, SMALLER_ROWS = 2, 16
"""An audit covers rows this many times larger or smaller than any in its batch. A batch with others is audited.
Small rows are far more common than large ones, and underflow sets in gradually."""
RANGE_HEADROOM = LARGER_ROWS**4
"""It covers no larger rows if some op's result is within this factor of overflow, which allows for a result that
grows as the input's fourth power."""
SAMPLE_SIZE = 2048
"""Roughly how many values are kept of a large tensor: from 586 to 4,095, as the stride is whole and avoids the factors
2, 3 and 5. They give an error that is spread over the tensor to within a few percent, but can miss a local one."""
OUTLINE_MODULES = 32
"""The first comparison takes levels of the module tree from the top, until it has this many modules. That reaches the
blocks of a deep model, and all of a small one."""

# What counts as a fault: an error above the limit that is also a jump from every error before it. Errors that build
# up slowly are what healthy deep models show.

ERROR_LIMIT = {torch.float16: 0.02, torch.bfloat16: 0.1}
"""The relative error of an activation or the loss. It is 41 and 26 times the worst error of one rounding, eps / 2."""
GRADIENT_ERROR_LIMIT = {torch.float16: 0.3, torch.bfloat16: 0.5}
"""Wider, since the gradient of each ReLU that rounding flips is all wrong."""
JUMP = 10
"""An error must be this many times the worst activation error before it."""
GRADIENT_JUMP = 4
"""A gradient's error must also be this many times the worst gradient error before it."""
FIXED_MARGIN = 4
"""A pin must bring the error this many times under the limit, or below a jump, so that it fixes the fault rather than
hides it."""
HARMLESS_NOISE, HARMLESS_EPS = 3, 2
"""A fault is harmless if an enclosing module's output is within this many times the worst earlier activation error, or
this many times half's eps (one rounding is up to eps / 2). A tiny residual branch is such a case."""
AFTER_HARMLESS = 5
"""After such a fault, `ERROR_LIMIT` is this many times wider, as a trace of it can show again: a class token of 1e-6
consists of nothing but what branches with a layer scale of 1e-6 add to it."""
LOSS_FLOOR = 0.1
"""Added to the loss before its relative error is taken, since a loss near zero has no meaningful one."""
GRADIENT_FLOOR_EPS = 1
"""The same for a module's gradient, in units of half's eps times the largest module's. Some gradients are zero but for
rounding, such as that of a bias before a norm layer."""
SIZE_FLOOR = 1e-30
"""The same for every tensor, so that one of all zeros has a relative error too. It is far below any that matters."""
OVERFLOW_HEADROOM = 4
"""After a training pass has overflowed and the audit's has not, results this close to the limit count as faults:
the two passes had different dropout masks."""

# What is not a fault.

MASK_FP32, MASK_HALF = -1e8, -1e4
"""Values below these are an attention mask's stand-ins for -inf, in which any huge negative is as good as another."""
DIVERGED = 1e15
"""Predictions past this blame the model, not the loss function, for a loss that is not finite. No healthy model
comes near it. One square overflows fp32 only at 1.8e19, but a sum of squares or a higher power does so sooner."""

# Pins that are made before anything has failed.

REGRESSION_TARGET = 16
"""Targets whose root mean square is above this are regression targets. Smaller ones may be classes or
probabilities, for which half is enough."""
REGRESSION_PREDICTION = 500
"""The same for predictions, where there are no targets. It is higher, since language models' logits reach hundreds."""
ROUNDING_OVER_SPREAD = 0.01
"""The last layer is pinned if rounding its results would be more than this share of the targets' spread."""
NARROW_SPREAD = 0.05
"""Small targets count as regression if rounding is more than this share of their spread. No label is that narrow."""
NOISE_OVER_SPREAD = 0.03
"""For those, an error of this share of the spread is a fault. It adds under 5% to an RMSE of a tenth of the spread."""
REGRESSION_COLUMNS = 64
"""Up to this many targets a row are judged each by itself. More are taken as one, like the pixels of an image."""
RESULT_HEADROOM = 4
"""The last layer is also pinned if the targets are within this factor of overflow: other batches hold larger ones."""
SMALLEST_WEIGHT = 2.0**-8
"""A module is pinned if its largest weight is below this share of half's smallest normal number. In fp16 at most two
bits of it are then left."""
