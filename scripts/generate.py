"""`fa-models generate`: one prompt, or a file of them."""

import argparse
import io
import sys

from . import options
from .answer import LiveAnswer, answer_limit, encode_prompt, generate_one, is_plain_text
from .batch import answer_file


def run(args: argparse.Namespace) -> None:
    if args.prompt is None and args.input and args.output:
        answer_file(args)
    elif args.prompt is not None and not (args.input or args.output or args.resume or args.overwrite):
        _answer_prompt(args)
    else:
        raise ValueError("Give either a PROMPT, or both --input and --output.")


def _answer_prompt(args: argparse.Namespace) -> None:
    decoding = options.sampling_options(args)
    tokenizer = options.load_tokenizer(args)
    decoding |= options.schema_options(args, tokenizer)
    text = options.from_leader(args, _read_stdin) if args.prompt == "-" else args.prompt
    prompt = encode_prompt(tokenizer, text, args.system, args.raw)
    decoding["max_new_tokens"] = answer_limit(len(prompt), args.max_new_tokens, options.context_length(args))
    model = options.load_model(args)
    if not options.is_leader():
        generate_one(model, tokenizer, prompt, **decoding)
        return
    answer = LiveAnswer(model, tokenizer, is_plain_text(tokenizer, args.system, args.raw))
    answer.generate(prompt, **decoding)
    print(f"[{model.attention_kernel}: {answer.speed()}]", file=sys.stderr)


def _read_stdin() -> str:
    """Without a byte-order mark, carriage returns or the final newline, which are no part of a prompt."""
    return io.StringIO(sys.stdin.buffer.read().decode("utf-8-sig"), newline=None).read().removesuffix("\n")
