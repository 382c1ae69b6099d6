"""Counter-based random numbers, which depend on an object's values and not on its index in a batch or on the device.

Each row is hashed to a 64-bit key. A key and the salt of a named stream give one uniform random number.

Keys are uint64 in NumPy. torch has no arithmetic on that type, so tensors, and the intermediate values in this module,
have the same bits as int64. `docs/model-file.md` specifies the hash, and `compiler/simd/hashing.py` implements it for
kernels.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from flowmorph.aliases import Array
from flowmorph.runtime.arrays import AnyArray, as_array_like, cast, get_array_namespace, is_tensor, make_contiguous

_UNIFORM_BITS = 23  # so that (integer + 1/2) is exact in float32
_CPU_BLOCK_ELEMENTS = 8192  # a block of this many int64 stays in the CPU's cache


UInt64Vector = AnyArray  # the name under which the C++ transpiler knows the type of `mix`


def mix(bits: UInt64Vector) -> UInt64Vector:
    """Apply the finaliser of SplitMix64 (Steele, Lea and Flood, 2014) in place.

    Args:
        bits: an int64 array, which is overwritten.

    Returns:
        The same array.
    """
    # The masks turn int64's arithmetic shifts into logical ones. Subtracting 2**64 gives a constant's bits as int64.
    bits ^= (bits >> 30) & (2**34 - 1)
    bits *= 0xBF58476D1CE4E5B9 - 2**64
    bits ^= (bits >> 27) & (2**37 - 1)
    bits *= 0x94D049BB133111EB - 2**64
    bits ^= (bits >> 31) & (2**33 - 1)
    return bits


def make_multipliers(count: int) -> Array:
    """Return the odd multipliers of the value columns in `compute_row_keys`.

    Args:
        count: the number of value columns.

    Returns:
        int64 of shape (count,), whose element i is mix(i + 1) | 1.
    """
    multipliers: Array = mix(np.arange(1, count + 1, dtype=np.int64)) | 1
    return multipliers


def _encode_label(label: AnyArray) -> AnyArray:
    """Return int64: the value of an integer in any dtype, such as an event number, and otherwise the float64 bits."""
    xp = get_array_namespace(label)
    is_float = label.is_floating_point() if is_tensor(label) else label.dtype.kind == "f"
    if not is_float:
        return cast(label, "int64")
    values = cast(label, "float64")
    is_integer = (values == xp.round(values)) & (xp.abs(values) < 2.0**63)
    integers = cast(xp.where(is_integer, values, 0), "int64")
    return xp.where(is_integer, integers, values.view(xp.int64))


def compute_row_keys(labels: Sequence[AnyArray], values: Sequence[AnyArray], row_count: int) -> AnyArray:
    """Hash each row to a 64-bit key.

    Starting from h = 0, each label sets h = mix(h + label + 1). The key is then
    mix(h + sum_i multiplier_i * bits(value_i)), modulo 2**64.

    Args:
        labels: identifier columns of shape (row_count,), such as event numbers, which are hashed with all 64 bits.
        values: columns of shape (row_count,), which are hashed as float32. There must be at least one label or value.
        row_count: the number of rows.

    Returns:
        The keys, of shape (row_count,): uint64 for NumPy inputs, and int64 for tensors.
    """
    first_column = [*labels, *values][0]
    xp = get_array_namespace(first_column)
    keys = xp.zeros(row_count, dtype=xp.int64, device=first_column.device)
    for label in labels:
        keys = mix(keys + _encode_label(label) + 1)
    with np.errstate(over="ignore", invalid="ignore"):
        for column, multiplier in zip(values, make_multipliers(len(values)).tolist(), strict=True):
            bits = (cast(column, "float32") + 0).view(xp.uint32)  # adding zero turns -0.0 into 0.0
            keys += cast(bits, "int64") * multiplier
    keys = mix(keys)
    return keys if is_tensor(keys) else keys.view(np.uint64)


def pack_seeds(labels: Sequence[AnyArray], values: Sequence[AnyArray]) -> AnyArray:
    """Pack the arguments of `compute_row_keys` into one float32 matrix, for a kernel to hash.

    Args:
        labels: identifier columns of shape (n_rows,).
        values: value columns of shape (n_rows,).

    Returns:
        float32 of shape (2 * n_labels + n_values, n_rows): the bits of each label's low and high half, then the values.
    """
    xp = get_array_namespace([*labels, *values][0])
    channels = []
    for label in labels:
        halves = make_contiguous(_encode_label(label)).view(xp.float32)
        channels += [halves[0::2], halves[1::2]]
    with np.errstate(over="ignore"):
        channels += [cast(column, "float32") for column in values]
        return xp.stack(channels)


def hash_packed_seeds(seeds: AnyArray, label_count: int) -> AnyArray:
    """Compute the row keys from packed seeds.

    Args:
        seeds: the result of `pack_seeds(labels, values)`.
        label_count: `len(labels)`.

    Returns:
        The keys that `compute_row_keys` gives for `labels` and `values`, of shape (n_rows,).
    """
    xp = get_array_namespace(seeds)
    labels = []
    for index in range(label_count):
        halves = seeds[2 * index : 2 * index + 2].T  # (n_rows, 2)
        labels.append(make_contiguous(halves).reshape(-1).view(xp.int64))
    return compute_row_keys(labels, list(seeds[2 * label_count :]), seeds.shape[1])


def make_salts(seed: int, names: Sequence[str]) -> Array:
    """Derive the salts that select independent random streams in `draw_uniforms`.

    Args:
        seed: the random seed.
        names: the name of each stream.

    Returns:
        uint64 of shape (n_streams,): the first 8 bytes of the SHA-256 digest of "<seed> <name>", big-endian.
    """
    digests = (hashlib.sha256(f"{seed} {name}".encode()).digest() for name in names)
    return np.array([int.from_bytes(digest[:8]) for digest in digests], np.uint64)


def draw_uniforms(keys: AnyArray, salts: Array) -> AnyArray:
    """Compute the uniform random number of each stream and row: ((mix(key + salt) >> 41) + 1/2) / 2**23.

    Args:
        keys: row keys of shape (n_rows,), from `compute_row_keys`.
        salts: uint64 of shape (n_streams,), from `make_salts`.

    Returns:
        float32 of shape (n_streams, n_rows) in the open interval (0, 1), on the device of `keys`.
    """
    xp = get_array_namespace(keys)
    keys = keys.view(xp.int64)
    signed_salts = as_array_like(keys, salts.view(np.int64))
    uniforms = xp.empty((len(salts), len(keys)), dtype=xp.float32, device=keys.device)
    # A GPU is fastest with few large operations, and a CPU with blocks that stay in its cache.
    streams_per_block = len(salts) if is_tensor(keys) else max(_CPU_BLOCK_ELEMENTS // max(len(keys), 1), 1)
    for start in range(0, len(salts), streams_per_block):
        streams = slice(start, start + streams_per_block)
        top_bits = (mix(keys + signed_salts[streams, None]) >> (64 - _UNIFORM_BITS)) & (2**_UNIFORM_BITS - 1)
        uniforms[streams] = cast(top_bits, "int32")
    uniforms += 0.5
    uniforms *= 2.0**-_UNIFORM_BITS
    return uniforms
