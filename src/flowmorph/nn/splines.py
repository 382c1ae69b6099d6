"""The rational-quadratic spline in torch.

A test checks that it equals normflows' spline. It differs in two ways: the bins are the first axis, which is several
times faster on a CPU, and the inverse has no discriminant that rounding can make negative.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from flowmorph.modelfile.constants import MIN_BIN, MIN_SLOPE, TAIL_BOUND, UNIT_SLOPE


def disable_autocast() -> torch.autocast:
    """Return a context manager that disables the bfloat16 autocast of a CPU training step."""
    return torch.autocast("cpu", enabled=False)


def evaluate_spline(value: Tensor, parameters: Tensor, *, inverse: bool = False) -> tuple[Tensor, Tensor]:
    """Evaluate the monotone rational-quadratic spline of Durkan et al. (arXiv:1906.04032).

    In a bin from (x0, y0) to (x1, y1), with mean slope s and with slopes d0 and d1 at its ends,

        y = y0 + (y1 - y0) (s r^2 + d0 r (1 - r)) / (s + (d0 + d1 - 2 s) r (1 - r)),  r = (x - x0) / (x1 - x0)

    Outside [-TAIL_BOUND, TAIL_BOUND] it is the identity.

    Args:
        value: x, or y if `inverse`.
        parameters: Shape (3 n_bins - 1, *value.shape): the logits of the bin widths, those of the bin heights, and the
            slopes at the inner knots before a softplus. All zeros give the identity.
        inverse: Whether to evaluate the inverse function.

    Returns:
        The transformed value and the logarithm of its derivative with respect to `value`, both of shape `value.shape`.
    """
    bin_count = (len(parameters) + 1) // 3
    size_logits, slope_logits = parameters.flatten(1).split(2 * bin_count)
    clamped = value.flatten().clamp(-TAIL_BOUND, TAIL_BOUND)

    # The cumulative sum of the bin sizes is a product with a triangular matrix.
    knot_indices = torch.arange(bin_count + 1, device=value.device)[:, None]
    is_below_knot = (knot_indices > knot_indices.T[:, :-1]).to(value.dtype)
    min_sizes = MIN_BIN * is_below_knot.sum(dim=1, keepdim=True)
    cumulative_matrix = 2 * TAIL_BOUND * (is_below_knot * (1 - MIN_BIN * bin_count) + min_sizes)
    with disable_autocast():
        edges = (cumulative_matrix - TAIL_BOUND) @ size_logits.view(2, bin_count, -1).softmax(dim=1)

    bin_index = (edges[int(inverse), 1:-1] <= clamped).sum(dim=0, dtype=torch.uint8)
    bin_knots = bin_index + knot_indices[:2]
    x0, x1, y0, y1 = edges.gather(1, bin_knots.expand(2, 2, -1)).flatten(0, 1)
    is_inner_knot = (bin_knots > 0) & (bin_knots < bin_count)
    knot_logits = slope_logits.gather(0, (bin_knots - 1).clamp(0, bin_count - 2)) * is_inner_knot
    d0, d1 = MIN_SLOPE + functional.softplus(knot_logits + UNIT_SLOPE)
    width, height = x1 - x0, y1 - y0
    s = height / width

    if inverse:
        t = ((clamped - y0) / height).clamp(0, 1)
        b = d0 * (1 - t) - d1 * t
        root = torch.sqrt(b * b + 4 * s * s * t * (1 - t))
        numerator = torch.where(b > 0, 2 * s * t, root - b)
        r = numerator / (numerator + torch.where(b > 0, root + b, 2 * s * (1 - t)))
    else:
        r = ((clamped - x0) / width).clamp(0, 1)
    q = 1 - r
    numerator = r * (s * r + d0 * q)
    denominator = numerator + q * (s * q + d1 * r)
    log_slope = torch.log((d1 * r * r + q * (2 * s * r + d0 * q)) * (s / denominator) ** 2).view_as(value)
    log_slope = log_slope * (value.abs() < TAIL_BOUND)
    if inverse:
        return value + (x0 + r * width - clamped).view_as(value), -log_slope
    return value + (y0 + height * numerator / denominator - clamped).view_as(value), log_slope
