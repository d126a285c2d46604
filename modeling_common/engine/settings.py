"""`GenerationConfig`, which callers edit, and `Settings`, the checked values that one `generate` runs with."""

import copy
import dataclasses
import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..config import ModelConfig
from ..files.source import Source
from ..support import validation

DEFAULT_NEW_TOKENS = 20
CACHES = ("static", "dynamic", "hybrid", "sliding_window")
OWN_PROCESSOR = "pass a logits_processor that does it (transformers' own work here)"
CALL_FORWARD = "call the model on the generated sequence"

# name: (the value that changes nothing, the alternative)
REFUSED: dict[str, tuple[Any, str]] = {
    "typical_p": (1, OWN_PROCESSOR),
    "top_h": (None, OWN_PROCESSOR),
    "epsilon_cutoff": (0, OWN_PROCESSOR),
    "eta_cutoff": (0, OWN_PROCESSOR),
    "encoder_repetition_penalty": (1, OWN_PROCESSOR),
    "encoder_no_repeat_ngram_size": (0, OWN_PROCESSOR),
    "force_words_ids": (None, OWN_PROCESSOR),
    "forced_bos_token_id": (None, OWN_PROCESSOR),
    "forced_eos_token_id": (None, OWN_PROCESSOR),
    "exponential_decay_length_penalty": (None, OWN_PROCESSOR),
    "prefix_allowed_tokens_fn": (None, OWN_PROCESSOR),
    "guidance_scale": (1, OWN_PROCESSOR),
    "watermarking_config": (None, OWN_PROCESSOR),
    "remove_invalid_values": (False, OWN_PROCESSOR),
    "renormalize_logits": (False, OWN_PROCESSOR),
    "max_time": (None, "pass stopping_criteria"),
    "num_beam_groups": (1, "use num_beams alone, or sampling"),
    "diversity_penalty": (0, "use num_beams alone, or sampling"),
    "penalty_alpha": (0, "use sampling or repetition_penalty"),
    "dola_layers": (None, "use transformers"),
    "token_healing": (False, "use transformers"),
    "assistant_model": (None, "use prompt_lookup_num_tokens"),
    "cache_config": (None, "pass a StaticCache as past_key_values"),
    "inputs_embeds": (None, "pass input_ids, or call the model in a loop with a cache"),
    "position_ids": (None, "positions follow attention_mask; for others, call the model in a loop with a cache"),
    "output_attentions": (False, CALL_FORWARD),
    "output_hidden_states": (False, CALL_FORWARD),
    "synced_gpus": (False, 'use tp_plan="auto"'),
}


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    stop_strings: tuple[str, ...] = ()

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()

    num_return_sequences: int = 1
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    prompt_lookup_num_tokens: int = 0
    max_matching_ngram_size: int = 2

    bos_token_id: int | None = None
    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = None

    use_cache: bool = True  # the result is the same, so a cache is always used
    cache_implementation: str | None = None
    compile: bool = False
    disable_compile: bool = False  # nothing is compiled unless it is asked for
    prefill_chunk_size: int | None = None

    return_dict_in_generate: bool = False
    output_scores: bool = False
    output_logits: bool = False

    def __post_init__(self) -> None:
        for least, names in (
            (0, "min_new_tokens min_length top_k seed no_repeat_ngram_size prompt_lookup_num_tokens pad_token_id"),
            (0, "max_new_tokens"),
            (1, "max_length num_return_sequences num_beams max_matching_ngram_size prefill_chunk_size"),
        ):
            for name in names.split():
                if getattr(self, name) is not None:
                    validation.require_int(name, getattr(self, name), least)
        for token in self.eos_token_id:
            validation.require_int("eos_token_id", token, least=-1)  # -1 is a common way to say "never"
        validation.require_positive("repetition_penalty", self.repetition_penalty)
        self._require("top_p", "from 0 to 1", lambda p: 0 <= p <= 1)
        self._require("min_p", "from 0 to 1", lambda p: 0 <= p <= 1)
        for name in ("length_penalty", "presence_penalty", "frequency_penalty"):
            self._require(name, "finite", math.isfinite)
        for name in ("suppress_tokens", "begin_suppress_tokens"):
            self._require(name, "a list of token ids", lambda ids: all(type(token) is int for token in ids))
        self._require("bad_words_ids", "a list of lists of token ids", lambda words: all(map(_are_ids, words)))
        self._require(
            "sequence_bias",
            "a dict from tuples of token ids to numbers, or a list of such pairs",
            lambda pairs: all(_are_ids(ids) and not math.isnan(bias) for ids, bias in pairs),
        )
        self._require("temperature", "finite and not negative", lambda t: 0 <= t < math.inf)
        self._require("temperature", "above 0 unless do_sample is False", lambda t: t > 0 or not self.do_sample)
        self._require("do_sample", "True or False", lambda value: value in (True, False))
        self._require("early_stopping", "True, False or 'never'", lambda value: value in (True, False, "never"))
        self._require("stop_strings", "non-empty strings", lambda texts: all(isinstance(s, str) and s for s in texts))
        self._require("cache_implementation", f"None or one of {CACHES}", lambda name: name in (None, *CACHES))
        if self.num_beams > 1 or not self.do_sample:
            self._require("num_return_sequences", "at most num_beams, or sampled", lambda n: n <= self.num_beams)

    def _require(self, name: str, wanted: str, holds: Callable[[Any], bool]) -> None:
        value = getattr(self, name)
        try:
            is_valid = holds(value)
        except (TypeError, ValueError, OverflowError):
            is_valid = False
        if not is_valid:
            raise ValueError(f"{name} must be {wanted}, not {value!r}.")

    def new_token_budget(self, prompt_length: int, context_length: int) -> int:
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        limit = self.max_length or min(prompt_length + DEFAULT_NEW_TOKENS, context_length)
        if limit <= prompt_length:
            raise ValueError(
                f"The prompt's {prompt_length} tokens already reach max_length ({limit}). Set max_new_tokens."
            )
        return limit - prompt_length

    @property
    def fill_token(self) -> int | None:
        """What follows a finished row."""
        return next((token for token in (self.pad_token_id, *self.eos_token_id) if token not in (None, -1)), None)


