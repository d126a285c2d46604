"""A quantised matrix that stands where a layer's weight does."""

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..kernels.cpu.interleaving import GROUP_ROWS, LAYOUTS, Layout
from ..support.torch_internals import map_instances, wrapper_tensor, written_arguments
from .formats import FORMATS, Format
from .formats.format import pieces
from .memory import allocate

aten = torch.ops.aten


class QuantizedWeight(Tensor):
    """It has the shape and the dtype of the matrix that it stands for, and holds only that matrix's blocks.

    It can be moved, cast, copied and pickled. Any other operator sees an expanded copy, and none may write to it.
    """

    blocks: Tensor  # uint8: GGUF's (rows, row bytes), or on a CPU in the order of its kernels
    format: Format

    def __new__(cls, blocks: Tensor, format: Format, shape: Sequence[int], dtype: torch.dtype) -> "QuantizedWeight":
        if not dtype.is_floating_point:
            raise TypeError(f"A {format.name} weight stands for floats, not for {dtype}.")
        weight = wrapper_tensor(cls, shape, dtype, blocks.device)
        weight.blocks, weight.format = blocks, format
        return weight

    @classmethod
    def allocate(
        cls, matrices: Sequence[tuple[Format, Sequence[int]]], device: torch.device, dtype: torch.dtype
    ) -> list["QuantizedWeight"]:
        """An empty weight for each format and (rows, columns), to `fill`."""
        memory = allocate([_stored_shape(format, device, *shape) for format, shape in matrices], device, torch.uint8)
        return [cls(blocks, format, shape, dtype) for blocks, (format, shape) in zip(memory, matrices, strict=True)]

    @classmethod
    def from_blocks(
        cls, blocks: Tensor, format: Format, dtype: torch.dtype, device: torch.device | None = None
    ) -> "QuantizedWeight":
        """Copies GGUF's uint8 (rows, row bytes)."""
        if blocks.dim() != 2 or not blocks.numel() or blocks.shape[1] % format.block_bytes:
            raise ValueError(
                f"{tuple(blocks.shape)} is not rows of {format.name} blocks of {format.block_bytes} bytes."
            )
        shape = len(blocks), blocks.shape[1] // format.block_bytes * format.block_size
        return cls.allocate([(format, shape)], torch.device(device or blocks.device), dtype)[0].fill(blocks)

    def fill(self, blocks: Tensor, first_row: int = 0) -> "QuantizedWeight":
        """Copies in GGUF's uint8 (rows, row bytes): all rows, or some whole groups of 16."""
        rows, columns = self.shape
        end = first_row + len(blocks)
        are_groups = first_row % GROUP_ROWS == 0 and (end == rows or end % GROUP_ROWS == 0)
        are_rows = blocks.dtype is torch.uint8 and blocks.shape[1:] == (self.format.row_bytes(columns),)
        if not (are_rows and are_groups and 0 <= first_row <= end <= rows):
            raise ValueError(f"{tuple(blocks.shape)} {blocks.dtype} from row {first_row} does not fit {self}.")
        if (layout := _layout(self.format, self.device)) is None:
            self.blocks[first_row:end] = blocks
            return self
        for piece in pieces(len(blocks), columns):
            groups = self.blocks[(first_row + piece.start) // GROUP_ROWS : -(-(first_row + piece.stop) // GROUP_ROWS)]
            layout.interleave(blocks[piece], groups)
        return self

    def to_blocks(self) -> Tensor:
        """GGUF's uint8 (rows, row bytes)."""
        return select_rows(self.blocks, self.format, slice(0, self.shape[0]))

    def dequantize(self) -> Tensor:
        expanded = self.blocks.new_empty(self.shape, dtype=self.dtype)
        for piece in pieces(*self.shape):
            expanded[piece] = self.format.to_floats(select_rows(self.blocks, self.format, piece))
        return expanded

    def requires_grad_(self, requires_grad: bool = True) -> "QuantizedWeight":
        if requires_grad:
            warnings.warn(
                "Quantised weights can't be trained, and stay frozen. Train an adapter on them.", stacklevel=2
            )
        return self

    def share_memory_(self) -> "QuantizedWeight":
        self.blocks.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.blocks.is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.format.name}, {tuple(self.shape)}, {self.dtype}, {self.device})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, QuantizedWeight):
            self._refuse_writing()  # torch would accept it, and the blocks would go on being used
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.blocks, self.format = value.blocks, value.format

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        self._refuse_writing()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _unpickle, (self.to_blocks(), self.format.name, self.dtype, isinstance(self, nn.Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype]]:
        return ["blocks"], (self.format.name, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> "QuantizedWeight":
        return QuantizedWeight(inner["blocks"], FORMATS[context[0]], shape, context[1])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in (aten.detach.default, aten.alias.default):
            with torch.inference_mode(args[0].is_inference()):  # a view is of its base's kind
                return args[0]._holding(args[0].blocks)
        if func is aten.clone.default:
            return args[0]._holding(args[0].blocks.clone())
        if func is aten._to_copy.default:
            return args[0]._moved(kwargs.get("device") or args[0].device, kwargs.get("dtype") or args[0].dtype)
        if func is aten.copy_.default and _are_alike(*args[:2]):
            return args[0].fill(args[1].to_blocks())
        map_instances(cls, cls._refuse_writing, written_arguments(func, args, kwargs))
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):  # `to`, in inference mode
            return func.decompose(*args, **kwargs)
        args, kwargs = map_instances(cls, cls.dequantize, (args, kwargs))
        return func(*args, **kwargs)

    def _holding(self, blocks: Tensor) -> "QuantizedWeight":
        return QuantizedWeight(blocks, self.format, self.shape, self.dtype)

    def _moved(self, device: torch.device, dtype: torch.dtype) -> "QuantizedWeight":
        if device == self.device:  # the blocks are the same in every dtype
            return QuantizedWeight(self.blocks, self.format, self.shape, dtype)
        return QuantizedWeight.from_blocks(self.to_blocks(), self.format, dtype, device)

    def _refuse_writing(self) -> NoReturn:
        raise RuntimeError(  # `+=` would swallow a TypeError
            f"A weight that is quantised to {self.format.name} can't be changed, so an adapter can't be merged into "
            "it. Keep the adapter beside it, or change the unquantised model and quantise that."
        )


