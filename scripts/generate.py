"""Answer a prompt, or a file of them.

  fa-models generate HuggingFaceTB/SmolLM2-135M-Instruct "What is gravity?"
  fa-models generate MODEL --input prompts.jsonl --output answers.jsonl

The answer streams to stdout; the attention kernel and the speed go to stderr.
Each line of prompts.jsonl is {"prompt": "..."} or {"messages": [...]}, with an optional "id".
Under torchrun the model is split over the processes, and only the first one reads and writes.
"""

import argparse
import io
import sys

from . import options
from .answer import LiveAnswer, answer_limit, encode_prompt, generate_one
from .batch import answer_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    # With nargs="?", argparse would lose a prompt that comes after a flag.
    parser.add_argument("prompt", metavar="[PROMPT]", help="the text to answer; - reads it from stdin").required = False
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system prompt")
    form.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    options.add_sampling_arguments(parser)

    files = parser.add_argument_group("many prompts")
    files.add_argument("--input", type=options.user_path, metavar="FILE", help="prompts or conversations, as JSONL")
    files.add_argument("--output", type=options.user_path, metavar="FILE", help="where the answers go, as JSONL")
    files.add_argument(
        "--batch-size", type=options.positive_int, default=8, metavar="N", help="prompts at once (default: %(default)s)"
    )
    existing = files.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="keep the answers in --output and add the missing ones")
    existing.add_argument("--overwrite", action="store_true", help="replace an existing --output")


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
    text = options.from_leader(args, _read_stdin) if args.prompt == "-" else args.prompt
    prompt = encode_prompt(tokenizer, text, args.system, args.raw)
    decoding["max_new_tokens"] = answer_limit(len(prompt), args.max_new_tokens, options.context_length(args))
    model = options.load_model(args)
    if not options.is_leader():
        generate_one(model, tokenizer, prompt, **decoding)
        return
    answer = LiveAnswer(model, tokenizer)
    answer.generate(prompt, **decoding)
    print(f"[{model.attention_kernel}: {answer.speed()}]", file=sys.stderr)


def _read_stdin() -> str:
    """Without a byte-order mark, carriage returns or the final newline, which are no part of a prompt."""
    return io.StringIO(sys.stdin.buffer.read().decode("utf-8-sig"), newline=None).read().removesuffix("\n")
