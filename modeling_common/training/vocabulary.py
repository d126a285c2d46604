"""Changes the number of tokens that a model knows."""

import torch
from torch import Tensor, nn

from ..kernels.dispatch import PLAIN_TYPES
from ..step.model import LanguageModel
from ..support import validation


def resize_token_embeddings(
    self: LanguageModel,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    mean_resizing: bool = True,
) -> nn.Module:
    """A new token's rows start as the mean of the others. Without `mean_resizing` they are random."""
    embedding, head = self.model.embed_tokens, self.lm_head
    size = len(embedding.weight) if new_num_tokens is None else new_num_tokens
    validation.require_int("new_num_tokens", size)
    if pad_to_multiple_of is not None:
        validation.require_int("pad_to_multiple_of", pad_to_multiple_of)
        size += -size % pad_to_multiple_of
    if size == len(embedding.weight) == len(head.weight) == self.config.vocab_size:
        return embedding
    has_lora = hasattr(embedding, "lora") or hasattr(head, "lora")  # from `load_adapter`, which keeps their classes
    if has_lora or not (isinstance(embedding, nn.Embedding) and isinstance(head, nn.Linear)):
        validation.refuse("Resizing embeddings that an adapter wraps", "resize them before adding the adapter")
    if self.ranks.size > 1 or any(type(layer.weight) not in PLAIN_TYPES for layer in (embedding, head)):
        validation.refuse("Resizing quantised or split embeddings", "resize the plain model, and save it")

    spread = None if mean_resizing else self.config.initializer_range
    table = _resized(embedding.weight, size, spread)
    head.weight = table if head.weight is embedding.weight else _resized(head.weight, size, spread)
    embedding.weight = table
    if head.bias is not None:
        head.bias = _resized(head.bias, size, spread)
    note_vocabulary(self)
    return embedding


def note_vocabulary(model: LanguageModel) -> None:
    """Brings the sizes that the layers and the config state up to date with the weights."""
    embedding = model.model.embed_tokens
    model.config.vocab_size = embedding.num_embeddings = len(embedding.weight)
    model.lm_head.out_features = len(model.lm_head.weight)
    if (getattr(embedding, "padding_idx", None) or 0) >= embedding.num_embeddings:
        embedding.padding_idx = None
    model.release_graph()


@torch.no_grad()
def _resized(weight: Tensor, size: int, spread: float | None) -> nn.Parameter:
    added = weight.new_empty(max(0, size - len(weight)), *weight.shape[1:])
    added = added.copy_(weight.mean(0)) if spread is None else added.normal_(std=spread)
    return nn.Parameter(torch.cat((weight[:size], added)), weight.requires_grad)
