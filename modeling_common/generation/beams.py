"""Beam search, with transformers' scoring and stopping rules."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..engine.penalties import NO_TOKEN, bounded_factor
from ..engine.sampling import Sampler, require_token, spread
from ..engine.settings import Settings
from ..engine.stopping import Stopper
from ..support.transfer import to_device
from .batch import Batch
from .loop import Trace, first_logits

UNSTARTED = -1e9  # the score of a prompt's spare copies, so that the first step branches from one beam
LARGEST_EXPONENT = 700  # of e, in a Python float


@dataclass
class Hypothesis:
    score: float
    tokens: Tensor
    ancestry: Tensor  # the row that it came from at each step


class Finished:
    """The best complete sequences of one prompt."""

    def __init__(self, settings: Settings, new_tokens: int) -> None:
        if abs(settings.length_penalty) * math.log(new_tokens) > LARGEST_EXPONENT:
            raise ValueError(f"A length_penalty of {settings.length_penalty} overflows at {new_tokens} new tokens.")
        self.settings, self.new_tokens = settings, new_tokens
        self.best: list[Hypothesis] = []
        self.is_final = False

    def add(self, total: float, tokens: Tensor, ancestry: Tensor) -> None:
        if not self.is_final:
            self.best.append(Hypothesis(total / len(ancestry) ** self.settings.length_penalty, tokens, ancestry))
            self.best = sorted(self.best, key=lambda found: -found.score)[: self.settings.num_beams]

    def close_if_unbeatable(self, best_running_total: float, step: int) -> None:
        settings = self.settings
        if len(self.best) == settings.num_beams:
            length = self.new_tokens if settings.early_stopping == "never" and settings.length_penalty > 0 else step
            is_beatable = best_running_total / length**settings.length_penalty > self.best[-1].score
            self.is_final |= settings.early_stopping is True or not is_beatable


def beam_search(batch: Batch, sampler: Sampler, stopper: Stopper) -> dict[str, Any]:
    settings, prompt, beams, new_tokens = batch.settings, batch.prompt, batch.settings.num_beams, batch.new_tokens
    finished, trace = [Finished(settings, new_tokens) for _ in range(prompt.batch)], Trace(settings)
    sequences, logits = prompt.ids.repeat_interleave(beams, dim=0), first_logits(batch)
    # A very low temperature makes real scores as low as that.
    unstarted = UNSTARTED * max(1, 1e-3 / bounded_factor(settings.temperature)) if settings.do_sample else UNSTARTED
    ancestry, device = sequences[:, :0], sequences.device
    totals = to_device([0.0, *[unstarted] * (beams - 1)] * prompt.batch, device, torch.float32)

    for step in range(1, new_tokens + 1):
        scores = sampler.adjust(sequences, logits.float().log_softmax(-1))
        if settings.do_sample:
            scores = spread(*sampler.shortlist(scores), scores)
        scores = sampler.normalized(scores)
        trace.add(logits, scores)
        totals, parents, tokens = _candidates(scores + totals[:, None], prompt.batch, sequences.shape[1], sampler)
        sequences = torch.cat((sequences[parents], tokens[:, None]), dim=1)
        ancestry = torch.cat((ancestry[parents], parents[:, None]), dim=1)
        # One read of the device. float32 holds every id exactly, up to a vocabulary of 16 million.
        total_list, *numbers = torch.stack((totals, parents.float(), tokens.float())).tolist()
        parent_list, token_list = ([int(number) for number in row] for row in numbers)
        for token in token_list:
            require_token(token, batch.model.config.vocab_size)
        tails = [[*batch.sequences[i].tokens[-stopper.tail :], t] for i, t in zip(parent_list, token_list, strict=True)]
        by_criteria = stopper.ask_criteria(sequences, trace.scores)
        ended = [step == new_tokens or by_criteria[i] or stopper.is_ended(tail) for i, tail in enumerate(tails)]
        # A candidate that a processor ruled out is no result, and must not take the place of one that can go on.
        is_ruled_out = [total == -math.inf for total in total_list]
        ended = [ends or ruled_out for ends, ruled_out in zip(ended, is_ruled_out, strict=True)]

        going, candidates = [], len(sequences) // prompt.batch
        for row, results in enumerate(finished):
            own = range(row * candidates, (row + 1) * candidates)
            for i in own[:beams]:
                if ended[i] and not is_ruled_out[i]:
                    results.add(total_list[i], sequences[i], ancestry[i])
            going += sorted(own, key=ended.__getitem__)[:beams]
            results.close_if_unbeatable(-math.inf if ended[going[-beams]] else total_list[going[-beams]], step)
        if all(results.is_final for results in finished):
            break
        kept = to_device(going, device)
        totals = totals[kept] + to_device([unstarted * ended[i] for i in going], device, torch.float32)
        sequences, ancestry = sequences[kept], ancestry[kept]
        batch.reorder([parent_list[i] for i in going])
        batch.append([token_list[i] for i in going])
        logits = batch.next_logits()

    best = [found for results in finished for found in results.best[: settings.num_return_sequences]]
    return {
        "sequences": pad_sequence([found.tokens for found in best], True, settings.fill_token or 0),
        "sequences_scores": totals.new_tensor([found.score for found in best]) if settings.output_scores else None,
        "beam_indices": pad_sequence([found.ancestry for found in best], True, -1),
        "scores": trace.scores,
        "logits": trace.logits,
    }


def _candidates(totals: Tensor, batch: int, length: int, sampler: Sampler) -> tuple[Tensor, Tensor, Tensor]:
    """Each prompt's best continuations, in order: enough to fill the beams even if every beam also ends here."""
    beams, vocab = len(totals) // batch, totals.shape[1]
    totals = totals.view(batch, -1)
    is_finite = totals.amax(-1, keepdim=True).isfinite()
    ranked = sampler.add_noise(totals, length) if sampler.settings.do_sample else totals
    picks = ranked.topk(min(sampler.fewest_kept, vocab) * beams).indices
    totals, order = totals.gather(1, picks).sort(dim=1, descending=True, stable=True)
    picks = picks.gather(1, order)
    parents = picks // vocab + beams * torch.arange(batch, device=picks.device)[:, None]
    return totals.flatten(), parents.flatten(), torch.where(is_finite, picks % vocab, NO_TOKEN).flatten()
