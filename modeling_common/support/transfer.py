"""Sending the host's numbers to a device."""

from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Unlike `torch.tensor(values, device=...)`, it doesn't wait for the work that a GPU has queued."""
    return torch.as_tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=device.type == "cuda")
