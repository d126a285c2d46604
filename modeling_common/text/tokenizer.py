"""transformers' tokenizer interface, as a thin layer over `tokenizers`."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch

from ..files.source import Source
from .chat_template import render
from .tokenizer_files import SPECIAL_TOKENS, read_tokenizer, write_tokenizer

_SETTINGS = (*SPECIAL_TOKENS, "padding_side", "truncation_side", "model_max_length")
_LOAD_OPTIONS = (*_SETTINGS, "chat_template", "legacy", "add_prefix_space")
_UNLIMITED = int(1e30)  # what checkpoints store as `model_max_length` when they have none


class BatchEncoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "BatchEncoding":
        """Moves the tensors, in place."""
        for name, value in self.items():
            if isinstance(value, torch.Tensor):
                self[name] = value.to(device=device, non_blocking=non_blocking)
        return self


class _TokenId:
    """`pad_token_id` and its like: another view of `pad_token`, so that the two can't disagree."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name.removesuffix("_id")

    def __get__(self, tokenizer: "AutoTokenizer | None", owner: type) -> Any:
        if tokenizer is None:
            return self
        token = getattr(tokenizer, self.name)
        index = None if token is None else tokenizer.backend_tokenizer.token_to_id(token)
        if token is not None and index is None:
            raise ValueError(f"{self.name} is {token!r}, which is not in the vocabulary.")
        return index

    def __set__(self, tokenizer: "AutoTokenizer", index: int | None) -> None:
        token = None if index is None else tokenizer.convert_ids_to_tokens(index)
        if index is not None and token is None:
            raise ValueError(f"{self.name}_id can't be {index}: the vocabulary has {len(tokenizer)} tokens.")
        setattr(tokenizer, self.name, token)


