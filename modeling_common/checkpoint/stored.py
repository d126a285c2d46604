"""A tensor as a checkpoint stores it, in whichever kind of file."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..files.file_tensor import FileTensor
from ..weights import Format


@dataclass(frozen=True)
class Stored:
    """Indexing it reads that part: blocks if there is a `format`, else floats."""

    tensor: FileTensor
    shape: tuple[int, ...]  # of the values that it stands for
    format: Format | None = None

    @property
    def kind(self) -> str:
        """The file's name for its type, such as "BF16" or "Q4_K"."""
        return self.tensor.kind

    @property
    def expanded_from_bytes(self) -> int:
        """Its size in the file, if it is quantised in a way that no format can hold but that can be expanded."""
        return 0

    def __getitem__(self, index: Any) -> Tensor:
        if not isinstance(index, slice):
            return self[:].view(self.shape)[index]
        return self.read_rows(*index.indices(self.tensor.shape[0])[:2])

    def read_rows(self, first: int, stop: int) -> Tensor:
        return self.tensor.read_floats(first, stop) if self.format is None else self.tensor.read_bytes(first, stop)
