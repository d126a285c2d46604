"""8-bit and 4-bit weights through torchao, in the forms that XNNPACK has kernels for."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import Embedding
from ..step.model import LanguageModel
from ..support.extras import require_extra

SCHEMES = ("int8", "int4")
GROUP = 32  # 4-bit weights that share a scale


def quantize(model: LanguageModel, scheme: str) -> None:
    """Replaces the model's weights and never writes to them. Linear layers round their inputs to 8 bits as they run."""
    if scheme not in SCHEMES:
        raise ValueError(f"quantize must be one of {', '.join(SCHEMES)} or None, not {scheme!r}.")
    require_extra("torchao", "executorch", "Quantising")
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig as Config
    from torchao.quantization import PerAxis, PerGroup, quantize_
    from torchao.utils import unwrap_tensor_subclass

    int8 = Config(weight_dtype=torch.int8, weight_granularity=PerAxis(0))
    int4 = Config(
        weight_dtype=torch.int4,  # type: ignore[attr-defined]
        weight_granularity=PerGroup(GROUP),
        intx_choose_qparams_algorithm="hqq_scale_only",
    )
    for layer in list(model.modules()):
        if isinstance(layer, nn.Linear):
            # The head's errors go straight into the logits, so it keeps 8 bits.
            takes_int4 = scheme == "int4" and layer is not model.lm_head and layer.in_features % GROUP == 0
            quantize_(layer, int4 if takes_int4 else int8)
    unwrap_tensor_subclass(model)
    if type(model.model.embed_tokens) is Embedding:
        Int8Embedding.convert(model.model.embed_tokens)


class Int8Embedding(Embedding):
    """Scales only the rows that it looks up. torchao's needs a kernel that ExecuTorch's default build lacks."""

    codes: Tensor  # (vocab, hidden) int8. `weight` is (vocab, 1): each row's scale

    @classmethod
    def convert(cls, embedding: Embedding) -> None:
        scales = (embedding.weight.abs().amax(1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float16).tiny)
        embedding.register_buffer("codes", (embedding.weight.float() / scales).round().clamp(-127, 127).to(torch.int8))
        embedding.weight = nn.Parameter(scales, requires_grad=False)
        embedding.__class__ = cls  # the same module, so its hooks stay

    def forward(self, input_ids: Tensor) -> Tensor:
        return F.embedding(input_ids, self.codes).to(self.weight.dtype) * super().forward(input_ids)
