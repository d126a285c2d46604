"""`generate`: reads the arguments, and puts the parts together."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..engine.draft import Draft
from ..engine.engine import without_gradients
from ..engine.sampling import Processor, Sampler
from ..engine.settings import GenerationConfig, resolve_settings
from ..engine.stopping import Criterion, Stopper
from ..padded.cache import StaticCache
from ..padded.outputs import GenerateOutput
from ..step.model import LanguageModel
from ..support import aliases, validation
from .allowed_tokens import AllowedFunction, AllowedTokens
from .batch import Batch
from .beams import beam_search
from .loop import Loop
from .prompt import Prompt


def generate(
    self: LanguageModel,
    inputs: Tensor | None = None,
    generation_config: GenerationConfig | None = None,
    logits_processor: Iterable[Processor] | None = None,
    stopping_criteria: Iterable[Criterion] | None = None,
    prefix_allowed_tokens_fn: AllowedFunction | None = None,
    *,
    input_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    attention_mask: Tensor | None = None,
    past_key_values: StaticCache | None = None,
    cache: StaticCache | None = None,
    streamer: Any = None,
    tokenizer: Any = None,
    assistant_model: LanguageModel | None = None,
    assistant_tokenizer: Any = None,
    **arguments: Any,
) -> Any:
    """Continues a batch of prompts, and returns them with their new tokens. docs/generation.md lists the settings."""
    with _closing(streamer), without_gradients():
        _refuse_prompt_tuning(self)
        arguments.pop("labels", None)  # a training batch is often passed whole, and transformers ignores them too
        tokenizer_eos = getattr(tokenizer, "eos_token_id", None)
        settings = resolve_settings(self, generation_config, arguments, tokenizer_eos)
        input_ids = aliases.either(inputs=inputs, input_ids=input_ids)
        if input_ids is None and inputs_embeds is None and settings.bos_token_id is not None:
            input_ids, attention_mask = torch.tensor([[settings.bos_token_id]]), torch.tensor([[1]])
        prompt = Prompt(self, input_ids, inputs_embeds, attention_mask, settings)
        settings = replace(settings, min_length=max(settings.min_length - prompt.unnamed, 0))
        has_one_row = prompt.batch == settings.num_beams == settings.num_return_sequences == 1
        if not has_one_row and "prompt_lookup_num_tokens" not in arguments:  # a config's wish for speed stops no batch
            settings = replace(settings, prompt_lookup_num_tokens=0)
        new_tokens = settings.new_token_budget(prompt.width, self.config.max_position_embeddings)
        validation.require_int("max_new_tokens", new_tokens)  # only an Engine has a use for 0
        allowed = [] if prefix_allowed_tokens_fn is None else [AllowedTokens(prefix_allowed_tokens_fn, prompt.batch)]
        sampler = Sampler(settings, [*allowed, *(logits_processor or ())], self, prompt.ids.shape[1], prompt.history)
        stopper = Stopper(settings, stopping_criteria or (), tokenizer, self.ranks)
        if streamer is not None and settings.num_beams > 1:
            raise ValueError("A streamer can't follow num_beams > 1: the best beam is known only at the end.")
        _refuse_translation(tokenizer, assistant_tokenizer)
        draft = None if assistant_model is None else Draft(assistant_model, self, settings, lockstep=True)
        observers = bool(sampler.processors), bool(stopper.criteria), draft is not None
        self.ranks.require_same((prompt.rows, replace(settings, seed=None), observers))

        cache = aliases.either(past_key_values=past_key_values, cache=cache)
        batch = Batch(self, prompt, settings, new_tokens, cache, draft)
        with batch.running(has_callbacks=bool(sampler.processors or stopper.criteria) or streamer is not None):
            if streamer is not None:
                streamer.put(prompt.ids.repeat_interleave(settings.num_return_sequences, dim=0).cpu())
            if settings.num_beams > 1:
                result = beam_search(batch, sampler, stopper)
            else:
                result = Loop(batch, sampler, stopper, streamer).run()
    if settings.return_dict_in_generate:
        return GenerateOutput.of(**result, past_key_values=batch.cache)
    return result["sequences"]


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


def prepare_inputs_for_generation(self: LanguageModel, input_ids: Tensor, **inputs: Any) -> dict[str, Any]:
    """peft reads this method. `generate` never calls it, and refuses a model on which it was replaced."""
    return {"input_ids": input_ids, **inputs}


def _refuse_translation(tokenizer: Any, assistant_tokenizer: Any) -> None:
    """transformers asks for both tokenizers whenever the two sizes differ, even by padding."""
    if assistant_tokenizer is None:
        return
    if tokenizer is None or tokenizer.get_vocab() != assistant_tokenizer.get_vocab():
        validation.refuse("An assistant_tokenizer other than the tokenizer", "use a draft with the same vocabulary")


def _refuse_prompt_tuning(model: LanguageModel) -> None:
    if getattr(model.prepare_inputs_for_generation, "__func__", None) is not prepare_inputs_for_generation:
        validation.refuse(
            "Replacing prepare_inputs_for_generation, as peft's prompt tuning and prefix tuning do,",
            "use an adapter that changes weights, such as LoRA",
        )
