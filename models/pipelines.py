"""transformers' `pipeline("text-generation", ...)`, for strings and chats."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .auto import AutoModelForCausalLM
from .modeling_common.files.source import HUB_OPTIONS
from .modeling_common.support import validation
from .modeling_common.text.chat_template import extended
from .modeling_common.text.incremental import decode_after
from .modeling_common.text.tokenizer import AutoTokenizer

_PLACEMENT = ("device", "device_map", "dtype", "torch_dtype")
_LOAD_OPTIONS = (*_PLACEMENT, "gguf_file", "quantize", "trust_remote_code", *HUB_OPTIONS)
_ON_BY_DEFAULT = ("return_full_text", "add_special_tokens", "skip_special_tokens")  # None leaves them on
_DEFAULT_NEW_TOKENS = 256
_DEFAULT_TEMPERATURE = 0.7


def pipeline(
    task: str = "text-generation",
    model: Any = None,
    *,
    tokenizer: Any = None,
    model_kwargs: Mapping[str, Any] | None = None,
    use_fast: bool = True,
    **options: Any,
) -> "TextGenerationPipeline":
    """`model` and `tokenizer` are objects, or names to load. Keywords that don't load them apply to every call."""
    if task != "text-generation":
        raise ValueError(f'The only pipeline is "text-generation", not {task!r}. Use transformers for other tasks.')
    if model is None:
        raise ValueError("pipeline needs model=: a hub id, a folder, a GGUF file or a loaded model.")
    loading = {name: value for name in _LOAD_OPTIONS if (value := options.pop(name, None)) is not None}
    loading |= model_kwargs or {}
    if loading.get("device") == -1:  # a pipeline's old name for the CPU
        loading["device"] = "cpu"
    hub = {name: loading[name] for name in (*HUB_OPTIONS, "subfolder") if name in loading}

    if isinstance(model, str | os.PathLike):
        placement = {} if loading.keys() & {"device", "device_map"} else {"device_map": "auto"}
        model = AutoModelForCausalLM.from_pretrained(model, **placement, **loading)
        if tokenizer is None:  # an adapter's revision or subfolder may not be its tokenizer's
            hub = {name: value for name, value in hub.items() if name not in ("revision", "subfolder")}
    elif unused := sorted(loading.keys() - {"device", "trust_remote_code", *hub}):
        raise ValueError(f"The model is already loaded. Pass {', '.join(unused)} to from_pretrained instead.")
    elif "device" in loading:
        model.to(loading["device"])
    if tokenizer is None and (origin := getattr(model, "origin", None)):
        tokenizer = AutoTokenizer.from_pretrained(origin.location, **origin.options | hub)
    elif tokenizer is None or isinstance(tokenizer, str | os.PathLike):
        name = tokenizer or model.name_or_path
        if not name:
            raise ValueError("pipeline needs tokenizer=, since the model was not loaded from a checkpoint.")
        tokenizer = AutoTokenizer.from_pretrained(name, **hub)
    return TextGenerationPipeline(model, tokenizer, options)


