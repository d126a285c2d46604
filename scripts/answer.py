"""What `generate` and `chat` share: turning a prompt into ids, and printing an answer as it comes."""

import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..modeling_common.causal_lm import CausalLM
from ..modeling_common.text.streamers import TextStreamer
from ..modeling_common.text.tokenizer import AutoTokenizer


def encode_chat(
    tokenizer: AutoTokenizer, messages: Sequence[Mapping[str, Any]], system: str | None, tools: Any = None
) -> list[int]:
    """The chat's token ids. `system` is added only if the chat has no system message of its own.

    If the last message is the assistant's, the ids leave it open, so that the model continues it.
    """
    if system is not None and messages[0].get("role") != "system":
        messages = [{"role": "system", "content": system}, *messages]
    unfinished = messages[-1].get("role") == "assistant"
    return tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=not unfinished, continue_final_message=unfinished
    )


def is_plain_text(tokenizer: AutoTokenizer, system: str | None, raw: bool) -> bool:
    """Whether a prompt is text to continue, and not a user's message."""
    return raw or (tokenizer.chat_template is None and system is None)


def encode_prompt(tokenizer: AutoTokenizer, prompt: str, system: str | None, raw: bool) -> list[int]:
    """The prompt's token ids: a user's message if there is a chat template, and otherwise text to continue."""
    if not prompt.strip():
        raise ValueError("The prompt is empty.")
    if is_plain_text(tokenizer, system, raw):
        return tokenizer.encode(prompt)
    return encode_chat(tokenizer, [{"role": "user", "content": prompt}], system)


def answer_limit(prompt_length: int, max_new_tokens: int, context: int) -> int:
    """The most tokens that an answer may have."""
    if prompt_length >= context:
        raise ValueError(f"The prompt has {prompt_length} tokens, which leaves no room in a context of {context}.")
    return min(max_new_tokens, context - prompt_length)


def stop_ids(model: CausalLM, tokenizer: AutoTokenizer) -> list[int]:
    """The ids that end an answer: the checkpoint's and the tokenizer's."""
    eos = model.generation_config.eos_token_id
    return [
        index
        for index in (tokenizer.eos_token_id, *(eos if isinstance(eos, list | tuple) else [eos]))
        if index is not None
    ]


def generate_one(model: CausalLM, tokenizer: AutoTokenizer, prompt: list[int], **options: Any) -> list[int]:
    input_ids = torch.tensor([prompt], device=model.device)
    mask = torch.ones_like(input_ids)  # without it, a pad token in the prompt would be taken for padding
    return model.generate(input_ids, attention_mask=mask, tokenizer=tokenizer, **options)[0, len(prompt) :].tolist()


class LiveAnswer(TextStreamer):
    """One answer, printed as it is generated. After Ctrl-C, `text` holds what was printed.

    An answer that `continues` the prompt's text keeps a space at its start. A new message is a text of its own.
    """

    def __init__(self, model: CausalLM, tokenizer: AutoTokenizer, continues: bool = False) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.model, self.continues = model, continues
        self.stop_ids = stop_ids(model, tokenizer)
        self.text = ""
        self.times: list[float] = []  # when the prompt arrived, and then when each new token did
        self.stopped = False

    def generate(self, prompt: list[int], **options: Any) -> None:
        generate_one(self.model, self.tokenizer, prompt, streamer=self, **options)
        limit = options["max_new_tokens"]
        if not self.stopped and len(self.times) - 1 == limit:
            print(f"[cut off after {limit} tokens, by --max-new-tokens or the end of the context]", file=sys.stderr)

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.stopped = not self.next_tokens_are_prompt and int(value) in self.stop_ids
        if not self.stopped:
            super().put(value[:, :0] if self.next_tokens_are_prompt and not self.continues else value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        if self.text:  # print not even a newline if generation failed before the first word
            super().on_finalized_text(text, stream_end)

    def speed(self) -> str:
        """The first token's time includes the whole prompt's, so the decoding rate counts only the later tokens."""
        start, first, last, count = self.times[0], self.times[1], self.times[-1], len(self.times) - 1
        rate = (count - 1) / (last - first) if count > 1 else 1 / (first - start)
        return f"{count} tokens, {rate:.1f} tokens/s, first token after {first - start:.2f} s"
