"""The fields of OpenAI's requests, and the values that each may have. Any other field is refused by name."""

import json
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic_core
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from . import limits
from .errors import ApiError


def _within_limit(schema: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(schema)) > limits.SCHEMA_BYTES:
        raise ValueError(f"A schema may have at most {limits.SCHEMA_BYTES} bytes")
    return schema


Schema = Annotated[dict[str, Any], AfterValidator(_within_limit)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]

Item = TypeVar("Item")
List = Annotated[list[Item], Field(fail_fast=True)]  # describing every fault of a long one would hold up the streams


class Object(BaseModel):
    """A field that is null counts as one that was left out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    IGNORED: ClassVar[tuple[str, ...]] = ()  # fields that can't change the answer

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("Input should be a JSON object")
        return {name: value for name, value in fields.items() if value is not None and name not in cls.IGNORED}


class TextPart(Object):
    IGNORED = ("prompt_cache_breakpoint", "cache_control")
    type: Literal["text"]
    text: str


class CalledFunction(Object):
    IGNORED = ("parsed_arguments",)
    name: str
    arguments: dict[str, Any]  # sent as a string of JSON; chat templates expect the object

    @field_validator("arguments", mode="before")
    @classmethod
    def _parse(cls, value: Any) -> Any:
        return pydantic_core.from_json(value or "{}") if isinstance(value, str) else value


class ToolCall(Object):
    IGNORED = ("index",)
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Object):
    IGNORED = ("annotations", "parsed")  # clients send an answer back as they got it
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: List[TextPart] | None = None
    name: str | None = None
    tool_calls: List[ToolCall] = []
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _suits_its_role(self) -> "Message":
        if self.tool_calls and self.role != "assistant":
            raise ValueError("Only the assistant's messages may have tool_calls")
        if self.content is None and self.role != "assistant":
            raise ValueError("The message has no content")
        if self.tool_call_id is None and self.role == "tool":
            raise ValueError("A tool's message needs a tool_call_id")
        return self


class Function(Object):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str = ""
    parameters: Schema = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(Object):
    type: Literal["function"]
    function: Function


class ToolChoice(Object):
    type: Literal["none", "auto", "required", "function"]
    function: Function | None = None


class NamedSchema(Object):
    IGNORED = ("name", "description", "strict")  # a schema is always enforced
    definition: Schema = Field({}, alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('The field json_schema and the type "json_schema" go together')
        return self


class StreamOptions(Object):
    IGNORED = ("include_obfuscation",)
    include_usage: bool = False


class Body(Object):
    """What the two endpoints share."""

    IGNORED = (
        *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=limits.CHOICES)
    stop: List[Annotated[str, Field(min_length=1, max_length=limits.STOP_LENGTH)]] = Field(
        [], max_length=limits.STOP_STRINGS
    )
    seed: int | None = None
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=limits.BIASED_TOKENS)
    # OpenAI lacks these three, and most other servers have them.
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, ge=0.01, le=100)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class ChatBody(Body):
    messages: List[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: List[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    modalities: List[Literal["text"]] = []

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _as_object(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value


class CompletionBody(Body):
    prompt: list[str | list[int]] = Field(min_length=1, max_length=limits.CHOICES)
    max_tokens: int | None = Field(None, ge=0)
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: str = ""

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, value: Any) -> Any:
        is_batch = isinstance(value, list) and value and not isinstance(value[0], int)
        prompts = value if is_batch else [value]
        if not all(isinstance(p, str) or (isinstance(p, list) and all(type(i) is int for i in p)) for p in prompts):
            raise ValueError("Input should be a string, a list of token ids, or a list of either")
        return prompts


Kind = TypeVar("Kind", bound=Body)


def parse(kind: type[Kind], content: bytes) -> Kind:
    try:
        return kind.model_validate(pydantic_core.from_json(content, allow_inf_nan=False, cache_strings=False))
    except ValidationError as errors:
        error = errors.errors(include_input=False)[0]
        param = ".".join(str(part) for part in error["loc"])[:200] or None
        if error["type"] == "extra_forbidden":
            raise ApiError(400, f"{param} is not supported.", param, "unsupported_parameter") from None
        raise ApiError(400, f"{param or 'The body'}: {error['msg'].removeprefix('Value error, ')}.", param) from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
