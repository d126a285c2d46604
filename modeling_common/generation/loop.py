"""Greedy and sampled decoding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .config import Settings
from .decoder import Decoder
from .sampling import Sampler
from .stopping import Stopper

GRAPH_STEPS_PER_CHECK = 8  # reading the stop flag makes the host wait for the GPU, so a few steps may be wasted instead


def decode(
    decoder: Decoder,
    next_logits: Callable[[Tensor], Tensor],
    sampler: Sampler,
    stopper: Stopper,
    new_tokens: int,
    streamer: Any,
) -> dict[str, Any]:
    settings, prompt = decoder.settings, decoder.prompt
    is_observed = streamer is not None or stopper.criteria or sampler.processors or settings.prompt_lookup_num_tokens
    check_every = GRAPH_STEPS_PER_CHECK if decoder.stepper.uses_graph and not is_observed else 1

    sequences, logits = prompt.ids, decoder.prefill()
    if decoder.rows > prompt.batch:
        rows = [row for row in range(prompt.batch) for _ in range(settings.num_return_sequences)]
        decoder.reorder(rows)
        sequences, logits = sequences[rows], logits[rows]
    trace = Trace(settings)
    going = torch.ones(len(sequences), dtype=torch.bool, device=sequences.device)
    unchecked: list[Tensor] = []  # recent steps' best scores, or 0 for a finished row
    still_going: list[Tensor] = []

    for step in range(1, new_tokens + 1):
        tokens, best, scores = sampler.choose(sequences, logits.to(torch.float32, copy=True))
        trace.add(logits, scores)
        unchecked.append(torch.where(going, best, 0))
        if settings.fill_token is not None and len(sequences) > 1:
            tokens = torch.where(going, tokens, settings.fill_token)
        sequences = torch.cat((sequences, tokens[:, None]), dim=1)
        is_checked = step % check_every == 0 or step == new_tokens
        if is_checked:
            require_finite(unchecked)
            unchecked.clear()
        if streamer is not None:
            streamer.put(tokens.cpu())
        going = going & ~stopper(sequences, trace.scores)
        still_going.append(going.any())
        if step == new_tokens or (is_checked and not still_going[-1]):
            break
        logits = next_logits(sequences)

    wanted = min(len(still_going), int(torch.stack(still_going).sum()) + 1)
    decoder.rewind(prompt.width + wanted - 1)
    return {"sequences": sequences[:, : prompt.width + wanted], **trace.first(wanted)}


class Trace:
    """Each step's scores and logits, if the caller asked for them."""

    def __init__(self, settings: Settings) -> None:
        wanted = settings.return_dict_in_generate
        self.scores: tuple[Tensor | None, ...] | None = () if wanted and settings.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if wanted and settings.output_logits else None

    def add(self, logits: Tensor, scores: Tensor | None) -> None:
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits.to(torch.float32, copy=True),)  # the next replay overwrites the original

    def first(self, steps: int) -> dict[str, Any]:
        return {"scores": self.scores and self.scores[:steps], "logits": self.logits and self.logits[:steps]}


def require_finite(best_scores: list[Tensor]) -> None:
    if not torch.stack(best_scores).isfinite().all():
        raise FloatingPointError(
            "The logits are not finite, or every token was ruled out, so no token can be chosen. "
            "In float16 this is usually an overflow: load the model in bfloat16."
        )
