"""From a request's fields to its choices: prompts, the engine's settings and constraints."""

import itertools
import time
from typing import Any

from ...modeling_common.causal_lm import CausalLM
from ...modeling_common.engine.settings import GenerationConfig
from ...modeling_common.text.constraints import GrammarProcessor, Vocabulary, json_rule
from ...modeling_common.text.tokenizer import AutoTokenizer
from ..answer import stop_ids
from . import limits
from .choice import Choice, Prompt, Reading
from .errors import ApiError
from .protocol import Body, ChatBody, CompletionBody, Message
from .tool_calls import Tools
from .tool_formats import ToolChat

COMPLETION_TOKENS = 16  # OpenAI's default for a completion. A chat's answer may fill the context
COLDEST = 1e-5  # a lower temperature decodes greedily, since dividing by it could overflow


class Service:
    """The model as clients see it. Several threads may use it at once."""

    def __init__(self, name: str, model: CausalLM, tokenizer: AutoTokenizer, context: int) -> None:
        self.name, self.tokenizer, self.context, self.created = name, tokenizer, context, int(time.time())
        ends = [token for token in stop_ids(model, tokenizer) if 0 <= token < len(tokenizer)]
        self._vocabulary, self._tool_chat = Vocabulary(tokenizer, ends), ToolChat(tokenizer)
        self._vocab_size = model.config.vocab_size
        # The API has defaults of its own, so the checkpoint gives only the ids that end an answer.
        model.generation_config = GenerationConfig(eos_token_id=self._vocabulary.eos)

    def require_name(self, name: str | None) -> None:
        if name not in (None, "", self.name):
            raise ApiError(404, f"This server has only the model {self.name!r}.", "model", "model_not_found")

    def chat(self, body: ChatBody) -> list[Choice]:
        self.require_name(body.model)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        tools = self._tools(body)
        prompt = Prompt(self._chat_ids(body, shows_tools=tools is not None))
        most = self._answer_limit(prompt, body.max_completion_tokens or body.max_tokens, self.context, "messages")
        settings = {"max_new_tokens": most, "logprobs": body.logprobs, "top_logprobs": body.top_logprobs}
        reading = Reading(self.tokenizer, self._vocabulary, body.stop, is_chat=True, tools=tools)
        return self._choices(body, 0, prompt, settings | self._constraint(body, tools), reading)

    def completion(self, body: CompletionBody) -> list[Choice]:
        self.require_name(body.model)
        if body.suffix:
            raise ApiError(400, "suffix is not supported.", "suffix", "unsupported_parameter")
        if body.best_of not in (None, 1, body.n):
            raise ApiError(400, "best_of is not supported, unless it equals n.", "best_of", "unsupported_parameter")
        if body.n * len(body.prompt) > limits.CHOICES:
            raise ApiError(400, f"n times the number of prompts may be at most {limits.CHOICES}.", "n")
        is_scored, choices = body.logprobs is not None, list[Choice]()
        scoring = {
            "logprobs": is_scored,
            "prompt_logprobs": is_scored and body.echo,
            "top_logprobs": body.logprobs or 0,
        }
        reading = Reading(self.tokenizer, self._vocabulary, body.stop, is_chat=False, echo=body.echo)
        for given in body.prompt:
            prompt = self._encoded(given) if isinstance(given, str) else Prompt(given)
            if not prompt.ids:
                raise ApiError(400, "The prompt is empty.", "prompt")
            self._require_known(prompt.ids, "prompt")
            most = self._answer_limit(prompt, body.max_tokens, COMPLETION_TOKENS, "prompt")
            choices += self._choices(body, len(choices), prompt, scoring | {"max_new_tokens": most}, reading)
        return choices

    def _choices(self, body: Body, first: int, prompt: Prompt, own: dict[str, Any], reading: Reading) -> list[Choice]:
        """The n answers to one prompt. With a seed, the second has the next one, and so on."""
        self._require_known([int(token) for token in body.logit_bias], "logit_bias")
        settings = own | body.model_dump(include={"presence_penalty", "frequency_penalty", "repetition_penalty"})
        settings["sequence_bias"] = {(int(token),): bias for token, bias in body.logit_bias.items()}
        if body.temperature >= COLDEST:
            settings |= body.model_dump(include={"temperature", "top_p", "min_p"})
            settings |= {"do_sample": True, "top_k": max(body.top_k, 0)}
        seeds = [None if body.seed is None else (body.seed + i) % 2**63 for i in range(body.n)]
        return [Choice(first + i, prompt, settings | {"seed": seed}, reading) for i, seed in enumerate(seeds)]

    def _encoded(self, text: str) -> Prompt:
        """A client that renders a chat itself has written the BOS token already."""
        bos = self.tokenizer.bos_token
        has_bos = bool(bos) and text.startswith(str(bos))
        encoded = self.tokenizer(text, add_special_tokens=not has_bos, return_offsets_mapping=True)
        # A token's span may leave out the space in front of it. An added token has none, and stands after the last.
        spans = itertools.pairwise([(0, 0), *encoded.offset_mapping])
        starts = [min(start, last_end) if end else last_end for (_, last_end), (start, end) in spans]
        return Prompt(encoded.input_ids, text, starts)

    def _chat_ids(self, body: ChatBody, shows_tools: bool) -> list[int]:
        shown = [tool.model_dump(exclude={"function": {"strict"}}) for tool in body.tools if shows_tools]
        messages, tools = self._tool_chat.prepare([_for_template(message) for message in body.messages], shown)
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, sanitize_control_tokens=True
            )
        except ValueError as error:
            raise ApiError(400, str(error), "messages") from None

    def _tools(self, body: ChatBody) -> Tools | None:
        mode, named = body.tool_choice.type, body.tool_choice.function
        functions = [tool.function for tool in body.tools]
        if len({function.name for function in functions}) < len(functions):
            raise ApiError(400, "Two tools have the same name.", "tools")
        if mode == "function":
            functions = [function for function in functions if named and function.name == named.name]
        is_required, form = mode in ("required", "function"), self._tool_chat.format
        if is_required and not functions:
            raise ApiError(400, "tool_choice asks for a function that is not in tools.", "tool_choice")
        allows_several = body.parallel_tool_calls and form.takes_several and mode != "function"
        return (
            Tools(form, self.tokenizer, functions, is_required, allows_several)
            if functions and mode != "none"
            else None
        )

    def _constraint(self, body: ChatBody, tools: Tools | None) -> dict[str, Any]:
        wanted = body.response_format
        schema = {"type": "object"} if wanted.type == "json_object" else None
        schema = wanted.json_schema.definition if wanted.json_schema else schema
        grammar = tools.grammar(schema) if tools else None if schema is None else f"start: {json_rule(schema)}"
        try:
            return {"logits_processor": [GrammarProcessor(grammar, self._vocabulary)] if grammar else []}
        except ValueError as error:
            raise ApiError(400, str(error), "tools" if schema is None else "response_format") from None

    def _answer_limit(self, prompt: Prompt, asked: int | None, default: int, param: str) -> int:
        room = self.context - len(prompt.ids)
        if room < (1 if asked is None else asked):
            wanted = "an answer" if asked is None else f"{asked} more"
            message = (
                f"The maximum context length is {self.context} tokens. The prompt has {len(prompt.ids)}, "
                f"which leaves no room for {wanted}."
            )
            raise ApiError(400, message, param, "context_length_exceeded")
        return min(default, room) if asked is None else asked

    def _require_known(self, ids: list[int], param: str) -> None:
        if outside := [token for token in ids if not 0 <= token < self._vocab_size]:
            raise ApiError(400, f"{param} has token id {outside[0]}, but the ids end at {self._vocab_size - 1}.", param)


def _for_template(message: Message) -> dict[str, Any]:
    fields = {name: value for name, value in message.model_dump().items() if value not in (None, [])}
    role = "system" if message.role == "developer" else message.role
    return fields | {"role": role, "content": "\n".join(part.text for part in message.content or ())}
