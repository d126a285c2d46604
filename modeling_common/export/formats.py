"""Writing each kind of file, and running one."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch
from torch import Tensor

from .lowering import lower
from .program import ModelWithCache, with_standard_operators

Program = Callable[[Tensor, Tensor], Tensor]  # from input_ids and cache_position to logits


def write(module: ModelWithCache, file_format: str, path: Path) -> None:
    with path.open("wb") as file:
        if file_format == "executorch":
            lower(module).write_to_file(file)
            return
        patient = _DefersErrors(file)
        torch.export.save(with_standard_operators(module.trace()), cast(BinaryIO, patient))
        if patient.error:
            raise patient.error


class _DefersErrors(io.RawIOBase):
    """torch's archive writer aborts the process if a write fails, so it is never told."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.error: BaseException | None = None
        self.position = 0

    def write(self, data: Any) -> int:
        try:
            if self.error is None:
                if self.file.tell() != self.position:
                    self.file.seek(self.position)
                self.file.write(data)
        except BaseException as error:
            self.error = error
        self.position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = {io.SEEK_SET: 0, io.SEEK_CUR: self.position}[whence] + offset
        return self.position

    def writable(self) -> bool:
        return True

    seekable = writable


def load(file_format: str, path: Path) -> Program:
    if file_format == "pt2":
        with path.open("rb") as file:
            return torch.export.load(file).module()
    from executorch.runtime import Runtime

    method = Runtime.get().load_program(path).load_method("forward")
    return lambda input_ids, cache_position: method.execute([input_ids, cache_position])[0]