FIELDS = tuple(field.name for field in dataclasses.fields(Settings))


class GenerationConfig:
    """Any of `generate`'s settings, as attributes. None is unset, which leaves the choice to the next in line."""

    def __init__(self, **values: Any) -> None:
        vars(self).update(dict.fromkeys(FIELDS))
        self.update(**values)

    def __getattr__(self, name: str) -> Any:
        if name in REFUSED:
            return None
        raise AttributeError(f"GenerationConfig has no setting {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in FIELDS and name not in REFUSED and value is not None:
            validation.refuse_unknown("generate", name, FIELDS)
        vars(self)[name] = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GenerationConfig) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"GenerationConfig({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"

    def update(self, **values: Any) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def to_dict(self) -> dict[str, Any]:
        return {name: copy.deepcopy(value) for name, value in vars(self).items() if value is not None}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "GenerationConfig":
        """Skips the keys that are no settings, such as transformers_version."""
        config = cls(**{name: value for name, value in values.items() if name in FIELDS or name in REFUSED})
        if isinstance(config.pad_token_id, int) and config.pad_token_id < 0:  # early conversions wrote -1 for none
            config.pad_token_id = None
        return config

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str], **options: Any) -> "GenerationConfig":
        source = Source.from_options(name_or_path, options)
        values = source.read_json("generation_config.json")
        if values is None:
            raise FileNotFoundError(source.explain_missing("generation_config.json"))
        config = cls.from_dict(values)
        config.update(**options)
        return config

    @classmethod
    def from_model_config(cls, config: ModelConfig) -> "GenerationConfig":
        return cls.from_dict(
            {name: value for name, value in config.to_dict().items() if not name.startswith("output_")}
        )

    @classmethod
    def from_checkpoint(cls, values: dict[str, Any] | None, config: ModelConfig) -> "GenerationConfig":
        """From generation_config.json if there is one. Either file's EOS ids end a row."""
        if values is None:
            return cls.from_model_config(config)
        merged = cls.from_dict(values)
        listed = _as_tuple(merged.eos_token_id)
        if extra := [token for token in _as_tuple(config.eos_token_id) if token not in listed]:
            merged.eos_token_id = [*listed, *extra]
        return merged


def _plain(value: Any) -> Any:
    """Python's numbers in place of NumPy's and torch's, and tuples in place of any collection."""
    value = value.tolist() if hasattr(value, "tolist") else value
    value = list(value.items()) if isinstance(value, dict) else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple | set | range) else value


def _are_ids(tokens: Any) -> bool:
    return isinstance(tokens, tuple) and bool(tokens) and all(type(token) is int and token >= 0 for token in tokens)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, list | tuple | set) else (value,)


def resolve_settings(model_config: Any, passed: Any, arguments: dict[str, Any], tokenizer_eos: int | None) -> Settings:
    """Arguments win over `passed`, and that over the model's config. An argument of None turns a setting off."""
    from_call = {**({} if passed is None else GenerationConfig.from_dict(passed.to_dict()).to_dict()), **arguments}
    GenerationConfig(**arguments)  # refuses misspelt names
    values = GenerationConfig.from_dict(model_config.to_dict()).to_dict()
    if from_call.get("max_length") is not None:
        values.pop("max_new_tokens", None)
    values.update(from_call)

    for name, (neutral, alternative) in REFUSED.items():
        value = values.pop(name, None)
        if value is not None and (isinstance(value, Tensor) or value != neutral):
            validation.refuse(name, alternative)
    if "top_k" in values:
        values["top_k"] = values["top_k"] or 0
    values = {name: _plain(value) for name, value in values.items() if value is not None}
    values["stop_strings"] = _as_tuple(values.get("stop_strings"))
    values["eos_token_id"] = _as_tuple(values.get("eos_token_id"))
    if "eos_token_id" not in from_call and tokenizer_eos not in (None, *values["eos_token_id"]):
        values["eos_token_id"] += (tokenizer_eos,)

    settings = Settings(**values)
    idle = [name for name in ("temperature", "top_k", "top_p", "min_p") if arguments.get(name) not in (None, 0, 1)]
    if idle and not settings.do_sample:
        warnings.warn(f"Decoding greedily, so {' and '.join(idle)} change nothing. Pass do_sample=True.", stacklevel=4)
    return settings
