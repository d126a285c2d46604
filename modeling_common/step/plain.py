"""Whether a model is exactly as this library built it. Fast paths step aside when it is not."""

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from ..kernels.dispatch import PLAIN_TYPES
from ..weights import QuantizedWeight

PACKAGE = __name__.partition(".")[0] + "."


def is_plain(model: nn.Module) -> bool:
    """No hooks, no patched `forward`, no one else's modules or tensor types, and no autocast."""
    return (
        not torch._C._is_any_autocast_enabled()
        and not is_intercepted(model)
        and all(_is_ours(module) for module in model.modules())
        and all(type(parameter) in (*PLAIN_TYPES, QuantizedWeight) for parameter in model.parameters())
    )


def is_intercepted(model: nn.Module) -> bool:
    """Whether calling one of its modules runs a hook, or a `forward` that was assigned to it."""
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks) or any(
        module._forward_hooks or module._forward_pre_hooks or _has_assigned_forward(module)
        for module in model.modules()
    )


def has_own_forward(module: nn.Module) -> bool:
    defined_in = getattr(type(module).forward, "__globals__", {}).get("__name__", "")  # `wraps` can't disguise this
    return defined_in.startswith(PACKAGE) and not _has_assigned_forward(module)


def _has_assigned_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) or module._compiled_call_impl is not None


def _is_ours(module: nn.Module) -> bool:
    if type(module) is nn.ModuleList:
        return True
    if type(module) is nn.Dropout:
        return not (module.training and module.p)
    return type(module).__module__.startswith(PACKAGE) and has_own_forward(module)
