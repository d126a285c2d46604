"""`GenerationConfig`, which callers edit, and `Settings`, the checked values that one `generate` runs with."""

import copy
import dataclasses
import json
import math
import operator
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config import ModelConfig
from ..files.replacing import replacing
from ..files.source import Source
from ..step.model import LanguageModel
from ..support import validation
from .refusals import ONLY_HOW, REFUSED, UNUSED, refuse_what_applies

DEFAULT_NEW_TOKENS = 20
CACHES = ("static", "dynamic", "hybrid", "sliding_window")
OTHER_EXACT_CACHES = (
    "offloaded",
    "offloaded_static",
    "offloaded_hybrid",
    "offloaded_hybrid_chunked",
    "hybrid_chunked",
    "paged",
)
FILE = "generation_config.json"
OF_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
OF_A_DRAFT = ("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold")
SCHEDULES = ("constant", "heuristic", "heuristic_transient")
OF_SPEED = (*OF_A_DRAFT, "prompt_lookup_num_tokens", "max_matching_ngram_size", "max_cache_len", "prefill_chunk_size")
OF_BEAMS = ("length_penalty", "early_stopping")
MOST_LOOKED_UP = {"prompt_lookup_num_tokens": 1024, "max_matching_ngram_size": 64}  # more would only be slower


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    max_time: float | None = None
    stop_strings: tuple[str, ...] = ()

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    forced_bos_token_id: int | None = None
    remove_invalid_values: bool = False
    renormalize_logits: bool = False

    num_return_sequences: int = 1
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    prompt_lookup_num_tokens: int = 0
    max_matching_ngram_size: int = 2
    num_assistant_tokens: int | None = None
    num_assistant_tokens_schedule: str | None = None
    assistant_confidence_threshold: float | None = None

    bos_token_id: int | None = None
    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = None

    use_cache: bool = True  # the result is the same, so a cache is always used
    cache_implementation: str | None = None
    max_cache_len: int | None = None
    compile: bool = False
    disable_compile: bool = False  # turns replay off as well
    prefill_chunk_size: int | None = None

    return_dict_in_generate: bool = False
    output_scores: bool = False
    output_logits: bool = False

    def __post_init__(self) -> None:
        for least, names in (
            (0, "min_new_tokens min_length top_k seed no_repeat_ngram_size prompt_lookup_num_tokens pad_token_id"),
            (0, "max_new_tokens forced_bos_token_id"),
            (1, "max_cache_len"),
            (1, "max_length num_return_sequences num_beams max_matching_ngram_size prefill_chunk_size"),
        ):
            for name in names.split():
                if getattr(self, name) is not None:
                    validation.require_int(name, getattr(self, name), least)
        for token in self.eos_token_id:
            if type(token) is not int or token < -1:  # -1 is a common way to say "never"
                raise ValueError(f"eos_token_id must be a token id or a list of them, but it holds {token!r}.")
        validation.require_positive("repetition_penalty", self.repetition_penalty)
        self._require("num_assistant_tokens", "an integer of at least 0", lambda n: n is None or operator.index(n) >= 0)
        self._require("num_assistant_tokens_schedule", f"one of {SCHEDULES}", lambda name: name in (None, *SCHEDULES))
        self._require("assistant_confidence_threshold", "from 0 to 1", lambda p: p is None or 0 <= p <= 1)
        self._require("top_p", "from 0 to 1", lambda p: 0 <= p <= 1)
        self._require("min_p", "from 0 to 1", lambda p: 0 <= p <= 1)
        self._require("typical_p", "above 0 and at most 1", lambda p: 0 < p <= 1)
        self._require("max_time", "a number of seconds", lambda seconds: seconds is None or seconds >= 0)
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
WHOLE_NUMBERS = (
    *(field.name for field in dataclasses.fields(Settings) if field.type in (int, int | None)),
    "eos_token_id",
)
KNOWN = frozenset((*FIELDS, *REFUSED, *UNUSED))


