"""Streamers turn the ids that `generate` hands them into text as it comes."""

import asyncio
import queue
from typing import Any

import torch

from .incremental import IncrementalDecoder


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
        self._decoder = IncrementalDecoder(self.tokenizer, (), self.skip_special_tokens)

    def put(self, value: torch.Tensor) -> None:
        """Takes the prompt, (1, length), and after it each new token."""
        if value.ndim > 1 and len(value) > 1:
            raise ValueError(f"{type(self).__name__} streams one row, but the batch has {len(value)}.")
        is_prompt, self.next_tokens_are_prompt = self.next_tokens_are_prompt, False
        ids = value.flatten().tolist()
        if is_prompt and self.skip_prompt:
            self._decoder = IncrementalDecoder(self.tokenizer, ids, self.skip_special_tokens)
        elif text := self._decoder.add(ids):
            self.on_finalized_text(text)

    def end(self) -> None:
        """Flushes the text, and gets ready for another `generate`."""
        text = self._decoder.finish()
        self._restart()
        self.on_finalized_text(text, stream_end=True)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(text, end="\n" if stream_end else "", flush=True)


_Item = str | BaseException | None  # None ends the stream


class _QueueStreamer(TextStreamer):
    """Hands the text to a reader while `generate` runs in another thread, and raises there what `generate` raises."""

    text_queue: Any

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self._send(text)
        if stream_end:
            self._send(None)

    def fail(self, error: BaseException) -> None:
        """`generate` calls this in place of `end` when it raises."""
        self.on_finalized_text(self._decoder.finish())
        self._restart()
        self._send(error)

    def _send(self, item: _Item) -> None:
        self.text_queue.put(item)

    @staticmethod
    def _receive(item: _Item, end: type[Exception]) -> str:
        if not isinstance(item, str):
            raise end if item is None else item
        return item


class TextIteratorStreamer(_QueueStreamer):
    """For a `for` loop. A wait of more than `timeout` seconds for the next piece raises `queue.Empty`."""

    def __init__(
        self, tokenizer: Any, skip_prompt: bool = False, timeout: float | None = None, **decode_options: Any
    ) -> None:
        super().__init__(tokenizer, skip_prompt, **decode_options)
        self.timeout = timeout
        self.text_queue = queue.Queue[_Item]()

    def __iter__(self) -> "TextIteratorStreamer":
        return self

    def __next__(self) -> str:
        return self._receive(self.text_queue.get(timeout=self.timeout), StopIteration)


class AsyncTextIteratorStreamer(_QueueStreamer):
    """For `async for`, in the event loop that made it. A wait of more than `timeout` seconds raises `TimeoutError`."""

    def __init__(
        self, tokenizer: Any, skip_prompt: bool = False, timeout: float | None = None, **decode_options: Any
    ) -> None:
        super().__init__(tokenizer, skip_prompt, **decode_options)
        self.timeout, self.loop = timeout, asyncio.get_running_loop()
        self.text_queue = asyncio.Queue[_Item]()

    def _send(self, item: _Item) -> None:
        self.loop.call_soon_threadsafe(self.text_queue.put_nowait, item)

    def __aiter__(self) -> "AsyncTextIteratorStreamer":
        return self

    async def __anext__(self) -> str:
        return self._receive(await asyncio.wait_for(self.text_queue.get(), self.timeout), StopAsyncIteration)
