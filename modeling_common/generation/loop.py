"""Greedy and sampled decoding."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..engine.decoder import Decoder
from ..engine.sampling import Sampler
from ..engine.settings import Settings
from ..engine.stopping import Stopper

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
    progress = Progress(len(sequences))
    finished: Tensor | None = None

    for step in range(1, new_tokens + 1):
        tokens, best, scores = sampler.choose(sequences, logits.to(torch.float32, copy=True))
        trace.add(logits, scores)
        if finished is not None and settings.fill_token is not None:
            tokens = tokens.masked_fill(finished, settings.fill_token)
        sequences = torch.cat((sequences, tokens[:, None]), dim=1)
        if streamer is not None:
            progress.require_finite(best)
            streamer.put(tokens.cpu())
        stops = stopper(sequences, trace.scores)
        if len(sequences) > 1:
            finished = stops if finished is None else finished | stops
        progress.unread.append((best, stops))
        is_last = step == new_tokens
        if (is_last or step % check_every == 0) and (progress.read_is_done() or is_last):
            break
        logits = next_logits(sequences)

    decoder.rewind(prompt.width + progress.steps - 1)
    return {"sequences": sequences[:, : prompt.width + progress.steps], **trace.first(progress.steps)}


class Progress:
    """What the host knows of the rows, which on a GPU may be a few steps behind."""

    def __init__(self, rows: int) -> None:
        self.going = list(range(rows))
        self.steps = 0  # those in which a row was still going
        self.unread: list[tuple[Tensor, Tensor]] = []  # each step's best scores, and which rows it stopped

    def read_is_done(self) -> bool:
        for best, stops in self.unread:
            if self.going:
                self.require_finite(best)
                stopped = stops.tolist()
                self.going, self.steps = [row for row in self.going if not stopped[row]], self.steps + 1
        self.unread.clear()
        return not self.going

    def require_finite(self, best: Tensor) -> None:
        scores = best.tolist()
        require_finite(scores[row] for row in self.going)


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


def require_finite(best_scores: Iterable[float]) -> None:
    if not all(map(math.isfinite, best_scores)):
        raise FloatingPointError(
            "The logits are not finite, or every token was ruled out, so no token can be chosen. "
            "In float16 this is usually an overflow: load the model in bfloat16."
        )
