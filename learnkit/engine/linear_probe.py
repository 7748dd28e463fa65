"""The best linear head on fixed features: logistic or ridge regression, solved to convergence."""

from collections.abc import Callable

import torch
from torch import Tensor

# L2 penalties beside the summed loss, for centred features of length 1. Accuracy is flat for a factor of 3 either way.
CLASS_PENALTY, AMOUNT_PENALTY = 0.1, 0.5
ITERATIONS = 100
MOST_ON_HOST = 2**16
"""Weights. LBFGS's own arithmetic is many small ops and reads, so for a small head only the loss runs on a GPU."""
LEAST_SPREAD = 0.25
"""Of the features' mean. A head on nearly constant ones, such as RoBERTa's, would magnify the encoder's first step."""


def solve(
    features: Tensor,
    n_out: int,
    loss: Callable[[Tensor], Tensor] | None = None,
    amounts: Tensor | None = None,
    has_bias: bool = True,
) -> tuple[Tensor, Tensor]:
    """The weight and the bias that minimize the mean `loss(outputs)`, or else the squared error on `amounts`.

    Without `has_bias`, as for a decoder's head, the bias is 0.
    """
    if not features.isfinite().all():
        raise ValueError("The encoder's features are not all finite. Check the inputs for NaN and infinity.")
    centre = features.mean(0)
    length = (features - centre).square().sum(1).mean().sqrt().maximum(LEAST_SPREAD * centre.norm()).clamp(min=1e-6)
    centre = centre if has_bias else torch.zeros_like(centre)
    unit = (features - centre) / length
    if loss is not None:
        weight, bias = _descend(unit, n_out, loss, has_bias)
    else:
        assert amounts is not None
        gram, bias = unit.T @ unit, amounts.mean(0) if has_bias else amounts.new_zeros(n_out)
        gram.diagonal().add_(AMOUNT_PENALTY)
        weight = torch.linalg.solve(gram, unit.T @ (amounts - bias)).T
    return weight / length, bias - weight @ centre / length


@torch.enable_grad()
def _descend(unit: Tensor, n_out: int, loss: Callable[[Tensor], Tensor], has_bias: bool) -> tuple[Tensor, Tensor]:
    shapes = (n_out, unit.shape[1]), (n_out,)
    device = "cpu" if n_out * unit.shape[1] <= MOST_ON_HOST else unit.device
    weight, bias = (torch.zeros(shape, dtype=unit.dtype, device=device, requires_grad=True) for shape in shapes)
    bias.requires_grad_(has_bias)
    opt = torch.optim.LBFGS([weight, bias], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe")
    gain = 10.0  # Weights for features of length 1 are far larger than the bias. This evens out their curvature.

    def closure() -> Tensor:
        opt.zero_grad()
        mean = loss(unit @ (gain * weight).to(unit.device).T + bias.to(unit.device)).to(device)
        total = mean + CLASS_PENALTY / (2 * len(unit)) * (gain * weight).square().sum()
        total.backward()  # type: ignore[no-untyped-call]
        return total

    opt.step(closure)  # type: ignore[no-untyped-call]
    return gain * weight.detach().to(unit.device), bias.detach().to(unit.device)
