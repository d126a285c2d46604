"""Watches one ordinary run of a step for what a recording of it would get wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..support.torch_internals import CallWatcher, OperatorWatcher, argument_names

READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# On a CPU these read a tensor's memory without calling any operator.
READS_MEMORY = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__)


def audit(step: Callable[[], Tensor]) -> tuple[Tensor, str | None]:
    """The step's result, and the first reason why it can't be replayed."""
    problems: list[str] = []
    with _Operators(problems), _Methods(problems):
        output = step()
    return output, problems[0] if problems else None


def reads_values(operator: Any, args: Any) -> bool:
    if operator is torch.ops.aten.index.Tensor:  # only a mask makes the result's shape depend on values
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return bool(READS_VALUES.intersection(operator.tags))


class _Operators(OperatorWatcher):
    def __init__(self, problems: list[str]) -> None:
        super().__init__()
        self.problems = problems

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if reads_values(func, args):
            self.problems.append(f"it reads a tensor's values in {func}")
        elif torch.Tag.nondeterministic_seeded in func.tags:
            names = argument_names(func)  # attention operators are tagged for their dropout, which may be off
            if "dropout_p" not in names or (dict(zip(names, args, strict=False)) | kwargs).get("dropout_p"):
                self.problems.append(f"it draws random numbers in {func}")
        return func(*args, **kwargs)


class _Methods(CallWatcher):
    def __init__(self, problems: list[str]) -> None:
        super().__init__()
        self.problems = problems

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in READS_MEMORY:
            self.problems.append(f"it reads a tensor's values in {func.__name__}")
        return func(*args, **(kwargs or {}))
