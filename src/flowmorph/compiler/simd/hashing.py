"""The counter-based random numbers of `runtime/randomness.py`, on SIMD vectors."""

from __future__ import annotations

from flowmorph.aliases import Array
from flowmorph.compiler.simd.target import device_function, inline_function
from flowmorph.compiler.simd.vector_types import FloatVector, UInt64Vector, load, splat, to_bits, to_float
from flowmorph.runtime.randomness import mix

mix_bits = inline_function(mix)


@device_function
def compute_row_keys(
    seeds: Array, channel_count: int, stride: int, label_count: int, multipliers: Array
) -> UInt64Vector:
    """Hash the seeds of each row to a 64-bit key.

    Args:
        seeds: a pointer into the result of `pack_seeds`: the low and high half of each label, and then the values.
        channel_count: the number of channels in `seeds`.
        stride: the distance between two channels, in elements.
        label_count: the number of 64-bit labels.
        multipliers: an odd factor for each value.
    """
    keys = to_bits(splat(0.0))
    for channel in range(0, 2 * label_count, 2):
        low_half = to_bits(load(seeds, channel * stride))
        high_half = to_bits(load(seeds, (channel + 1) * stride))
        keys = mix_bits(keys + low_half + high_half * 2**32 + 1)
    for channel in range(2 * label_count, channel_count):
        # Adding 0.0 maps -0.0 to 0.0.
        keys += to_bits(load(seeds, channel * stride) + 0.0) * multipliers[channel - 2 * label_count]
    return mix_bits(keys)


@device_function
def draw_uniform(keys: UInt64Vector, salt: int) -> FloatVector:
    """Return (the top 23 bits of mix(key + salt) + 0.5) / 2^23, which is uniform in (0, 1)."""
    return (to_float((mix_bits(keys + salt) >> 41) & (2**23 - 1)) + 0.5) * 2.0**-23
