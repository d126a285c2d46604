"""What FlashAttention-2 needs on a GPU, whoever provides it."""

import torch

from .interface import Needs

INSTALL_FLASH_ATTN = "pip install flash-attn --no-build-isolation"
DTYPES = (torch.float16, torch.bfloat16)


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def obstacle(needs: Needs) -> str | None:
    if (found := capability(needs.device)) < (8, 0):
        return f"it needs an Ampere GPU or later, and this one has compute capability {found[0]}.{found[1]}"
    if needs.dtype not in DTYPES:
        return f"it needs dtype float16 or bfloat16, not {needs.dtype}"
    if needs.head_dim > 256 or needs.head_dim % 8:
        return f"it needs a head size that is a multiple of 8 up to 256, not {needs.head_dim}"
    return None
