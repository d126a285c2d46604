"""Memory for weights. A CPU reads all of them at every step, and does so faster from huge pages."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor


def allocate(shapes: list[torch.Size], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Empty tensors, all made before any is touched: Linux joins neighbouring mappings, so small ones share pages."""
    if device.type != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return [torch.empty(shape, device=device, dtype=dtype) for shape in shapes]
    mappings = [mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE) for shape in shapes]
    with suppress(OSError):  # a kernel without huge pages
        for mapping in mappings:
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return [torch.frombuffer(memory, dtype=dtype).view(shape) for memory, shape in zip(mappings, shapes, strict=True)]
