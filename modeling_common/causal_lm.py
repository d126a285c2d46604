"""The forward pass around a model file's decoder: inputs, cache, padding, logits and loss."""

import math
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backends.interface import Backend, Needs
from .backends.selection import choose_backend
from .checkpoint import loading, saving
from .config import ModelConfig
from .engine.settings import GenerationConfig
from .generation.generate import generate
from .layers import Linear
from .padded import masks
from .padded.cache import DynamicCache, StaticCache, require_cache
from .padded.chunk import Chunk
from .padded.inputs import IGNORED_LABEL, check_inputs, check_position_ids, checked_token_ids
from .padded.outputs import CausalLMOutput
from .padded.padding import Padding
from .rope.rotation import Rope
from .step import replay
from .step.plain import is_plain
from .support import aliases, validation
from .support.torch_internals import is_exporting
from .support.value_checks import Checks

Model = TypeVar("Model", bound="CausalLM")


class CausalLM(nn.Module):
    """A family names its `config_class`, and passes the class of its decoder: (embeddings, chunk) to final states."""

    config_class: ClassVar[type[ModelConfig]]
    main_input_name = "input_ids"
    accepts_loss_kwargs = False  # read by transformers' Trainer

    def __init__(self, config: ModelConfig, decoder_class: Callable[[Any], nn.Module]) -> None:
        super().__init__()
        if not isinstance(config, self.config_class):
            kind = f"{type(config).__module__}.{type(config).__name__}"
            raise TypeError(f"{type(self).__name__} needs a fa_models.{self.config_class.__name__}, not a {kind}.")
        config.validate()
        self.config: Any = config
        self.generation_config = GenerationConfig.from_model_config(config)
        decoder: Any = decoder_class(config)
        self.model: Any = decoder
        self.lm_head = Linear(config.hidden_size, config.vocab_size)
        self.rope = Rope(config)
        self.identity = _new_identity()
        self._windows, self._softcap = config.layer_windows, decoder.layers[0].self_attn.spec.softcap
        self._attn_implementation: str | None = None
        self._chosen: tuple[torch.device, torch.dtype, Backend] | None = None
        loading.initialise(self)
        self._choose_backend()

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
        checks = Checks(self.device)
        if position_ids is not None:
            may_be_packed = attention_mask is None and cache is None
            check_position_ids(
                position_ids, shape, (math.inf if use_cache is None else 1) if may_be_packed else None, checks
            )

        with (
            nullcontext() if cache is None or checks.in_graph else cache.writing(shape[0]),
            torch.set_grad_enabled(torch.is_grad_enabled() and cache is None),
        ):
            chunk = self._read_chunk(shape, attention_mask, cache, cache_position, checks, not output_attentions)
            chunk.hidden_states = [] if output_hidden_states else None
            chunk.attentions = [] if output_attentions else None
            chunk.set_positions(self.rope, position_ids, self.config.rope_table if rope_table is None else rope_table)
            embeddings = self._embed(input_ids, inputs_embeds, chunk)
            chunk.begin()

            hidden = chunk.to_columns(self.model(embeddings, chunk))
            kept = logits_to_keep if isinstance(logits_to_keep, Tensor) else slice(-(logits_to_keep or 0), None)
            logits = self.logits(checks.choose(hidden[:, kept], torch.nan))
            loss = None if labels is None else _next_token_loss(logits, labels)
            chunk.commit(input_ids, hidden)

        if cache is not None and not is_exporting():
            cache.note_writer(self.identity, checks.in_graph)
        output = CausalLMOutput.of(
            loss=loss,
            logits=logits,
            past_key_values=cache,
            hidden_states=None if chunk.hidden_states is None else (*chunk.hidden_states, hidden),
            attentions=None if chunk.attentions is None else tuple(chunk.attentions),
        )
        return output.to_tuple() if return_dict is False else output

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

    def _read_chunk(
        self,
        shape: tuple[int, int],
        mask: Tensor | None,
        cache: StaticCache | None,
        cache_position: Tensor | None,
        checks: Checks,
        may_pack: bool,
    ) -> Chunk:
        device, backend, past, padding = self.device, self._choose_backend(), None, None
        if not checks.in_graph and self.config.layer_windows != self._windows:
            raise ValueError("The config's windows changed after the model was built. Pass them to from_pretrained.")
        if cache is not None:
            cache.admit(self.config, shape[0], device, self.dtype, checks.in_graph)
            past = cache.find_past(*shape, cache_position, checks)
        if mask is not None:
            real = masks.real_tokens(mask, shape, past, self._windows, checks)
            if cache is None:  # with a cache, the row's tokens may come in another call
                checks.require(lambda: real.any(1), lambda: "attention_mask hides every token of a row.")
            if checks.in_graph or not real.all():
                # Packing changes the shapes that hooks and other people's modules would see.
                may_pack = may_pack and cache is not None and not checks.in_graph and shape[1] > 1
                padding = Padding(real, packed=may_pack and bool(real.any()) and is_plain(self))
        return Chunk(shape, device, padding, cache, past, backend, checks)

    def _embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None, chunk: Chunk) -> Tensor:
        """Whatever lies under the padding is never looked at."""
        real = None if chunk.padding is None else chunk.padding.real
        if input_ids is not None:
            input_ids = checked_token_ids(input_ids, real, self.config.vocab_size, chunk.checks)
            return self.model.embed_tokens(chunk.to_model(input_ids))
        assert inputs_embeds is not None
        return chunk.to_model(inputs_embeds if real is None else inputs_embeds.masked_fill(~real[:, :, None], 0))

    generate = generate

    def release_graph(self) -> None:
        """Frees what the last `generate` kept for the next: its CUDA graph, and its cache."""
        replay.release(self)

    # ---- Attention ----

    @property
    def attention_kernel(self) -> str:
        """The name of what really runs."""
        return self._choose_backend().name

    def set_attn_implementation(self, attn_implementation: str | None) -> None:
        backend = choose_backend(attn_implementation, self.attention_needs(self.device, self.dtype))
        self.rope.place(self.device)  # weights may have been assigned to a model built on the meta device
        self._attn_implementation, self._chosen = attn_implementation, (self.device, self.dtype, backend)

    def attention_needs(self, device: torch.device, dtype: torch.dtype) -> Needs:
        return Needs(device, dtype, self.config.head_dim, frozenset(self._windows), self._softcap)

    def _choose_backend(self) -> Backend:
        if self._chosen is None or self._chosen[:2] != (self.device, self.dtype):
            self.set_attn_implementation(self._attn_implementation)
        assert self._chosen is not None
        return self._chosen[2]

    def _apply(self: Model, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Model:
        first_names = {id(weight): name for name, weight in self.named_parameters()}
        sources = {name: first_names[id(weight)] for name, weight in self.named_parameters(remove_duplicate=False)}
        super()._apply(fn, recurse)
        for name, source in sources.items():  # torch unties weights when it has to make new ones
            if name != source:
                owner, _, attribute = name.rpartition(".")
                setattr(self.get_submodule(owner), attribute, self.get_parameter(source))
        self.release_graph()
        with suppress(ValueError):  # `.cuda().half()` passes through a state that can't run; using it would raise
            self._choose_backend()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "identity": _new_identity()})  # a copy's weights may come to differ

    # ---- Loading and saving ----

    @classmethod
    def from_pretrained(cls: type[Model], name_or_path: str | os.PathLike[str], **options: Any) -> Model:
        """Loads a safetensors checkpoint from a hub id or a folder. docs/models.md lists the options."""
        return loading.from_pretrained(cls, name_or_path, options)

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

    @property
    def device(self) -> torch.device:
        return self._table.device

    @property
    def dtype(self) -> torch.dtype:
        return self._table.dtype

    @property
    def _table(self) -> Tensor:
        embedding = self.model.embed_tokens  # it may be wrapped
        return embedding.weight if hasattr(embedding, "weight") else next(embedding.parameters())

    @property
    def name_or_path(self) -> str:
        return self.config._name_or_path

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def tie_weights(self) -> None:
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        return sum(tensor.nbytes for tensor in (*self.parameters(), *(self.buffers() if return_buffers else ())))

    def prepare_inputs_for_generation(self, input_ids: Tensor, **inputs: Any) -> dict[str, Any]:
        """peft reads this method. `generate` never calls it, and refuses a model on which it was replaced."""
        return {"input_ids": input_ids, **inputs}


def _new_identity() -> int:
    """Tells a cache whose keys it holds."""
    return int.from_bytes(os.urandom(7), "little")


def _next_token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten(), ignore_index=IGNORED_LABEL)
