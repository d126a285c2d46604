"""The order in which the CPU kernels read quantised weights.

Rows go in groups of 16, the last one filled up with zeros. A group holds its rows' first blocks, then their second
blocks, and so on. The 16 blocks are interleaved field by field, so that a vector's lanes hold one field of 16 rows.
A field is 4 bytes of GGUF's block, or a float16 that stands alone at either end of it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_ROWS = 16


class Layout(NamedTuple):
    block_size: int  # in weights
    parts: tuple[tuple[int, torch.dtype], ...]  # so many fields, of this size

    @property
    def block_bytes(self) -> int:
        return sum(count * field.itemsize for count, field in self.parts)

    def shape(self, rows: int, columns: int) -> tuple[int, int, int]:
        return -(-rows // GROUP_ROWS), columns // self.block_size, GROUP_ROWS * self.block_bytes

    def interleave(self, blocks: Tensor, groups: Tensor) -> None:
        """Writes GGUF's (rows, row bytes) to `groups`."""
        if spare_rows := -len(blocks) % GROUP_ROWS:
            blocks = F.pad(blocks, (0, 0, 0, spare_rows))
        sources = blocks.reshape(len(groups), GROUP_ROWS, -1, self.block_bytes).split(self._part_bytes(), dim=3)
        for source, target in zip(sources, self._by_row(groups), strict=True):
            target.copy_(source.clone(memory_format=torch.contiguous_format).view(target.dtype))

    def select_rows(self, groups: Tensor, rows: Tensor) -> Tensor:
        """GGUF's (rows, row bytes), for the rows with these numbers."""
        group, lane = rows // GROUP_ROWS, rows % GROUP_ROWS
        parts = [part[group, lane].flatten().view(torch.uint8) for part in self._by_row(groups)]
        blocks = [part.view(-1, size) for part, size in zip(parts, self._part_bytes(), strict=True)]
        return torch.cat(blocks, dim=1).view(-1, groups.shape[1] * self.block_bytes)

    def _part_bytes(self) -> list[int]:
        return [count * field.itemsize for count, field in self.parts]

    def _by_row(self, groups: Tensor) -> list[Tensor]:
        """A view of each part, as (groups, rows, blocks, fields)."""
        parts = groups.split([GROUP_ROWS * size for size in self._part_bytes()], dim=2)
        return [
            part.view(field).unflatten(2, (count, GROUP_ROWS)).permute(0, 3, 1, 2)
            for part, (count, field) in zip(parts, self.parts, strict=True)
        ]


LAYOUTS = {  # in the order of csrc/launch.h
    "q8_0": Layout(32, ((1, torch.int16), (8, torch.int32))),
    "q4_0": Layout(32, ((1, torch.int16), (4, torch.int32))),
    "q5_0": Layout(32, ((1, torch.int16), (5, torch.int32))),
    "q4_K": Layout(256, ((36, torch.int32),)),
    "q5_K": Layout(256, ((44, torch.int32),)),
    "q6_K": Layout(256, ((52, torch.int32), (1, torch.int16))),
}
