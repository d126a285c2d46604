"""Show versions, devices, and which attention kernel each family gets and why.

It downloads nothing. The exit status is 1 if a kernel fails its comparison with eager attention.
"""

import argparse
import importlib.metadata
import platform
import warnings
from collections.abc import Iterator

import torch

from ..auto import FAMILIES
from ..modeling_common.backends import selection
from ..modeling_common.backends.interface import Needs
from ..modeling_common.checkpoint.loading import skeleton
from ..modeling_common.kernels.cpu import library

PACKAGES = ("fa-models", "torch", "flash-attn", "safetensors", "tokenizers", "huggingface_hub")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="bfloat16",
        help="the dtype to check for (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in PACKAGES:
        print(package, _version(package))
    if not torch.cuda.is_available():
        reason = f"torch is built for CUDA {torch.version.cuda}, but finds no GPU"
        print("No CUDA device:", reason if torch.version.cuda else "this build of torch has no CUDA")

    any_is_wrong = False
    for device, description in _devices():
        print(f"\n{device}: {description}")
        for family in FAMILIES:
            model = skeleton(family, family.config_class())  # a config's defaults are those of a released model
            needs = model.attention_needs(device, getattr(torch, args.dtype))
            any_is_wrong |= _report(family.config_class.model_type, needs)
    return int(any_is_wrong)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "is not installed"


def _devices() -> Iterator[tuple[torch.device, str]]:
    kernels = f"native kernels for {library.instruction_set()}" if library.AVAILABLE else "no native kernels"
    yield torch.device("cpu"), f"{kernels}, threads: {torch.get_num_threads()}"
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        details = f"{gpu.total_memory / 2**30:.0f} GiB, compute capability {gpu.major}.{gpu.minor}"
        yield torch.device("cuda", index), f"{gpu.name}, {details}, CUDA {torch.version.cuda}"
    if torch.backends.mps.is_available():
        yield torch.device("mps"), "Apple GPU, which has no flash kernel"


def _report(family: str, needs: Needs) -> bool:
    """Prints the default kernel and the verdict on each flash kernel. Returns whether one failed its probe."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the verdicts say the same
        chosen = selection.choose_backend(None, needs)
    traits = [str(needs.dtype).removeprefix("torch."), f"head size {needs.head_dim}"]
    traits += [f"window {window}" for window in needs.windows if window]
    traits += [f"soft-cap {needs.softcap:g}"] if needs.softcap else []
    print(f"  {family} ({', '.join(traits)}): {chosen.name}")

    verdicts = list(selection.judge_flash_kernels(needs))
    for verdict in verdicts:
        if verdict.problem:
            print(f"    not {verdict.backend.name}: {verdict.problem}")
        elif verdict.backend.is_probed:
            print("    its probe agrees with eager")
    return any(verdict.is_wrong for verdict in verdicts)
