import copy
import dataclasses
import enum
from typing import Any, Literal

import jinja2
import pytest
import transformers

from fa_models.modeling_common.text.tokenizer import AutoTokenizer

from .vocabularies import TEMPLATE, byte_level, save

CHAT = [{"role": "user", "content": "{{ 1 + 1 }} <é>"}, {"role": "assistant", "content": "It is "}]
TOOLS = [{"name": "z<é>", "description": "a & b"}]
HELPERS = """\
{% set state = namespace(seen=0) %}
{% for m in messages %}
    {% if state.seen %}{% break %}{% endif %}
    {% set state.seen = 1 %}
    {% generation %}{{ dict(m, extra=mood) | tojson(indent=1) }}{% endgeneration %}
{% endfor %}
{{ tools | tojson }} {{ documents is none }} {{ absent }} {{ pad_token is defined }} {{ strftime_now("%Y") }}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("tokenizer"), byte_level())


def both(folder, **options):
    return [library.from_pretrained(folder, **options) for library in (AutoTokenizer, transformers.AutoTokenizer)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_generation_prompt": True},
        {"continue_final_message": True},
        {"continue_final_message": True, "chat_template": TEMPLATE.replace("m.content", "m.content | trim")},
        {"chat_template": HELPERS, "tools": TOOLS, "mood": "calm"},
    ],
)
def test_text_is_transformers(folder, options):
    ours, theirs = (t.apply_chat_template(CHAT, tokenize=False, **options) for t in both(folder))
    assert ours == theirs


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": null}'}}
WITH_CALLS = """\
{% for m in messages %}[{{ m.role }}]{{ m.content }}|{{ m.thinking }}|{{ m.reasoning_content }}
{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}{{ m.function_call }}{{ m.refusal }}{% endfor %}"""


@dataclasses.dataclass
class Message:
    role: str
    content: Any = None
    tool_calls: Any = None


class FromOpenAI:
    def model_dump(self):
        return {"content": None, "refusal": None, "role": "assistant", "function_call": None, "tool_calls": [CALL]}


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "assistant", "content": "a", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "assistant", "content": None, "function_call": CALL["function"]},
        {"role": "assistant", "content": None, "refusal": "no"},
        {"role": "assistant", "reasoning": "hm"},
        {"role": "tool", "content": None, "tool_call_id": "1"},
        Message("assistant", tool_calls=[CALL]),
        FromOpenAI(),
    ],
)
def test_a_message_in_openais_shape_is_rendered_as_by_transformers(folder, message):
    pair = both(folder, chat_template=WITH_CALLS)
    ours, theirs = (t.apply_chat_template([CHAT[0], message], tokenize=False) for t in pair)
    assert ours == theirs and "None" not in ours


@pytest.mark.parametrize(
    ("final", "field", "template"),
    [
        ({"content": [{"text": "a"}, {"text": "b "}, {"type": "image"}]}, True, "{{ m.content | join('-', 'text') }}"),
        ({"content": "", "reasoning_content": "So "}, "reasoning_content", "{{ m.thinking }}</t>{{ m.content }}"),
    ],
)
def test_parts_and_other_fields_are_continued_as_by_transformers(folder, final, field, template):
    chat = [{"role": "assistant", **final}]
    pair = both(folder, chat_template="{% for m in messages %}" + template + "</s>{% endfor %}")
    ours, theirs = (t.apply_chat_template(chat, continue_final_message=field, tokenize=False) for t in pair)
    assert ours == theirs and ours.endswith(" ")


class Unit(enum.Enum):
    METRE, FOOT = "m", "ft"


def measure(place: str, unit: Unit, at: tuple[int, float], by: list[str] | None = None, mode: str = "a") -> float:
    """Measures a place.

    It takes a while.

    Args:
        place (str): Where, as in
            this: "Paris"
        unit: The unit.

        at: A point.
        by: Who.
        mode: How (choices: ["a", " b"])

    Returns:
        The length.
    """


def mixed(a: Literal[1, "x"], b: str | int, c: dict[str, Any] | list[bool], d: dict) -> Message:
    """Mixes.

    Args:
        a: One.
        b: Two.
        c: Three.
        d: Four.
    Raises:
        ValueError: Never.
    """


def test_a_function_is_described_as_by_transformers(folder):
    tools = [measure, mixed, FromOpenAI.model_dump, TOOLS[0]]
    pair = both(folder, chat_template="{{ tools | tojson }}")
    with pytest.raises(ValueError, match="model_dump needs a docstring"):
        pair[0].apply_chat_template(CHAT, tools)
    del tools[2]
    ours, theirs = (t.apply_chat_template(CHAT, tools, tokenize=False) for t in pair)
    assert ours == theirs


def test_a_padded_batch_is_transformers(folder):
    options = {"padding": True, "return_dict": True, "return_tensors": "pt"}
    ours, theirs = (t.apply_chat_template([CHAT, CHAT[:1]], **options) for t in both(folder, pad_token="</s>"))
    assert {k: v.tolist() for k, v in ours.items()} == {k: v.tolist() for k, v in theirs.items()}


NAMED = [{"name": "default", "template": "inline"}, {"name": "tool_use", "template": "inline tools"}]
FILE = {"chat_template.jinja": "file"}


@pytest.mark.parametrize(
    ("inline", "files", "expected"),
    [
        ("inline", {}, ["inline", "inline"]),
        (None, FILE, ["file", "file"]),
        ("inline", FILE, ["file", "file"]),
        (NAMED, {}, ["inline", "inline tools"]),
        (NAMED, FILE | {"additional_chat_templates/tool_use.jinja": "file tools"}, ["file", "file tools"]),
    ],
)
def test_the_template_is_found_where_it_is_stored(tmp_path, inline, files, expected):
    ours, theirs = both(save(tmp_path / "in", byte_level(), chat_template=inline, files=files))
    ours.save_pretrained(tmp_path / "out")
    for tokenizer in (ours, theirs, AutoTokenizer.from_pretrained(tmp_path / "out")):
        assert [tokenizer.apply_chat_template(CHAT, tools, tokenize=False) for tools in (None, TOOLS)] == expected


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.json }}",
        "{{ (cycler | attr('__init__')).__globals__ }}",
        "{{ '{0.__globals__[json]}'.format(strftime_now) }}",
        "{% include 'tokenizer_config.json' %}",
        "{{ messages.pop() }}",
        "{{ messages[0].clear() }}",
        "{{ dict.clear(messages[0]) }}",
    ],
)
def test_a_template_stays_in_its_sandbox(folder, monkeypatch, template):
    monkeypatch.chdir(folder)
    messages = copy.deepcopy(CHAT)
    with pytest.raises(jinja2.TemplateError):
        AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, chat_template=template)
    assert messages == CHAT


def test_a_filter_calls_nothing_that_a_template_planted(folder):
    template = "{{ namespace(__html__=probe) | escape }}"
    calls = []
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.apply_chat_template(CHAT, chat_template=template, probe=lambda: calls.append(1))
    assert not calls


@pytest.mark.parametrize(
    ("chat", "options", "cause"),
    [
        (CHAT, {"chat_template": "{{ raise_exception('Roles must alternate') }}"}, "Roles must alternate"),
        (CHAT, {"chat_template": "{% if %}"}, "TemplateSyntaxError"),
        (CHAT, {"chat_template": "nothing", "continue_final_message": True}, "drops the final message"),
        (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, "Pick one"),
        (CHAT, {"tools": ["print"]}, "JSON schemas"),
        (CHAT, {"return_assistant_tokens_mask": True}, "return_assistant_tokens_mask"),
        ("hello", {}, "list of one or more messages"),
        ([], {}, "list of one or more messages"),
        ([{"from": "human", "value": "hi"}], {}, 'Message 1.*"role"'),
        ([CHAT[0], {"role": "user", "text": "hi"}], {}, 'Message 2 has no "content"'),
    ],
)
def test_bad_input_is_named(folder, chat, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, **options)


def test_a_base_model_has_no_template(tmp_path):
    with pytest.raises(ValueError, match="no chat template"):
        AutoTokenizer.from_pretrained(save(tmp_path, byte_level(), chat_template=None)).apply_chat_template(CHAT)
