"""What a model's weights really occupy."""

from collections.abc import Iterator

from torch import Tensor, nn

from .quantized import QuantizedWeight


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(parameter, QuantizedWeight) for parameter in model.parameters())


def stored_tensors(model: nn.Module, buffers: bool = True) -> Iterator[Tensor]:
    """The parameters and buffers. One that only wraps others, as quantised ones do, gives way to those."""
    for tensor in (*model.parameters(), *(model.buffers() if buffers else ())):
        yield from unwrap(tensor)


def memory_footprint(model: nn.Module, buffers: bool = True) -> int:
    return sum(tensor.nbytes for tensor in stored_tensors(model, buffers))


def unwrap(tensor: Tensor) -> Iterator[Tensor]:
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, name), Tensor):
            yield from unwrap(inner)
