"""What a flash kernel needs on a GPU, whoever provides it."""

import torch

from ..kernels.gpu import card
from .interface import Needs

INSTALL_FLASH_ATTN = "pip install flash-attn --no-build-isolation"
DTYPES: tuple[torch.dtype, ...] = card.HALF_DTYPES


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def obstacle(needs: Needs) -> str | None:
    return card.age_problem(capability(needs.device)) or shape_obstacle(needs, DTYPES)


def shape_obstacle(needs: Needs, dtypes: tuple[torch.dtype, ...]) -> str | None:
    if needs.dtype not in dtypes:
        return f"it needs dtype float16 or bfloat16, not {needs.dtype}"
    if needs.head_dim > 256 or needs.head_dim % 8:
        return f"it needs a head size that is a multiple of 8 up to 256, not {needs.head_dim}"
    return None
