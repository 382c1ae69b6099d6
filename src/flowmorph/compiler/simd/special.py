"""Elementary functions, the normal CDF and its inverse on SIMD vectors, accurate to a few float32 ulps."""

from __future__ import annotations

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from flowmorph.compiler.simd.target import device_function, inline_function
from flowmorph.compiler.simd.vector_types import (
    FloatVector,
    absolute,
    exponent,
    maximum,
    minimum,
    multiply_add,
    power_of_two,
    rint,
    splat,
    sqrt,
    where,
)
from flowmorph.modelfile.constants import CDF_BOUND


def _compile_polynomial(
    leading_coefficient: float, *coefficients: float, centre: float = 0.0
) -> Callable[[FloatVector], FloatVector]:
    """Compile a polynomial in x - centre by Horner's method, from coefficients in descending order of degree."""

    @inline_function
    def evaluate(x: FloatVector) -> FloatVector:
        if centre != 0:
            x = x - centre
        result = splat(leading_coefficient)
        for coefficient in coefficients:
            result = multiply_add(result, x, coefficient)
        return result

    return evaluate


def _fit_polynomial(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> Callable[[FloatVector], FloatVector]:
    """Compile the Chebyshev interpolant of `function` on [low, high]."""
    centre, half_width = (low + high) / 2, (high - low) / 2
    fit = Chebyshev.interpolate(np.vectorize(lambda x: function(centre + x)), degree, domain=[-half_width, half_width])
    return _compile_polynomial(*fit.convert(kind=Polynomial).coef[::-1].tolist(), centre=centre)


def _compute_scaled_tail(v: float) -> float:
    """Return Φ(-z) exp(z^2 / 2) / v at z = 3 / v - 3, which is nearly a polynomial in v."""
    z = 3 / v - 3
    return math.erfc(z / 2**0.5) * math.exp(z * z / 2) / (2 * v)


_LN2 = math.log(2)
_LN2_HIGH = 355 / 512  # Cody-Waite reduction: its product with an exponent is exact in float32
_MIN_TAIL_PROBABILITY = NormalDist().cdf(-CDF_BOUND)

# Odd degrees keep the nodes off 0, where the first two quotients are 0 / 0.
_expm1_over_x = _fit_polynomial(lambda x: math.expm1(x) / x, -_LN2 / 2, _LN2 / 2, 5)
_atanh_over_x = _fit_polynomial(lambda square: math.atanh(square**0.5) / square**0.5, 0, 0.03, 3)
_cos = _fit_polynomial(lambda square: math.cos(square**0.5), 0, math.pi**2, 7)
_sin_over_x = _fit_polynomial(lambda square: math.sin(square**0.5) / square**0.5, 0, math.pi**2, 6)
# A minimax rational function of x^2 for tanh(x) / x, with a relative error of 7e-9 for |x| <= 8.
_tanh_numerator = _compile_polynomial(1.5292448e-08, 2.1939115e-05, 0.0035743127, 0.13446794, 1.0)
_tanh_denominator = _compile_polynomial(8.547689e-07, 0.00034157178, 0.026174802, 0.46780124, 1.0)
_scaled_tail = _fit_polynomial(_compute_scaled_tail, 3 / (3 + CDF_BOUND), 1, 8)
_quantile_over_distance = _fit_polynomial(
    lambda root: -NormalDist().inv_cdf(0.5 * math.exp(0.5 - root**2 / 2)) / (root - 1),
    1,
    math.sqrt(1 - 2 * math.log(2 * _MIN_TAIL_PROBABILITY)),
    17,
)


@inline_function
def clamp(x: FloatVector, low: FloatVector, high: FloatVector) -> FloatVector:
    """Clamp `x` to [low, high]. NaN gives `low`."""
    return minimum(maximum(x, low), high)


@inline_function
def exp(x: FloatVector) -> FloatVector:
    """Compute exp(x) = 2^n (1 + expm1(x - n log 2)), with x clamped to [-80, 80]."""
    x = clamp(x, -80.0, 80.0)
    n = rint(x * (1 / _LN2))
    remainder = multiply_add(n, _LN2_HIGH - _LN2, multiply_add(n, -_LN2_HIGH, x))
    scale = power_of_two(n)
    return multiply_add(scale, remainder * _expm1_over_x(remainder), scale)


@inline_function
def tanh(x: FloatVector) -> FloatVector:
    """Compute tanh(x), with x clamped to [-8, 8]."""
    x = clamp(x, -8.0, 8.0)
    return x * _tanh_numerator(x * x) / _tanh_denominator(x * x)


@inline_function
def log(x: FloatVector) -> FloatVector:
    """Compute log(2^n m) = n log 2 + 2 atanh((m - 1) / (m + 1)), with m within a factor sqrt(2) of 1."""
    n = exponent(x * 2**0.5)
    m = x * power_of_two(0.0 - n)
    s = (m - 1.0) / (m + 1.0)
    return multiply_add(n, _LN2, (s + s) * _atanh_over_x(s * s))


@inline_function
def cos_and_sin(x: FloatVector) -> tuple[FloatVector, FloatVector]:
    """Compute (cos x, sin x) for x in [-π, π]."""
    return _cos(x * x), x * _sin_over_x(x * x)


@device_function
def normal_cdf(z: FloatVector) -> tuple[FloatVector, FloatVector]:
    """Compute (Φ(z), 1 - Φ(z)), each with a small relative error. |z| is clamped to CDF_BOUND."""
    abs_z = minimum(absolute(z), CDF_BOUND)
    v = 3.0 / (3.0 + abs_z)
    tail = v * _scaled_tail(v) * exp(-0.5 * abs_z * abs_z)
    return where(z < 0.0, tail, 1.0 - tail), where(z < 0.0, 1.0 - tail, tail)


@device_function
def normal_quantile(below: FloatVector, above: FloatVector) -> FloatVector:
    """Invert `normal_cdf`, using the smaller of its two probabilities, which is the more precise."""
    tail = clamp(minimum(below, above), _MIN_TAIL_PROBABILITY, 0.5)
    root = sqrt(1.0 - 2.0 * log(tail + tail))
    abs_z = (root - 1.0) * _quantile_over_distance(root)
    return where(below < above, 0.0 - abs_z, abs_z)
