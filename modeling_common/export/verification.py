"""Runs an exported file against the model that it came from."""

from itertools import pairwise

import torch
from torch import Tensor

from ..step.model import LanguageModel
from .formats import Program
from .program import ModelWithCache

CHUNKS = (9, 3, 1, 1, 1, 1)  # a prefill, a second chunk, then decoding
ROUNDING = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.2}


def verify(program: Program, module: ModelWithCache, model: LanguageModel) -> float:
    """Returns the relative error of the program's logits, or raises if the export is at fault for it."""
    room = module.rope_threshold or module.cache.capacity
    sizes = torch.tensor(CHUNKS).clamp(max=module.max_chunk_len)
    ends = [0, *sizes.cumsum(0).clamp(max=room).unique().tolist()]
    ids = torch.randint(model.config.vocab_size, (2, 1, ends[-1]), generator=torch.Generator().manual_seed(0))
    last = torch.tensor(ends[1:]) - 1

    def logits_of(source: LanguageModel) -> Tensor:
        return torch.cat([source(row, logits_to_keep=last, rope_table=module.rope_table)[0] for row in ids])

    with torch.no_grad():
        calls = [(row[:, start:end].clone(), torch.arange(start, end)) for row in ids for start, end in pairwise(ends)]
        expected, traced = logits_of(model), logits_of(module.model)
        actual = torch.cat([program(*call) for call in calls]).view_as(expected)

    # Quantised activations make small differences grow, though to no more than quantising costs in the first place.
    error, allowed = _distance(actual, traced), ROUNDING[model.dtype] + 1.5 * _distance(traced, expected)
    if not error <= allowed:
        raise RuntimeError(
            f"The exported program's logits differ from the model's by {error:.2%}, where {allowed:.2%} is allowed, "
            "so it was not saved."
        )
    return _distance(actual, expected)


def _distance(actual: Tensor, expected: Tensor) -> float:
    """Relative to the logits' spread. A shift of them all changes no probability, so it doesn't count."""
    actual, expected = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (actual, expected))
    return float((actual - expected).norm() / expected.norm())
