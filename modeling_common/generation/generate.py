"""`generate`: reads the arguments, and puts the parts together."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..engine.decoder import Decoder
from ..engine.sampling import Processor, Sampler
from ..engine.settings import GenerationConfig, resolve_settings
from ..engine.speculation import Speculator
from ..engine.stopping import Criterion, Stopper
from ..padded.cache import StaticCache
from ..padded.outputs import GenerateOutput
from ..support import aliases, validation
from .beams import beam_search
from .loop import decode
from .prompt import Prompt

if TYPE_CHECKING:
    from ..causal_lm import CausalLM


def generate(
    self: "CausalLM",
    inputs: Tensor | None = None,
    generation_config: GenerationConfig | None = None,
    logits_processor: Iterable[Processor] | None = None,
    stopping_criteria: Iterable[Criterion] | None = None,
    *,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    past_key_values: StaticCache | None = None,
    cache: StaticCache | None = None,
    streamer: Any = None,
    tokenizer: Any = None,
    **arguments: Any,
) -> Any:
    """Continues a batch of prompts, and returns them with their new tokens. docs/generation.md lists the settings."""
    with _closing(streamer), _without_gradients():
        _refuse_prompt_tuning(self)
        tokenizer_eos = getattr(tokenizer, "eos_token_id", None)
        settings = resolve_settings(self.generation_config, generation_config, arguments, tokenizer_eos)
        input_ids, vocab_size = aliases.either(inputs=inputs, input_ids=input_ids), self.config.vocab_size
        if input_ids is None and settings.bos_token_id is not None:
            input_ids, attention_mask = torch.tensor([[settings.bos_token_id]]), torch.tensor([[1]])
        prompt = Prompt(input_ids, attention_mask, settings, vocab_size, self.device)
        new_tokens = settings.new_token_budget(prompt.width, self.config.max_position_embeddings)
        sampler = Sampler(settings, prompt, logits_processor or (), vocab_size)
        stopper = Stopper(settings, prompt, stopping_criteria or (), tokenizer)
        if streamer is not None and settings.num_beams > 1:
            raise ValueError("A streamer can't follow num_beams > 1: the best beam is known only at the end.")
        if ranks := getattr(self, "_ranks", None):  # the model is split over several processes
            ranks.agree(sampler, stopper)

        cache = aliases.either(past_key_values=past_key_values, cache=cache)
        decoder = Decoder(self, prompt, settings, new_tokens, cache)
        source = Speculator(decoder, prompt, settings) if settings.prompt_lookup_num_tokens else decoder
        with decoder.running():
            if streamer is not None:
                streamer.put(prompt.ids.repeat_interleave(settings.num_return_sequences, dim=0).cpu())
            if settings.num_beams > 1:
                result = beam_search(decoder, sampler, stopper, new_tokens)
            else:
                result = decode(decoder, source.next_logits, sampler, stopper, new_tokens, streamer)
    if settings.return_dict_in_generate:
        return GenerateOutput.of(**result, past_key_values=decoder.cache)
    return result["sequences"]


@contextmanager
def _without_gradients() -> Iterator[None]:
    """Also leaves inference mode: what one call keeps for the next must work outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def _closing(streamer: Any) -> Iterator[None]:
    """Whatever happens, a reader in another thread is not left waiting."""
    try:
        yield
    except BaseException as error:
        if hasattr(streamer, "fail"):
            streamer.fail(error)
        elif streamer is not None:
            streamer.end()
        raise
    if streamer is not None:
        streamer.end()


def _refuse_prompt_tuning(model: "CausalLM") -> None:
    method = getattr(model.prepare_inputs_for_generation, "__func__", None)
    if getattr(method, "__qualname__", None) != "CausalLM.prepare_inputs_for_generation":
        validation.refuse(
            "Replacing prepare_inputs_for_generation, as peft's prompt tuning and prefix tuning do,",
            "use an adapter that changes weights, such as LoRA",
        )
