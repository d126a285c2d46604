"""How many slots of how many tokens fit the memory that the model has left free."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ...modeling_common.causal_lm import CausalLM

CPU_SLOTS, ACCELERATOR_SLOTS = 8, 32
SHARE = 0.5  # of the free memory. The rest is for a step's working memory, and for other programs
USEFUL_CONTEXT = 4096  # slots are given up before the context goes below this
CONTAINER = Path("/sys/fs/cgroup")


def choose(models: list[CausalLM], slots: int | None, context: int | None) -> tuple[int, int]:
    """Fills in what is None. `models` are the one that is served, and then its draft if it has one."""
    device, longest = models[0].device, models[0].config.max_position_embeddings
    tokens = int(SHARE * free_bytes(device)) // bytes_per_token(models)
    if slots is None:
        most = CPU_SLOTS if device.type == "cpu" else ACCELERATOR_SLOTS
        slots = max(1, min(most, tokens // (context or min(longest, USEFUL_CONTEXT))))
    context = context or min(longest, tokens // slots // 256 * 256)
    if not context:
        raise MemoryError(f"The free memory holds only {tokens} tokens of cache. Try --quantize, or fewer sequences.")
    return slots, context


def bytes_per_token(models: list[CausalLM]) -> int:
    return sum(
        2 * model.config.num_hidden_layers * model.config.local_kv_heads * model.config.head_dim * model.dtype.itemsize
        for model in models
    )


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or its limit is "max"
        free = min(free, int((CONTAINER / "memory.max").read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0)