class GenerationConfig:
    """Any of `generate`'s settings, as attributes. None is unset, which leaves the choice to the next in line."""

    def __init__(self, **values: Any) -> None:
        vars(self).update(dict.fromkeys(FIELDS))
        self.update(**values)

    def __getattr__(self, name: str) -> Any:
        if name in KNOWN:
            return None
        raise AttributeError(f"GenerationConfig has no setting {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in KNOWN and value is not None:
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
        """The settings that are set, in types that JSON can hold."""
        values = {name: _plain(value, list) if name in FIELDS else value for name, value in vars(self).items()}
        return {name: copy.copy(value) for name, value in values.items() if value is not None}

    def save_pretrained(self, save_directory: str | os.PathLike[str], config_file_name: str | None = None) -> None:
        text = json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n"
        with replacing(Path(save_directory).expanduser()) as folder:
            (folder / (config_file_name or FILE)).write_text(text)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "GenerationConfig":
        """Skips the keys that are no settings, such as transformers_version."""
        config = cls(**{name: value for name, value in values.items() if name in KNOWN})
        if isinstance(config.pad_token_id, int) and config.pad_token_id < 0:  # early conversions wrote -1 for none
            config.pad_token_id = None
        return config

    @classmethod
    def _from_file(cls, values: dict[str, Any]) -> "GenerationConfig":
        """Other programs write these files too. What changes no token must not keep the checkpoint from running."""
        values = {name: value for name, value in values.items() if name not in ONLY_HOW}
        values = {name: _whole(value) if name in WHOLE_NUMBERS else value for name, value in values.items()}
        if values.get("cache_implementation") in OTHER_EXACT_CACHES:
            del values["cache_implementation"]
        for name in ("seed", "min_length", "min_new_tokens", "no_repeat_ngram_size"):
            if isinstance(values.get(name), int) and values[name] < 0:
                del values[name]
        for name in values.keys() & OF_SPEED:
            try:
                Settings(**{name: values[name]})
            except ValueError:
                del values[name]
        return cls.from_dict(values)

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | os.PathLike[str], config_file_name: str | None = None, **options: Any
    ) -> "GenerationConfig":
        source, name = Source.from_options(name_or_path, options), config_file_name or FILE
        values = source.read_json(name)
        if values is None:
            raise FileNotFoundError(source.explain_missing(name))
        config = cls._from_file(values)
        config.update(**options)
        return config

    @classmethod
    def from_model_config(cls, config: ModelConfig) -> "GenerationConfig":
        return cls._from_file(
            {name: value for name, value in config.to_dict().items() if not name.startswith("output_")}
        )

    @classmethod
    def from_checkpoint(cls, values: dict[str, Any] | None, config: ModelConfig) -> "GenerationConfig":
        """From generation_config.json if there is one. Either file's EOS ids end a row."""
        if values is None:
            return cls.from_model_config(config)
        merged = cls._from_file(values)
        listed = _as_tuple(merged.eos_token_id)
        if extra := [token for token in _as_tuple(_whole(config.eos_token_id)) if token not in listed]:
            merged.eos_token_id = [*listed, *extra]
        return merged


def _plain(value: Any, collection: type = tuple) -> Any:
    """Python's numbers in place of NumPy's and torch's, and one kind of collection. A dict becomes its pairs."""
    value = value.tolist() if hasattr(value, "tolist") else value
    value = list(value.items()) if isinstance(value, dict) else value
    if isinstance(value, list | tuple | set | range):
        return collection(_plain(item, collection) for item in value)
    return value


def _whole(value: Any) -> Any:
    """2 for 2.0, which some writers of JSON don't tell apart."""
    if isinstance(value, list | tuple):
        return type(value)(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _are_ids(tokens: Any) -> bool:
    return isinstance(tokens, tuple) and bool(tokens) and all(type(token) is int and token >= 0 for token in tokens)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, list | tuple | set) else (value,)


def resolve_settings(
    model: LanguageModel, passed: Any, arguments: dict[str, Any], tokenizer_eos: int | None
) -> Settings:
    """Arguments win over `passed`, and that over the model's own. An argument of None turns a setting off."""
    from_call = {**({} if passed is None else GenerationConfig.from_dict(passed.to_dict()).to_dict()), **arguments}
    GenerationConfig(**arguments)  # refuses misspelt names
    values = GenerationConfig.from_dict(model.generation_config.to_dict() | _put_on(model.config)).to_dict()
    if from_call.get("max_length") is not None:
        values.pop("max_new_tokens", None)
    values.update(from_call)

    if values.get("top_k", 0) in (None, -1):  # other programs write -1 for "all"
        values["top_k"] = 0
    own = {name: _plain(value) for name, value in values.items() if name in FIELDS and value is not None}
    for name in _idle(values):
        if name not in arguments:
            own.pop(name, None)
    own["stop_strings"] = _as_tuple(own.get("stop_strings"))
    own["eos_token_id"] = _as_tuple(_whole(own.get("eos_token_id")))
    if "eos_token_id" not in from_call and tokenizer_eos not in (None, *own["eos_token_id"]):
        own["eos_token_id"] += (tokenizer_eos,)

    settings = Settings(**own)
    refuse_what_applies(values, settings)
    idle = [name for name in OF_SAMPLING if arguments.get(name) not in (None, -1, 0, 1)]
    if idle and not settings.do_sample:
        warnings.warn(f"Decoding greedily, so {' and '.join(idle)} change nothing. Pass do_sample=True.", stacklevel=4)
    bounded: dict[str, Any] = {name: min(getattr(settings, name), most) for name, most in MOST_LOOKED_UP.items()}
    return dataclasses.replace(settings, **bounded, compile=settings.compile and not settings.disable_compile)


def _put_on(config: ModelConfig) -> dict[str, Any]:
    """Scripts for transformers 4 assign settings to the model's config."""
    names = config._assigned & {*FIELDS, *REFUSED} - {"seed", "cache_implementation"}
    return {name: value for name in sorted(names) if (value := getattr(config, name, None)) is not None}


def _idle(values: dict[str, Any]) -> tuple[str, ...]:
    """The settings that this way of decoding never reads, so that a config's odd value for one stops nothing."""
    return (
        *(() if values.get("do_sample") or values.get("penalty_alpha") else OF_SAMPLING),
        *(OF_BEAMS if values.get("num_beams") in (None, 1) else ()),
        *(("max_length",) if values.get("max_new_tokens") is not None else ()),
    )
