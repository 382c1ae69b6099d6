"""The private API of torch."""

from __future__ import annotations

import torch

from flowmorph.errors import guard_private_api


def has_native_bfloat16() -> bool:
    """Return whether the CPU has the AVX-512 bfloat16 instructions.

    The public `torch.cpu.get_capabilities` does not exist in the oldest supported release, torch 2.6.
    """
    with guard_private_api("torch"):
        return bool(torch.cpu._is_avx512_bf16_supported())
