"""Cuts and pads rows of ids, and the columns that go with them, into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

UNLIMITED = int(1e30)  # what checkpoints store as `model_max_length` when they have none
_FILLERS = {"attention_mask": 0, "token_type_ids": 0, "special_tokens_mask": 1, "offset_mapping": (0, 0)}


class BatchEncoding(dict[str, Any]):
    """`input_ids`, `attention_mask` and whatever else was asked for, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(
                f"The encoding has no {name}, only {', '.join(self)}. "
                "To match tokens with characters, pass return_offsets_mapping=True."
            )
        return self[name]

    def copy(self) -> "BatchEncoding":
        return BatchEncoding(self)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "BatchEncoding":
        """Moves the tensors, in place."""
        for name, value in self.items():
            if isinstance(value, torch.Tensor):
                self[name] = value.to(device=device, non_blocking=non_blocking)
        return self


def windows(length: int, room: int, stride: int, side: str) -> list[slice]:
    """The part of a row that truncation keeps, and then the parts that overflow. Neighbours share `stride` tokens."""
    if length <= room or not room:
        return [slice(0, room)]
    if not 0 <= stride < room:
        raise ValueError(f"stride must be below the {room} tokens that max_length leaves for text, not {stride}.")
    starts = range(0, length - stride, room - stride)
    if require_side(side) == "right":
        return [slice(start, start + room) for start in starts]
    return [slice(max(0, length - start - room), length - start) for start in starts]


def padded_width(rows: Sequence[Sequence[int]], padding: bool | str, max_length: int) -> int:
    if padding in (None, False, "do_not_pad"):
        return 0
    if padding in (True, "longest"):
        return max(map(len, rows), default=0)
    if padding != "max_length":
        raise ValueError(f'padding must be True, False, "longest" or "max_length", not {padding!r}.')
    if max_length >= UNLIMITED:
        raise ValueError('padding="max_length" needs max_length: this checkpoint states none.')
    return max_length


def pad_columns(columns: Mapping[str, list[Any]], width: int, side: str, pad_id: int | None) -> dict[str, list[Any]]:
    """Columns that have no filler, such as labels, stay as they are."""
    if width and pad_id is None:
        raise ValueError("Padding needs a pad token. Set `tokenizer.pad_token = tokenizer.eos_token`.")
    fillers, left = _FILLERS | {"input_ids": pad_id}, require_side(side) == "left"

    def fill(row: Sequence[Any], filler: Any) -> list[Any]:
        gap = [filler] * (width - len(row))
        return [*gap, *row] if left else [*row, *gap]

    return {
        name: [fill(row, fillers[name]) for row in rows] if name in fillers else rows for name, rows in columns.items()
    }


def as_batch(columns: Mapping[str, list[Any]], return_tensors: str | None) -> BatchEncoding:
    if return_tensors is None:
        return BatchEncoding(columns)
    if return_tensors not in ("pt", "np"):
        raise ValueError(f'return_tensors must be "pt", "np" or None, not {return_tensors!r}.')
    batch = BatchEncoding()
    for name, rows in columns.items():
        if len({len(row) for row in rows if isinstance(row, list)}) > 1:
            advice = "Pass padding=True, or truncation=True." if name == "input_ids" else "Pad that column yourself."
            raise ValueError(f"Rows of {name} with different lengths don't make a tensor. {advice}")
        try:
            tensor = torch.tensor(rows)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"The column {name!r} can't be made a tensor: {error}") from error
        tensor = tensor if tensor.numel() else tensor.long()
        batch[name] = tensor if return_tensors == "pt" else tensor.numpy()
    return batch


def plain(ids: Any) -> Any:
    """Tensors and arrays, also inside a list, as numbers or lists of them."""
    if isinstance(ids, list) and ids and not isinstance(ids[0], int):
        return [plain(item) for item in ids]
    return ids.tolist() if hasattr(ids, "tolist") else ids


def require_side(side: str) -> str:
    if side not in ("left", "right"):
        raise ValueError(f'padding_side and truncation_side are "left" or "right", not {side!r}.')
    return side
