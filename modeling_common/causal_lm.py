"""transformers' face on a model: `forward`, `generate`, loading and saving, in the spellings that scripts use."""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .checkpoint import loading, saving
from .config import ModelConfig
from .engine.settings import GenerationConfig
from .generation.generate import generate, prepare_inputs_for_generation
from .generation.generate_batch import generate_batch
from .padded.cache import DynamicCache, StaticCache, require_cache
from .padded.forward import PaddedCall
from .padded.inputs import IGNORED_LABEL, check_inputs
from .padded.outputs import CausalLMOutput
from .step.declarations import replayable
from .step.model import LanguageModel
from .support import aliases, validation
from .weights import memory_footprint

__all__ = ["CausalLM", "replayable"]

Model = TypeVar("Model", bound="CausalLM")


class CausalLM(LanguageModel):
    """A family names its `config_class`, and passes the class of its decoder: (embeddings, chunk) to final states."""

    main_input_name = "input_ids"
    accepts_loss_kwargs = False  # read by transformers' Trainer
    is_gradient_checkpointing = False  # without it peft would hook the embedding, and nothing could be replayed

    def __init__(self, config: ModelConfig, decoder_class: Callable[[Any], nn.Module]) -> None:
        super().__init__(config, decoder_class)
        self.generation_config = GenerationConfig.from_model_config(config)
        loading.initialise(self)
        self.set_attn_implementation(None)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: StaticCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        *,
        cache: StaticCache | None = None,
        cache_position: Tensor | None = None,
        logits_to_keep: int | Tensor | None = None,
        num_logits_to_keep: int | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        rope_table: str | Tensor | None = None,
        **unsupported: Any,
    ) -> Any:
        """Logits for (batch, tokens) inputs. A padding position carries those of the last real token before it."""
        cache = aliases.either(past_key_values=past_key_values, cache=cache)
        if cache is not None:
            require_cache(cache)
        elif use_cache:
            cache = DynamicCache(self.config)
        logits_to_keep = num_logits_to_keep if logits_to_keep is None else logits_to_keep
        output_attentions = self.config.output_attentions if output_attentions is None else output_attentions
        output_hidden_states = (
            self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        )
        shape = check_inputs(self, input_ids, inputs_embeds, labels, logits_to_keep, output_attentions, unsupported)

        call = PaddedCall(self, shape, cache, bool(output_hidden_states), bool(output_attentions))
        with call.writing(), torch.set_grad_enabled(torch.is_grad_enabled() and cache is None):
            call.read_mask(attention_mask, cache_position)
            call.read_positions(position_ids, rope_table, may_be_packed=attention_mask is None, use_cache=use_cache)
            hidden = call.run(input_ids, inputs_embeds)
            kept = logits_to_keep if isinstance(logits_to_keep, Tensor) else slice(-(logits_to_keep or 0), None)
            logits = self.logits(call.checks.choose(hidden[:, kept], math.nan))
            loss = None if labels is None else _next_token_loss(logits, labels)
            call.commit(input_ids, hidden)
        output = CausalLMOutput.of(
            loss=loss,
            logits=logits,
            past_key_values=cache,
            hidden_states=call.hidden_states,
            attentions=call.attentions,
        )
        return output.to_tuple() if return_dict is False else output

    standard_forward = forward
    generate = generate
    generate_batch = generate_batch
    prepare_inputs_for_generation = prepare_inputs_for_generation

    # ---- Loading and saving ----

    @classmethod
    def from_pretrained(cls: type[Model], name_or_path: str | os.PathLike[str], **options: Any) -> Model:
        """Loads a checkpoint from a hub id, a folder or a GGUF file. docs/models.md lists the options."""
        return loading.from_pretrained(cls, name_or_path, options, _pop_splitter(options))

    @classmethod
    def from_config(cls: type[Model], config: ModelConfig, **options: Any) -> Model:
        """A model with random weights."""
        return loading.from_config(cls, config, options)

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, max_shard_size: int | str = "5GB", safe_serialization: bool = True
    ) -> None:
        if not safe_serialization:
            validation.refuse("safe_serialization=False", "weights are saved as safetensors")
        saving.save_pretrained(self, folder, max_shard_size)

    # ---- As in transformers ----

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        return memory_footprint(self, return_buffers)


def _pop_splitter(options: dict[str, Any]) -> loading.Splitter | None:
    """How to split the model, if there are several processes. Leaves this one's device in `options`."""
    tp_plan, mesh = options.pop("tp_plan", None), options.pop("device_mesh", None)
    if tp_plan is None and mesh is None:
        return None
    from .parallel.connection import connect
    from .parallel.splitting import require_divisible, split

    device = aliases.either(device=options.pop("device", None), device_map=options.pop("device_map", None))
    ranks = connect(device, tp_plan, mesh)
    options["device"] = ranks.device
    if ranks.size == 1:
        return None
    return loading.Splitter(partial(require_divisible, ranks=ranks), partial(split, ranks=ranks))


def _next_token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten(), ignore_index=IGNORED_LABEL)


replayable(CausalLM)
