"""Results that read as attributes, as mappings and as tuples, as transformers' do."""

from collections import OrderedDict
from typing import Any, ClassVar

from ..support.torch_internals import register_mapping

NO_CACHE = "This call made no cache. Pass use_cache=True, or a cache as past_key_values."


class Output(OrderedDict[str, Any]):
    """Holds the fields that are set. The others read as None."""

    FIELDS: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        register_mapping(cls, f"fa_models.{cls.__name__}")

    @classmethod
    def of(cls, **fields: Any) -> Any:
        return cls([(name, fields[name]) for name in cls.FIELDS if fields.get(name) is not None])

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, str):
            return super().__getitem__("past_key_values" if key == "cache" else key)
        return self.to_tuple()[key]

    def get(self, key: str, default: Any = None) -> Any:
        return super().get("past_key_values" if key == "cache" else key, default)

    def __missing__(self, key: str) -> Any:
        raise KeyError(NO_CACHE if key == "past_key_values" else key)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __getattr__(self, name: str) -> Any:
        name = "past_key_values" if name == "cache" else name
        if name in self:
            return self[name]
        if name == "past_key_values":  # None would let a hand-written loop lose its context silently
            raise AttributeError(NO_CACHE)
        if name in self.FIELDS:
            return None
        raise AttributeError(f"{type(self).__name__} has no field {name!r}.")


class CausalLMOutput(Output):
    FIELDS = ("loss", "logits", "last_hidden_state", "past_key_values", "hidden_states", "attentions")


class GenerateOutput(Output):
    FIELDS = ("sequences", "sequences_scores", "scores", "logits", "beam_indices", "past_key_values")
