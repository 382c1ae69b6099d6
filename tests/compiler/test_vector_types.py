"""The SIMD primitives agree with NumPy."""

import numba
import numpy as np

from flowmorph.compiler.simd import vector_types as simd
from flowmorph.compiler.simd.vector_types import WIDTH


@numba.njit
def evaluate_primitives(inputs, outputs):
    a, b = simd.load(inputs, 0), simd.load(inputs, WIDTH)
    results = (
        a + b,
        2.0 - a,
        a * b,
        a / b,
        simd.sqrt(simd.absolute(a)),
        simd.rint(a),
        simd.minimum(a, b),
        simd.maximum(a, b),
        simd.where((a < b) & (a >= 0.0), a, -1.0),
        simd.power_of_two(simd.rint(b)),
        simd.exponent(b),
        simd.to_float((simd.to_bits(b) >> 8) & 255),
        simd.gather(simd.address(inputs, WIDTH), 1, simd.rint(b)),
        simd.splat(simd.load_scalar(inputs, 3)),
        simd.splat(simd.reduce_max(b)),
        simd.splat(simd.reduce_sum(simd.rint(b))),
    )
    for index in range(len(results)):
        simd.store(outputs, index * WIDTH, results[index])


def test_primitives_equal_numpy():
    rng = np.random.default_rng(0)
    a = rng.normal(0, 5, WIDTH).astype(np.float32)
    b = rng.uniform(0.1, 9, WIDTH).astype(np.float32)
    a[:3] = np.nan, 2.5, -0.5
    expected = [
        a + b,
        2 - a,
        a * b,
        a / b,
        np.sqrt(abs(a)),
        np.rint(a),
        np.fmin(a, b),  # `b` where `a` is NaN
        np.fmax(a, b),
        np.where((a < b) & (a >= 0), a, -1),
        2 ** np.rint(b),
        np.floor(np.log2(b)),
        (b.view(np.uint32) >> 8) & 255,
        b[1 + np.rint(b).astype(int)],
        np.full(WIDTH, a[3]),
        np.full(WIDTH, b.max()),
        np.full(WIDTH, np.rint(b).sum()),
    ]
    actual = np.zeros((len(expected), WIDTH), np.float32)
    evaluate_primitives(np.stack([a, b]), actual)
    np.testing.assert_array_equal(actual, expected)