class AutoTokenizer:
    """Turns text and chats into the ids that transformers gives, and back. Threads may share one."""

    bos_token: str | None
    eos_token: str | None
    unk_token: str | None
    pad_token: str | None
    bos_token_id = _TokenId()
    eos_token_id = _TokenId()
    unk_token_id = _TokenId()
    pad_token_id = _TokenId()
    sep_token_id = _TokenId()
    cls_token_id = _TokenId()
    mask_token_id = _TokenId()

    def __init__(self, backend: tokenizers.Tokenizer, settings: Mapping[str, Any], name_or_path: str = "") -> None:
        self.backend_tokenizer = backend
        self.name_or_path = name_or_path
        self.chat_template: str | dict[str, str] | None = settings.get("chat_template")
        self.padding_side: str = _side(settings.get("padding_side", "right"))
        self.truncation_side: str = _side(settings.get("truncation_side", "right"))
        max_length = settings.get("model_max_length") or _UNLIMITED
        if not (isinstance(max_length, int | float) and max_length > 0):
            raise ValueError(f"The tokenizer's model_max_length must be a number above 0, not {max_length!r}.")
        self.model_max_length = int(min(max_length, _UNLIMITED))
        for name in SPECIAL_TOKENS:
            setattr(self, name, settings.get(name))

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str], **options: Any) -> "AutoTokenizer":
        """From a hub id, a folder or a GGUF file. Keywords such as `pad_token` override its settings."""
        source = Source.from_options(name_or_path, options)
        options.pop("use_fast", None)  # there is one implementation
        if unknown := [name for name in options if name not in _LOAD_OPTIONS]:
            raise TypeError(f"AutoTokenizer doesn't support {', '.join(unknown)}. It takes {', '.join(_LOAD_OPTIONS)}.")
        overrides = {name: value for name, value in options.items() if value is not None}
        return cls(*read_tokenizer(source, overrides), source.name)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes files that this library and transformers both load."""
        settings = {name: getattr(self, name) for name in _SETTINGS}
        write_tokenizer(Path(folder).expanduser(), self.backend_tokenizer, settings, self.chat_template)

    def __call__(
        self,
        text: str | Sequence[str],
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        padding_side: str | None = None,
        pad_to_multiple_of: int | None = None,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        return_tensors: str | None = None,
        return_attention_mask: bool | None = None,
        return_token_type_ids: bool | None = None,
    ) -> BatchEncoding:
        """Encodes a string or a list of them. Tensors are (rows, length), even for one string."""
        texts = [text] if isinstance(text, str) else text
        if not isinstance(texts, Sequence) or not all(isinstance(row, str) for row in texts):
            raise TypeError("The tokenizer takes a string or a list of strings. For a chat, use apply_chat_template.")
        if return_token_type_ids:
            raise ValueError("return_token_type_ids is not supported: these models have no token types.")
        if truncation not in (None, True, False, "longest_first", "only_first", "do_not_truncate"):
            raise ValueError(f"truncation must be True or False, not {truncation!r}.")
        if truncation is None:
            truncation = max_length is not None and not padding
        limit = self.model_max_length if max_length is None else max_length
        rows = self._encode(
            texts, add_special_tokens, _UNLIMITED if truncation in (False, "do_not_truncate") else limit
        )
        batch = self.pad(
            {"input_ids": rows},
            padding=padding,
            padding_side=padding_side,
            pad_to_multiple_of=pad_to_multiple_of,
            max_length=max_length,
            return_tensors=return_tensors,
        )
        if return_attention_mask is False:
            del batch["attention_mask"]
        if isinstance(text, str) and return_tensors is None:
            return BatchEncoding({name: value[0] for name, value in batch.items()})
        return batch

    def _encode(self, texts: Sequence[str], add_special_tokens: bool, limit: int) -> list[list[int]]:
        # The backend's own truncation and padding are settings on an object that threads share, so they stay off.
        backend = self.backend_tokenizer
        room = limit - (backend.num_special_tokens_to_add(False) if add_special_tokens else 0)
        if room < 0:
            raise ValueError(f"max_length={limit} is too small: it leaves no room for the special tokens.")
        for text in texts:
            text.encode()  # names a lone surrogate, which `tokenizers` reports as a wrong type
        rows = []
        for encoding in backend.encode_batch(list(texts), add_special_tokens=False):
            if len(encoding) > room:
                encoding.truncate(room, direction=_side(self.truncation_side))
            ids = backend.post_process(encoding, add_special_tokens=add_special_tokens).ids
            if len(ids) > len(encoding) and ids[:2] == [self.bos_token_id] * 2:
                warnings.warn(
                    f"The text already starts with {self.bos_token}, and now has two, which harms answers. "
                    "Encode a rendered chat with add_special_tokens=False.",
                    stacklevel=3,
                )
            rows.append(ids)
        return rows

    def pad(
        self,
        encoded: Mapping[str, Sequence[Sequence[int]]],
        *,
        padding: bool | str = True,
        padding_side: str | None = None,
        pad_to_multiple_of: int | None = None,
        max_length: int | None = None,
        return_tensors: str | None = None,
    ) -> BatchEncoding:
        """Pads the rows of `encoded["input_ids"]`, and their mask, to one length."""
        rows = encoded["input_ids"]
        masks = encoded.get("attention_mask") or [[1] * len(row) for row in rows]
        width = self._padded_width(rows, padding, max_length)
        width += -width % (pad_to_multiple_of or 1)
        left = _side(padding_side or self.padding_side) == "left"

        def fill(row: Sequence[int], value: int) -> list[int]:
            gap = [value] * (width - len(row))
            return [*gap, *row] if left else [*row, *gap]

        pad_id = self.pad_token_id if width else 0
        if pad_id is None:
            raise ValueError("Padding needs a pad token. Set `tokenizer.pad_token = tokenizer.eos_token`.")
        batch = BatchEncoding(input_ids=[fill(row, pad_id) for row in rows], attention_mask=[fill(m, 0) for m in masks])
        if return_tensors is None:
            return batch
        if return_tensors not in ("pt", "np"):
            raise ValueError(f'return_tensors must be "pt", "np" or None, not {return_tensors!r}.')
        if len({len(row) for row in batch.input_ids}) > 1:
            raise ValueError("Rows of different lengths don't make a tensor. Pass padding=True, or truncation=True.")
        tensors = {name: torch.tensor(value, dtype=torch.long) for name, value in batch.items()}
        return BatchEncoding(tensors if return_tensors == "pt" else {name: t.numpy() for name, t in tensors.items()})

    def _padded_width(self, rows: Sequence[Sequence[int]], padding: bool | str, max_length: int | None) -> int:
        if padding in (None, False, "do_not_pad"):
            return 0
        if padding in (True, "longest"):
            return max(map(len, rows), default=0)
        if padding != "max_length":
            raise ValueError(f'padding must be True, False, "longest" or "max_length", not {padding!r}.')
        if max_length is None and self.model_max_length >= _UNLIMITED:
            raise ValueError('padding="max_length" needs max_length: this checkpoint states none.')
        return self.model_max_length if max_length is None else max_length

    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> Any:
        """The ids alone. Takes the options of a call."""
        return self(text, add_special_tokens=add_special_tokens, **options).input_ids

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens))

    def decode(
        self, token_ids: Any, skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool | None = None
    ) -> Any:
        """The text of an id or a row of ids; for rows of ids, a list of texts.

        `clean_up_tokenization_spaces` is for WordPiece vocabularies. As in transformers, it changes nothing here.
        """
        ids = _plain(token_ids)
        ids = [ids] if isinstance(ids, int) else list(ids)
        if ids and isinstance(_plain(ids[0]), list | tuple):
            return self.batch_decode(ids, skip_special_tokens)
        try:
            return self.backend_tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
        except OverflowError as error:
            raise ValueError(f"Can't decode token ids from {min(ids)} to {max(ids)}: they are out of range.") from error

    def batch_decode(
        self, sequences: Any, skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool | None = None
    ) -> list[str]:
        return [self.decode(row, skip_special_tokens) for row in sequences]

    def apply_chat_template(
        self,
        conversation: Any,
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        padding: bool | str = False,
        truncation: bool = False,
        max_length: int | None = None,
        return_tensors: str | None = None,
        return_dict: bool = False,
        tokenizer_kwargs: Mapping[str, Any] | None = None,
        **variables: Any,
    ) -> Any:
        """The prompt for a chat or a list of chats: ids, text (`tokenize=False`), or ids and mask (`return_dict`).

        Other keywords become variables of the template.
        """
        if add_generation_prompt and continue_final_message:
            raise ValueError("add_generation_prompt starts a message and continue_final_message extends one. Pick one.")
        if not all(isinstance(tool, Mapping) for tool in tools or ()):
            raise TypeError("tools must be JSON schemas, as dicts. Python functions are not supported.")
        if variables.pop("return_assistant_tokens_mask", False):
            raise ValueError("return_assistant_tokens_mask is not supported.")
        options = {"padding_side": variables.pop("padding_side", None), **(tokenizer_kwargs or {})}
        template = self._choose_template(chat_template, tools is not None)
        variables = self.special_tokens_map | variables
        variables |= {"tools": tools, "documents": documents, "add_generation_prompt": add_generation_prompt}

        def prompt(chat: Any) -> str:
            return render(template, chat, continue_final_message, **variables)

        batched = isinstance(conversation, list | tuple) and conversation and isinstance(conversation[0], list | tuple)
        text = [prompt(chat) for chat in conversation] if batched else prompt(conversation)
        if not tokenize:
            return text
        options |= {"padding": padding, "truncation": truncation, "max_length": max_length}
        encoded = self(text, add_special_tokens=False, return_tensors=return_tensors, **options)  # it has its BOS
        return encoded if return_dict else encoded.input_ids

    def _choose_template(self, requested: str | None, has_tools: bool) -> str:
        named = self.chat_template if isinstance(self.chat_template, dict) else {"default": self.chat_template}
        if requested is not None:
            return named.get(requested) or requested  # a name, or a template itself
        if template := (has_tools and named.get("tool_use")) or named.get("default"):
            return template
        if self.chat_template:
            raise ValueError(f"No chat template is the default. Pass chat_template=, one of {sorted(named)}.")
        raise ValueError(
            f"{self.name_or_path} has no chat template, so it is probably a base model. "
            "Give it plain text, or use its instruction-tuned version."
        )

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        """An unknown token gives `unk_token_id`."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        index = self.backend_tokenizer.token_to_id(tokens)
        return self.unk_token_id if index is None else index

    def convert_ids_to_tokens(self, ids: Any) -> Any:
        ids = _plain(ids)
        to_token = self.backend_tokenizer.id_to_token
        return to_token(ids) if isinstance(ids, int) else [to_token(index) for index in ids]

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab()

    @property
    def vocab_size(self) -> int:
        """Without the added tokens, which `len` counts."""
        return self.backend_tokenizer.get_vocab_size(with_added_tokens=False)

    @property
    def special_tokens_map(self) -> dict[str, Any]:
        return {name: token for name in SPECIAL_TOKENS if (token := getattr(self, name)) is not None}

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def __repr__(self) -> str:
        return f"AutoTokenizer({self.name_or_path!r}, {len(self)} tokens, {self.special_tokens_map})"


def _plain(ids: Any) -> Any:
    """A tensor or an array as an int or lists of them."""
    return ids.tolist() if hasattr(ids, "tolist") else ids


def _side(side: str) -> str:
    if side not in ("left", "right"):
        raise ValueError(f'padding_side and truncation_side are "left" or "right", not {side!r}.')
    return side