class TextGenerationPipeline:
    """Call it on a string or a chat for `[{"generated_text": ...}]`, or on a list of them for a list of those."""

    task = "text-generation"

    def __init__(self, model: Any, tokenizer: Any, options: dict[str, Any]) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.options = options

    @property
    def device(self) -> torch.device:
        return self.model.device

    def __call__(self, text_inputs: Any, **options: Any) -> list[Any]:
        """Keywords that are not those of `_complete` go to `generate`."""
        stated = config.to_dict() if (config := options.get("generation_config")) else {}
        options = {name: value for name, value in self.options.items() if name not in stated} | options
        options = {name: value for name, value in options.items() if value is not None or name not in _ON_BY_DEFAULT}
        batch_size = options.pop("batch_size", None) or 1
        validation.require_int("batch_size", batch_size, 1)
        if not isinstance(text_inputs, Iterable) or isinstance(text_inputs, Mapping):
            raise TypeError("A pipeline takes a string, a list of messages, or a list of either.")
        if isinstance(text_inputs, str):
            return self._complete([text_inputs], **options)[0]
        prompts = list(text_inputs)
        if prompts and isinstance(prompts[0], Mapping):
            return self._complete([prompts], **options)[0]
        batches = (prompts[start : start + batch_size] for start in range(0, len(prompts), batch_size))
        return [results for batch in batches for results in self._complete(batch, **options)]

    def _complete(
        self,
        prompts: list[Any],
        *,
        return_full_text: bool = True,
        return_tensors: bool = False,
        skip_special_tokens: bool = True,
        clean_up_tokenization_spaces: bool | None = None,  # changes nothing, as in `decode`
        continue_final_message: bool | str | None = None,
        add_special_tokens: bool = True,
        truncation: bool = False,
        tools: Any = None,
        documents: Any = None,
        tokenizer_encode_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[list[dict[str, Any]]]:
        def continues(chat: Any) -> bool | str:
            if continue_final_message is not None:
                return continue_final_message
            return bool(chat) and isinstance(chat[-1], Mapping) and chat[-1].get("role") == "assistant"

        def encode(prompt: Any) -> list[int]:
            limit = {"truncation": truncation, "max_length": options.get("max_length") if truncation else None}
            limit |= tokenizer_encode_kwargs or {}
            if isinstance(prompt, str):
                return self.tokenizer.encode(prompt, **{"add_special_tokens": add_special_tokens} | limit)
            if getattr(self.tokenizer, "response_template", None) and not continues(prompt):
                validation.refuse("The tokenizer's response_template", "set it to None to get the answer as text")
            ending = {"continue_final_message": continues(prompt), "add_generation_prompt": not continues(prompt)}
            return self.tokenizer.apply_chat_template(prompt, tools, documents, return_dict=False, **ending, **limit)

        def result(prompt: Any, ids: list[int], row: list[int]) -> dict[str, Any]:
            if return_tensors:
                return {"generated_token_ids": row}
            context = ids if isinstance(prompt, str) or continues(prompt) else ()  # a new message is a text of its own
            text = decode_after(self.tokenizer, context, row[width:], skip_special_tokens)
            if not return_full_text:
                return {"generated_text": text}
            if isinstance(prompt, str):
                return {"generated_text": prompt + text}
            if continues(prompt):
                return {"generated_text": [*prompt[:-1], extended(prompt[-1], text, continues(prompt))]}
            return {"generated_text": [*prompt, {"role": "assistant", "content": text}]}

        encoded = {"input_ids": [encode(prompt) for prompt in prompts]}
        inputs = self.tokenizer.pad(encoded, padding=len(prompts) > 1, padding_side="left", return_tensors="pt")
        width = inputs.input_ids.shape[1]
        output = self.model.generate(**inputs.to(self.model.device), **self._with_defaults(options))
        rows = getattr(output, "sequences", output).unflatten(0, (len(prompts), -1))  # (prompts, returned, length)
        return [
            [
                result(prompt, ids, row) | _details(output, rows.shape, number, choice)
                for choice, row in enumerate(rows[number].tolist())
            ]
            for number, (prompt, ids) in enumerate(zip(prompts, encoded["input_ids"], strict=True))
        ]

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        """A pipeline has defaults of its own, for what neither the caller nor the checkpoint sets."""
        if stop_sequence := options.pop("stop_sequence", None):
            options["stop_strings"] = stop_sequence
        configs = (self.model.generation_config, options.get("generation_config"))
        chosen = {name: value for config in configs if config for name, value in config.to_dict().items()} | options
        chosen = {name: value for name, value in chosen.items() if value is not None}
        defaults = {"do_sample": True, "pad_token_id": self.tokenizer.pad_token_id}
        if "max_length" not in chosen:
            defaults["max_new_tokens"] = _DEFAULT_NEW_TOKENS
        if chosen.get("do_sample", True):
            defaults["temperature"] = _DEFAULT_TEMPERATURE
        defaults = {name: value for name, value in defaults.items() if name not in chosen}
        return {"tokenizer": self.tokenizer} | options | defaults


def _details(output: Any, shape: torch.Size, number: int, choice: int) -> dict[str, Any]:
    """One answer's share of what `return_dict_in_generate` adds, as lists. Scores and logits are (steps, vocabulary).

    Where more beams were searched than returned, no row of those is one answer's, and it gets all of its prompt's.
    """
    details = {}
    for name in ("sequences_scores", "scores", "logits", "beam_indices"):
        if (value := getattr(output, name, None)) is not None:
            rows = (torch.stack(value, 1) if isinstance(value, tuple) else value).unflatten(0, (shape[0], -1))[number]
            details[name] = (rows[choice] if len(rows) == shape[1] else rows).tolist()
    return details
