"""Show versions, devices, and which attention kernel each family gets and why.

With CONFIG it checks that model, and on a GPU also the Triton kernels of its steps. It reads no weights.
With --compile-for it needs no GPU: it compiles those kernels, and lists their registers, spills and shared memory.
The exit status is 1 if a kernel fails its probe, spills in a decode step, or needs more shared memory than there is.
"""

import argparse

from . import choices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="a hub id, a folder, a config.json or a GGUF file")
    parser.add_argument("--compile-for", nargs="+", choices=choices.ARCHITECTURES, metavar="ARCH", help="%(choices)s")
    parser.add_argument(
        "--quantize", choices=choices.WEIGHT_FORMATS, help="check CONFIG's kernels for weights in this format"
    )
    parser.add_argument(
        "--dtype",
        choices=choices.DTYPES,
        default="bfloat16",
        help="the dtype to check for (default: %(default)s)",
    )
