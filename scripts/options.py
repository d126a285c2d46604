"""Flags that several subcommands share, and what they mean."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..auto import AutoConfig, AutoModelForCausalLM
from ..modeling_common.backends.selection import IMPLEMENTATIONS
from ..modeling_common.causal_lm import CausalLM
from ..modeling_common.checkpoint import quantizing
from ..modeling_common.engine.settings import Settings
from ..modeling_common.text.tokenizer import AutoTokenizer

Value = TypeVar("Value")
SAMPLING_FLAGS = ("temperature", "top_k", "top_p", "min_p")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def user_path(text: str) -> Path:
    """Expands a leading ~, which a shell doesn't do in a quoted path or in --flag=~/file."""
    return Path(text).expanduser()


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id, a checkpoint folder, a GGUF file, or OWNER/REPO/FILE.gguf on the hub")
    add("--sliding-window", type=positive_int, metavar="N", help="the window that a Mistral's GGUF file lacks")


def config_overrides(args: argparse.Namespace) -> dict[str, Any]:
    return {"sliding_window": args.sliding_window} if args.sliding_window else {}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    group = parser.add_argument_group("model")
    group.add_argument("--attn", choices=IMPLEMENTATIONS, help="default: the fastest backend that works")
    group.add_argument("--dtype", choices=("auto", "float32", "bfloat16", "float16"), help="default: the checkpoint's")
    group.add_argument("--device", default="auto", help="cpu, cuda, cuda:1, mps... (default: a GPU if there is one)")
    group.add_argument("--quantize", choices=quantizing.CHOICES, help="quantise the weights while they load")
    group.add_argument("--tokenizer", metavar="NAME", help="a hub id, a folder or a GGUF file (default: MODEL)")


def is_split() -> bool:
    """Whether torchrun started several copies of this command."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def is_leader() -> bool:
    """Whether this copy of the command is the one that reads and writes."""
    return not is_split() or os.environ["RANK"] == "0"


def from_leader(args: argparse.Namespace, read: Callable[[], Value]) -> Value:
    """What `read` gives in the leader, which alone calls it."""
    if not is_split():
        return read()
    from ..modeling_common.parallel.connection import connect

    return connect(args.device).first_object(read() if is_leader() else None)


def load_tokenizer(args: argparse.Namespace) -> AutoTokenizer:
    return AutoTokenizer.from_pretrained(args.tokenizer or args.model)


def load_model(args: argparse.Namespace) -> CausalLM:
    options = {"attn_implementation": args.attn, "dtype": args.dtype, "device": args.device, "quantize": args.quantize}
    tp_plan = "auto" if is_split() else None
    return AutoModelForCausalLM.from_pretrained(args.model, tp_plan=tp_plan, **options, **config_overrides(args))


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "decoding",
        "The checkpoint's generation_config.json fills in what is not given.\n"
        "--temperature, --top-k, --top-p and --min-p each turn sampling on.",
    )
    add = group.add_argument
    add("--max-new-tokens", type=positive_int, default=512, metavar="N", help="longest answer (default: %(default)s)")
    add("--temperature", type=float, metavar="T", help="higher is more varied; 0 decodes greedily")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens; 0 for all")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens whose probabilities add up to P")
    add("--min-p", type=float, metavar="P", help="drop tokens less than P times as likely as the likeliest")
    add("--repetition-penalty", type=float, metavar="R", help="above 1 discourages tokens that were already used")
    add("--seed", type=int, metavar="N", help="make sampling repeatable")
    add("--stop", action="append", dest="stop_strings", metavar="TEXT", help="end an answer at TEXT; may be repeated")


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    """The decoding flags that were given, as keywords for `generate`."""
    names = ["max_new_tokens", "repetition_penalty", "seed", "stop_strings", *SAMPLING_FLAGS]
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    if any(name in options for name in SAMPLING_FLAGS):
        options["do_sample"] = args.temperature != 0
    Settings(**options)  # refuses a bad value before the weights load
    return options


def context_length(args: argparse.Namespace) -> int:
    """How many tokens the model can hold, known before its weights are fetched."""
    return AutoConfig.from_pretrained(args.model).max_position_embeddings
