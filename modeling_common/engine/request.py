"""One prompt in an engine: what its caller sees, and the checks that it passes on the way in."""

import operator
import traceback
from dataclasses import dataclass, field
from typing import Any

from ..support import validation
from .logprobs import Logprobs
from .sampling import Sampler
from .settings import OF_A_DRAFT, Settings
from .stopping import Stopper

OWN_LOGPROBS = "pass logprobs=True, or use generate"
# name: the alternative
REFUSED = {
    "num_beams": "use generate",
    "num_return_sequences": "add the prompt once for each answer",
    "compile": "its steps are replayed already",
    "disable_compile": "an engine's requests share their steps, so use generate",
    "max_cache_len": "pass it when you make the Engine",
    "return_dict_in_generate": "read the request that add returns",
    "output_scores": OWN_LOGPROBS,
    "output_logits": OWN_LOGPROBS,
    **dict.fromkeys(OF_A_DRAFT, "its requests share their steps, so set it in the draft's generation_config"),
}
CHANGE_THE_TOKENS = ("num_beams", "num_return_sequences")


@dataclass(eq=False)
class Request:
    """The engine fills it in as it goes."""

    request_id: str
    prompt_ids: list[int]
    generated_tokens: list[int] = field(default_factory=list)  # with the token that stopped it, if one did
    finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
    error: Exception | None = None
    logprobs: list[float] = field(default_factory=list)  # of the generated tokens, if they were asked for
    prompt_logprobs: list[float] = field(default_factory=list)  # of the prompt's tokens after the first, likewise
    cached_tokens: int = 0  # of the prompt, which its slot held already
    top_logprobs: list[dict[int, float]] = field(default_factory=list)  # the likeliest ids in each place, best first
    prompt_top_logprobs: list[dict[int, float]] = field(default_factory=list)

    def is_finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class Job:
    """The engine's side of a request."""

    request: Request
    settings: Settings
    new_tokens: int
    sampler: Sampler
    stopper: Stopper
    logprobs: Logprobs | None
    prompt_logprobs: Logprobs | None

    def takes_the_best(self, length: int) -> bool:
        """With no token to give, the best one only shows whether the logits are finite."""
        return not self.new_tokens or self.sampler.takes_the_best(length)


def wanted_logprobs(logprobs: bool, prompt_logprobs: bool, top: int) -> tuple[Logprobs | None, Logprobs | None]:
    for name, value in (("logprobs", logprobs), ("prompt_logprobs", prompt_logprobs)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}. top_logprobs takes a number.")
    validation.require_int("top_logprobs", top, least=0)
    if top and not (logprobs or prompt_logprobs):
        raise ValueError("top_logprobs needs logprobs=True or prompt_logprobs=True.")
    return Logprobs(top) if logprobs else None, Logprobs(top) if prompt_logprobs else None


def refuse_batch_settings(settings: Settings, arguments: dict[str, Any]) -> None:
    """A model's own generation config may ask for outputs that a request doesn't have; that changes no token."""
    for name, alternative in REFUSED.items():
        is_set = getattr(settings, name) != getattr(Settings, name)
        if is_set and (name in arguments or name in CHANGE_THE_TOKENS):
            validation.refuse(f"{name} in an Engine", alternative)


def without_frames(error: Exception) -> Exception:
    """A traceback's frames would keep the engine's cache alive for as long as the request, so it is kept as text."""
    error.__cause__, error.__context__ = Exception("".join(traceback.format_exception(error))), None
    return error.with_traceback(None)


def checked_prompt(prompt_ids: Any, vocab_size: int) -> list[int]:
    values = prompt_ids.tolist() if hasattr(prompt_ids, "tolist") else prompt_ids
    if isinstance(values, list) and len(values) == 1 and isinstance(values[0], list):
        values = values[0]  # a tokenizer's batch of one
    if not isinstance(values, list | tuple | range) or not all(hasattr(value, "__index__") for value in values):
        raise TypeError(
            f"A prompt must be one list or tensor of token ids, not {str(prompt_ids)[:60]!r}. Use tokenizer.encode."
        )
    ids = [operator.index(value) for value in values]
    if not ids:
        raise ValueError("The prompt is empty.")
    if outside := [token for token in ids if not 0 <= token < vocab_size]:
        raise ValueError(f"The prompt holds token id {outside[0]}, out of range for a vocab_size of {vocab_size}.")
    return ids
