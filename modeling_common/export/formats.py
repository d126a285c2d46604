"""Writing each kind of file, and running one."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from .lowering import lower
from .program import ModelWithCache, with_standard_operators

Program = Callable[[Tensor, Tensor], Tensor]  # from input_ids and cache_position to logits


def write(module: ModelWithCache, file_format: str, path: Path) -> None:
    with path.open("wb") as file:
        if file_format == "pt2":
            torch.export.save(with_standard_operators(module.trace()), file)
        else:
            lower(module).write_to_file(file)


def load(file_format: str, path: Path) -> Program:
    if file_format == "pt2":
        with path.open("rb") as file:
            return torch.export.load(file).module()
    from executorch.runtime import Runtime

    method = Runtime.get().load_program(path).load_method("forward")
    return lambda input_ids, cache_position: method.execute([input_ids, cache_position])[0]
