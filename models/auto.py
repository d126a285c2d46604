"""Picks the family from a checkpoint's `model_type`, among the built-in ones and those that were registered."""

import os
from typing import Any, ClassVar

from .gemma2 import Gemma2ForCausalLM
from .llama import LlamaForCausalLM
from .mistral import MistralForCausalLM
from .modeling_common.causal_lm import CausalLM
from .modeling_common.config import ModelConfig, read_config
from .modeling_common.files.source import Source
from .phi3 import Phi3ForCausalLM

FAMILIES: tuple[type[CausalLM], ...] = (
    LlamaForCausalLM,
    MistralForCausalLM,
    Phi3ForCausalLM,
    Gemma2ForCausalLM,
)


class AutoConfig:
    _by_model_type: ClassVar[dict[str, type[ModelConfig]]] = {
        model_type: family.config_class
        for family in FAMILIES
        for model_type in (family.config_class.model_type, *family.config_class.other_model_types)
    }

    @classmethod
    def register(cls, model_type: str, config: type[ModelConfig], exist_ok: bool = False) -> None:
        """Lets checkpoints of this `model_type` load. With `exist_ok`, a fork takes over from a built-in family."""
        _require_subclass("config", config, ModelConfig)
        if model_type not in (own := getattr(config, "model_type", None), *config.other_model_types):
            raise ValueError(f"{config.__name__} has the model_type {own!r}, not {model_type!r}.")
        _enter(cls._by_model_type, model_type, config, exist_ok)

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str], **options: Any) -> ModelConfig:
        """From a hub id, a folder or a JSON file. Keywords that don't locate the file override its fields."""
        values = read_config(name_or_path, options)
        return cls._class_for(values.get("model_type")).from_dict(values, **options)

    @classmethod
    def _class_for(cls, model_type: object) -> type[ModelConfig]:
        if not isinstance(model_type, str) or model_type not in cls._by_model_type:
            raise ValueError(
                f"model_type {model_type!r} is not supported, only {', '.join(cls._by_model_type)}. "
                "Use transformers for this model, or write a model file and pass its config to AutoConfig.register."
            )
        return cls._by_model_type[model_type]


class AutoModelForCausalLM:
    _by_config: ClassVar[dict[type[ModelConfig], type[CausalLM]]] = {family.config_class: family for family in FAMILIES}

    @classmethod
    def register(cls, config_class: type[ModelConfig], model_class: type[CausalLM], exist_ok: bool = False) -> None:
        _require_subclass("model_class", model_class, CausalLM)
        if (own := getattr(model_class, "config_class", None)) is not config_class:
            raise ValueError(f"{model_class.__name__} has the config_class {own}, not {config_class}.")
        _enter(cls._by_config, config_class, model_class, exist_ok)

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str], **options: Any) -> CausalLM:
        if config := options.get("config"):
            if isinstance(config, str | os.PathLike):
                config = AutoConfig.from_pretrained(config)
            return cls._class_for(config).from_pretrained(name_or_path, **options)
        with Source.from_options(name_or_path, dict(options)).held():  # a save may change the family
            model_type = read_config(name_or_path, dict(options)).get("model_type")
            return cls._registered_for(AutoConfig._class_for(model_type)).from_pretrained(name_or_path, **options)

    @classmethod
    def from_config(cls, config: ModelConfig, **options: Any) -> CausalLM:
        """A model with random weights."""
        return cls._class_for(config).from_config(config, **options)

    @classmethod
    def _class_for(cls, config: Any) -> type[CausalLM]:
        """A config of a class that isn't registered, such as one of transformers', goes by its `model_type`."""
        return cls._by_config.get(type(config)) or cls._registered_for(AutoConfig._class_for(config.model_type))

    @classmethod
    def _registered_for(cls, config_class: type[ModelConfig]) -> type[CausalLM]:
        if config_class not in cls._by_config:
            raise ValueError(f"{config_class.__name__} has no model. Pass both to AutoModelForCausalLM.register.")
        return cls._by_config[config_class]


def _require_subclass(name: str, value: Any, base: type) -> None:
    if not (isinstance(value, type) and issubclass(value, base)):
        raise TypeError(f"{name} must be a subclass of fa_models' {base.__name__}, not {value!r}.")


def _enter(registry: dict[Any, Any], key: Any, value: type, exist_ok: bool) -> None:
    if registry.get(key, value) is not value and not exist_ok:
        raise ValueError(f"{key!r} is already registered, to {registry[key]}. Pass exist_ok=True to replace that.")
    registry[key] = value
