"""Picks the family from a checkpoint's `model_type`."""

import os
from typing import Any

from .gemma2 import Gemma2ForCausalLM
from .llama import LlamaForCausalLM
from .mistral import MistralForCausalLM
from .modeling_common.causal_lm import CausalLM
from .modeling_common.config import ModelConfig, read_config
from .phi3 import Phi3ForCausalLM

FAMILIES: tuple[type[CausalLM], ...] = (
    LlamaForCausalLM,
    MistralForCausalLM,
    Phi3ForCausalLM,
    Gemma2ForCausalLM,
)


def _family_of(model_type: object) -> type[CausalLM]:
    for family in FAMILIES:
        if model_type in (family.config_class.model_type, *family.config_class.other_model_types):
            return family
    supported = ", ".join(family.config_class.model_type for family in FAMILIES)
    raise ValueError(f"model_type {model_type!r} is not supported, only {supported}. Use transformers for this model.")


class AutoConfig:
    @staticmethod
    def from_pretrained(name_or_path: str | os.PathLike[str], **options: Any) -> ModelConfig:
        """From a hub id, a folder or a JSON file. Keywords that don't locate the file override its fields."""
        values = read_config(name_or_path, options)
        return _family_of(values.get("model_type")).config_class.from_dict(values, **options)


class AutoModelForCausalLM:
    @staticmethod
    def from_pretrained(name_or_path: str | os.PathLike[str], **options: Any) -> CausalLM:
        config = options.get("config")
        model_type = config.model_type if config else read_config(name_or_path, dict(options)).get("model_type")
        return _family_of(model_type).from_pretrained(name_or_path, **options)

    @staticmethod
    def from_config(config: ModelConfig, **options: Any) -> CausalLM:
        """A model with random weights."""
        return _family_of(config.model_type).from_config(config, **options)
