"""A one-dimensional conditional flow in torch: an affine map and a spline, on a logistic base distribution.

Its cumulative distribution function is

    F(value) = sigmoid(spline((value - shift) / scale) / BASE_SCALE)

The `parameters` of each function are a network's outputs, of shape (3 n_bins + 1, *value.shape): the shift, the log
scale, and the parameters of `evaluate_spline`. All zeros give a logistic distribution with the scale BASE_SCALE.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from flowmorph.jets.flows.network_inputs import build_formulas
from flowmorph.modelfile.constants import BASE_SCALE
from flowmorph.nn.splines import evaluate_spline

torch_formulas = build_formulas(
    decorator=lambda function: function,
    log=torch.log,
    exp=torch.exp,
    sqrt=torch.sqrt,
    absolute=torch.abs,
    maximum=torch.clamp_min,
)


def compute_cdf_logit(value: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
    """Return logit F(value), and the logarithm of its derivative with respect to `value`."""
    shift, log_scale, spline_parameters = parameters.tensor_split([1, 2])
    shift, log_scale = torch_formulas.decode_affine(shift[0], log_scale[0])
    latent, log_slope = evaluate_spline((value - shift) * torch.exp(-log_scale), spline_parameters)
    return latent / BASE_SCALE, log_slope - log_scale - math.log(BASE_SCALE)


def compute_log_density(value: Tensor, parameters: Tensor) -> Tensor:
    """Evaluate the density.

    Args:
        value: The points at which to evaluate it.
        parameters: A network's outputs, of shape (3 n_bins + 1, *value.shape).

    Returns:
        log F'(value), of shape `value.shape`.
    """
    logit, log_slope = compute_cdf_logit(value, parameters)
    absolute_logit = logit.abs()
    return log_slope - absolute_logit - 2 * nn.functional.softplus(-absolute_logit)


def compute_quantile(probability: Tensor, parameters: Tensor) -> Tensor:
    """Return F^-1(probability) = shift + scale spline^-1(BASE_SCALE logit(probability))."""
    shift, log_scale = torch_formulas.decode_affine(parameters[0], parameters[1])
    standardized, _ = evaluate_spline(BASE_SCALE * torch.logit(probability), parameters[2:], inverse=True)
    value: Tensor = shift + standardized * torch.exp(log_scale)
    return value
