"""Reading the chosen tokens' scores out of what `generate` returned."""

import torch
from torch import Tensor

from ..step.model import LanguageModel


def compute_transition_scores(
    self: LanguageModel,
    sequences: Tensor,
    scores: tuple[Tensor, ...],
    beam_indices: Tensor | None = None,
    normalize_logits: bool = False,
) -> Tensor:
    """(sequences, new tokens): each token's score at the step that chose it, and 0 after a beam has ended."""
    if not scores:
        raise ValueError("There are no scores. Pass return_dict_in_generate=True and output_scores=True to generate.")
    if beam_indices is None:
        if len(sequences) != len(scores[0]):
            raise ValueError(f"{len(sequences)} sequences have {len(scores[0])} rows of scores. Pass beam_indices.")
        beam_indices = torch.arange(len(sequences), device=sequences.device)[:, None].expand(-1, len(scores))
    steps, columns = int((beam_indices >= 0).sum(1).max()), []
    for rows, tokens, step in zip(beam_indices.T[:steps], sequences.T[-steps:], scores, strict=False):
        table = step.log_softmax(-1) if normalize_logits else step
        is_real = (rows >= 0) & (tokens < table.shape[1])  # a pad id need not be in the vocabulary
        columns.append(torch.where(is_real, table[rows * is_real, tokens * is_real], 0))
    return torch.stack(columns, dim=1)