def select_rows(blocks: Tensor, format: Format, rows: Tensor | slice) -> Tensor:
    """Some rows of a weight's `blocks`, as GGUF's (rows, row bytes)."""
    if (layout := _layout(format, blocks.device)) is None:
        return blocks[rows]
    if isinstance(rows, slice):
        rows = torch.arange(rows.start, rows.stop, device=blocks.device)
    return layout.select_rows(blocks, rows)


def _layout(format: Format, device: torch.device) -> Layout | None:
    return LAYOUTS.get(format.name) if device.type == "cpu" else None


def _stored_shape(format: Format, device: torch.device, rows: int, columns: int) -> torch.Size:
    layout, row_bytes = _layout(format, device), format.row_bytes(columns)
    return torch.Size((rows, row_bytes) if layout is None else layout.shape(rows, columns))


def _are_alike(first: Tensor, second: Tensor) -> bool:
    if not isinstance(first, QuantizedWeight) or not isinstance(second, QuantizedWeight):
        return False
    return first.format == second.format and first.shape == second.shape


def _unpickle(blocks: Tensor, format_name: str, dtype: torch.dtype, is_parameter: bool) -> Tensor:
    weight = QuantizedWeight.from_blocks(blocks, FORMATS[format_name], dtype)
    return nn.Parameter(weight, requires_grad=False) if is_parameter else weight


torch.serialization.add_safe_globals([_unpickle])  # for `torch.load` of a state dict
