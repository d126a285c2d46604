"""Streamers turn the ids that `generate` hands them into text as it comes."""

import queue
import re
from typing import Any

import torch
from tokenizers.decoders import DecodeStream

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class _Decoder:
    """Decodes one row piece by piece, so that the pieces join to the text of a single `decode`."""

    def __init__(self, tokenizer: Any, skip_special_tokens: bool) -> None:
        self.backend = tokenizer.backend_tokenizer
        added = self.backend.get_added_tokens_decoder()
        self.skipped = {index for index, token in added.items() if token.special and skip_special_tokens}
        self.stream = DecodeStream(skip_special_tokens=False)
        self.ids: list[int] = []
        self.ids_fed = 0
        self.characters_out = 0

    def step(self, index: int) -> str:
        token = self.backend.id_to_token(index)
        if token is None or index in self.skipped:
            return ""
        self.ids.append(index)
        # A run of byte tokens is decoded as a whole, and one bad byte spoils those before it: wait for its end.
        if _BYTE_TOKEN.fullmatch(token):
            return ""
        piece = self.stream.step(self.backend, self.ids[self.ids_fed :]) or ""
        self.ids_fed = len(self.ids)
        self.characters_out += len(piece)
        return piece

    def rest(self) -> str:
        """What is still held back, such as an unfinished character."""
        return self.backend.decode(self.ids, skip_special_tokens=False)[self.characters_out :]


class TextStreamer:
    """Prints the text of one row as it is generated. Override `on_finalized_text` to send it elsewhere."""

    def __init__(
        self,
        tokenizer: Any,
        skip_prompt: bool = False,
        *,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,  # changes nothing, as in `decode`
    ) -> None:
        self.tokenizer = tokenizer
        self.skip_prompt = skip_prompt
        self.skip_special_tokens = skip_special_tokens
        self._restart()

    def _restart(self) -> None:
        self.next_tokens_are_prompt = True
        self._decoder = _Decoder(self.tokenizer, self.skip_special_tokens)

    def put(self, value: torch.Tensor) -> None:
        """Takes the prompt, (1, length), and after it each new token."""
        if value.ndim > 1 and len(value) > 1:
            raise ValueError(f"{type(self).__name__} streams one row, but the batch has {len(value)}.")
        is_prompt, self.next_tokens_are_prompt = self.next_tokens_are_prompt, False
        if is_prompt and self.skip_prompt:
            return
        if text := "".join(self._decoder.step(index) for index in value.flatten().tolist()):
            self.on_finalized_text(text)

    def end(self) -> None:
        """Flushes the text, and gets ready for another `generate`."""
        text = self._decoder.rest()
        self._restart()
        self.on_finalized_text(text, stream_end=True)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(text, end="\n" if stream_end else "", flush=True)


class TextIteratorStreamer(TextStreamer):
    """Yields the text to a reader while `generate` runs in another thread, and raises there what `generate` raises.

    A wait of more than `timeout` seconds for the next piece raises `queue.Empty`.
    """

    def __init__(
        self, tokenizer: Any, skip_prompt: bool = False, timeout: float | None = None, **decode_options: Any
    ) -> None:
        super().__init__(tokenizer, skip_prompt, **decode_options)
        self.timeout = timeout
        self.text_queue: queue.Queue[str | BaseException | None] = queue.Queue()  # None ends the stream

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self.text_queue.put(text)
        if stream_end:
            self.text_queue.put(None)

    def fail(self, error: BaseException) -> None:
        """`generate` calls this in place of `end` when it raises."""
        self.on_finalized_text(self._decoder.rest())
        self._restart()
        self.text_queue.put(error)

    def __iter__(self) -> "TextIteratorStreamer":
        return self

    def __next__(self) -> str:
        item = self.text_queue.get(timeout=self.timeout)
        if item is None:
            raise StopIteration
        if isinstance(item, BaseException):
            raise item
        return item
