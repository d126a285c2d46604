"""Measure speed and memory, beside transformers and llama.cpp if they are installed.

  fa-models bench HuggingFaceTB/SmolLM2-135M-Instruct --json results.json
  fa-models bench path/to/model-Q4_K_M.gguf
  fa-models bench path/to/config.json --workloads 1x512 --engines fa_models:sdpa llama.cpp

Each engine decodes greedily from the same random prompts, on the same weights, precision and threads, in a process of
its own. They take turns, and a peer's slower settings drop out after two runs. Keep the machine otherwise idle.
llama.cpp reads a GGUF file as it is. transformers would expand one, and is left out.

An engine's name stands for its usual settings. ENGINE:SETTING picks one:
  fa_models      flash_attention_2, sdpa or eager, each also with +compile
  transformers   dynamic, static or compiled
  llama.cpp      (flash|plain)-(f32|f16|bf16)-N: its attention, its cache's type and its micro-batch
"""

import argparse
import re
from importlib.util import find_spec

from . import choices
from .shared import positive_int, user_path

BACKENDS = ("flash_attention_2", "sdpa", "eager")
SETTING_PATTERNS = {
    "fa_models": rf"({'|'.join(BACKENDS)})(\+compile)?",
    "llama.cpp": r"(flash|plain)-(f32|f16|bf16)-[1-9]\d*",
    "transformers": r"dynamic|static|compiled",
}
REQUIRED_MODULES = {"fa_models": (), "llama.cpp": ("llama_cpp", "gguf"), "transformers": ("transformers",)}


def engine_argument(text: str) -> str:
    engine, _, setting = text.partition(":")
    if engine not in SETTING_PATTERNS:
        raise argparse.ArgumentTypeError(f"{engine!r} is not one of {', '.join(SETTING_PATTERNS)}")
    if setting and not re.fullmatch(SETTING_PATTERNS[engine], setting):
        raise argparse.ArgumentTypeError(f"{engine} has no setting {setting!r}")
    if missing := missing_modules(engine):
        raise argparse.ArgumentTypeError(f"{engine} needs {missing}, from the `bench` extra")
    return text


def missing_modules(engine: str) -> str:
    return " and ".join(module for module in REQUIRED_MODULES[engine] if find_spec(module) is None)


def workload_argument(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"expected BATCHxPROMPT, such as 8x128, not {text!r}")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a hub id, a checkpoint folder, a GGUF file, or a config file to fill with random weights",
    )
    add("--random-weights", action="store_true", help="take only the config from a hub id or folder")
    add("--dtype", choices=choices.DTYPES, help="default: the checkpoint's")
    add("--quantize", choices=choices.QUANTIZE, help="quantise the weights first, which leaves the other engines out")
    add("--device", help="cpu, cuda, cuda:1... (default: a CUDA device if there is one, else cpu)")
    add("--threads", type=positive_int, metavar="N", help="default: torch's choice, one for each core")
    add("--engines", nargs="+", type=engine_argument, metavar="ENGINE", help="default: all that are installed")
    add(
        "--workloads",
        nargs="+",
        type=workload_argument,
        default=[(1, 512), (1, 4096), (8, 128)],
        metavar="BATCHxPROMPT",
        help="default: 1x512 1x4096 8x128",
    )
    add("--new-tokens", type=positive_int, default=64, metavar="N", help="for each row (default: %(default)s)")
    add("--repeats", type=positive_int, default=5, metavar="N", help="runs of each setting (default: %(default)s)")
    add(
        "--budget",
        type=positive_int,
        default=30,
        metavar="SECONDS",
        help="stop repeating a setting on a workload once its runs have taken this long (default: %(default)s)",
    )
    add("--json", type=user_path, metavar="FILE", help="also write the results, with every sample, to FILE")
