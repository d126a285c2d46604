"""Encodes a chat so that only its template can write control tokens, such as the one that ends a turn.

Looking for them in each message would not do: a template may join, trim or cut strings, and so put one together. So
the chat is rendered a second time, with stand-ins for the characters that open and close control tokens. Those that
are left in that text are the template's own.
"""

import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import tokenizers

from .vocabulary import with_added_tokens

_PUNCTUATION = re.compile(r"[^\w\s▁]")
_RARE_LETTERS = range(0x20000, 0x2A6D7)  # printable and without case, so `repr` and `upper` leave them alone


def encode_sanitized(
    backend: tokenizers.Tokenizer, controls: Collection[str], render: Callable[[Any], str], inputs: dict[str, Any]
) -> list[int]:
    """The ids of `render(inputs)`, in which no string of `inputs` has become one of the tokens in `controls`."""
    text = render(inputs)
    text.encode()  # names a lone surrogate
    used = set(text + repr(inputs))
    unused = (letter for letter in map(chr, _RARE_LETTERS) if letter not in used)
    pattern, characters = _edges(controls)
    stand_ins = dict(zip(characters, unused, strict=False))
    if (mark := next(unused, None)) is None:
        raise ValueError("sanitize_control_tokens needs a few rare characters that the chat doesn't use.")

    def defuse(string: str) -> str:
        return pattern.sub(lambda match: stand_ins[match[0]], string)

    inert = render({name: _each_string(value, defuse) for name, value in inputs.items()})
    encoding = backend.encode(text, add_special_tokens=False)
    if inert == text:
        return encoding.ids

    names = {index: token for token in controls if (index := backend.token_to_id(token)) is not None}
    own = list(_find(names, inert, backend.encode(inert, add_special_tokens=False)))
    if [token for _, token in own] == [token for _, token in _find(names, text, encoding)]:
        return encoding.ids
    starts = [0, *(start for start, _ in own), len(inert)]
    marked = mark.join(inert[start:end] for start, end in itertools.pairwise(starts))
    for character, stand_in in stand_ins.items():
        escaped, as_json = json.dumps(stand_in)[1:-1], json.dumps(character)[1:-1]  # from tojson(ensure_ascii=True)
        marked = marked.replace(stand_in, character).replace(escaped, as_json)
    return _encode_marked(backend, names, marked, mark)


def _edges(controls: Collection[str]) -> tuple[re.Pattern[str], list[str]]:
    """A pattern for the single characters without which no control token can be written, and those characters."""
    characters, patterns = set(), set()
    for token in controls:
        if marks := _PUNCTUATION.findall(token):
            characters |= {marks[0], marks[-1]}
            patterns |= {re.escape(marks[0]), re.escape(marks[-1])}
        else:  # roles and keys need their letters, so a plain word is changed only where all of it stands
            characters.add(token[0])
            patterns.add(f"{re.escape(token[0])}(?={re.escape(token[1:])})")
    return re.compile("|".join(sorted(patterns)) or "(?!)"), sorted(characters)


def _each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_each_string(key, change): _each_string(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_each_string(item, change) for item in value)
    return value if isinstance(value, int | float | None) else change(str(value))


def _find(names: dict[int, str], text: str, encoding: tokenizers.Encoding) -> Iterator[tuple[int, str]]:
    """Where each control token starts, and its text. A token's span also holds the spaces that it swallows."""
    for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        if index in names and (found := text.find(names[index], start, end)) >= 0:  # not an unknown character's <unk>
            yield found, names[index]


def _encode_marked(backend: tokenizers.Tokenizer, names: dict[int, str], text: str, mark: str) -> list[int]:
    """Encodes the text in one go, with a tokenizer that knows a control token only by the `mark` in front of it."""
    added = {
        index: tokenizers.AddedToken(
            mark + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
        )
        if index in names
        else token
        for index, token in backend.get_added_tokens_decoder().items()
    }
    twin, real_ids = with_added_tokens(backend, added)
    encoding = twin.encode(text, add_special_tokens=False)
    ids = []
    for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        if index not in real_ids and index in names and names[index] in text[start:end]:
            # The vocabulary's own merges built it from the text, so it is spelled out.
            ids += [token.id for letter in names[index] for token in backend.model.tokenize(letter)]
        else:
            ids.append(real_ids.get(index, index))
    return ids
