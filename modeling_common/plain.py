"""Whether a model is exactly as this library built it. Fast paths step aside when it is not."""

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from .kernels.ops import PLAIN_TYPES

PACKAGE = __name__.partition(".")[0] + "."


def is_plain(model: nn.Module) -> bool:
    """No hooks, no patched `forward`, no one else's modules or tensor types, and no autocast."""
    if (
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch._C._is_any_autocast_enabled()
    ):
        return False
    return all(_is_untouched(module) for module in model.modules()) and all(
        type(parameter) in PLAIN_TYPES for parameter in model.parameters()
    )


def has_own_forward(module: nn.Module) -> bool:
    defined_in = getattr(type(module).forward, "__globals__", {}).get("__name__", "")  # `wraps` can't disguise this
    return defined_in.startswith(PACKAGE) and "forward" not in vars(module) and module._compiled_call_impl is None


def _is_untouched(module: nn.Module) -> bool:
    if type(module) is nn.ModuleList:
        return True
    if type(module) is nn.Dropout:
        is_ours = not (module.training and module.p) and "forward" not in vars(module)
    else:
        is_ours = type(module).__module__.startswith(PACKAGE) and has_own_forward(module)
    return is_ours and not module._forward_hooks and not module._forward_pre_hooks
