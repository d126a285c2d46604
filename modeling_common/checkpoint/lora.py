"""An unmerged LoRA. It hooks its layer, whose class and weight stay as they are, quantised or not."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..step.declarations import replayable


class Lora(nn.Module):
    def __init__(self, down: Tensor, up: Tensor, bias: Tensor | None = None, gain: Tensor | None = None) -> None:
        """up: (outputs, rank), with the adapter's scale in it. gain: DoRA's factor for each output."""
        super().__init__()
        self.down, self.up = _frozen(down), _frozen(up)
        self.bias, self.gain = (None if vector is None else _frozen(vector) for vector in (bias, gain))

    def attach_to(self, layer: nn.Module) -> None:
        layer.add_module("lora", self)
        layer.register_forward_hook(self)


class LinearLora(Lora):
    def forward(self, layer: nn.Linear, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        output = output + F.linear(F.linear(inputs[0], self.down), self.up, self.bias)
        if self.gain is None:
            return output
        return output * self.gain if layer.bias is None else (output - layer.bias) * self.gain + layer.bias


class EmbeddingLora(Lora):
    def forward(self, layer: nn.Embedding, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + F.linear(F.embedding(inputs[0], self.down), self.up)


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.contiguous(), requires_grad=False)


replayable(LinearLora, EmbeddingLora)
