"""Compiles the Triton kernels of each family's published shapes for each architecture, with no GPU.

It uses whichever Triton comes first on the import path, and fails where `fa-models doctor --compile-for` does.
"""

import itertools
import json
import os
import runpy
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from fa_models.modeling_common.kernels.gpu.blocks import FORMATS
from fa_models.modeling_common.kernels.gpu.card import ARCHITECTURES
from fa_models.scripts.main import main as fa_models

CONFIGS = runpy.run_path(str(Path(__file__).parents[1] / "tests/published.py"))["CONFIGS"]
# Heads of 64, 128, 96 and 256, and the shapes that benchmarks/gpu.py times.
MODELS = ("Llama-3.2-1B", "Mistral-7B-v0.1", "Phi-3.5-mini", "gemma-2-2b", "Llama-3.1-8B", "gemma-2-9b")


def check(model: str, *options: str) -> tuple[int, str]:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()) as report:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[model]))
        return fa_models(["doctor", folder, *options]), report.getvalue()


def main() -> int:
    checks = [(model, "--compile-for", architecture) for model in MODELS for architecture in ARCHITECTURES]
    # Each format takes its turn with a model and an architecture, since all the pairs would take half an hour.
    turns = zip(FORMATS, itertools.cycle(MODELS), itertools.cycle(reversed(ARCHITECTURES)))
    checks += [(model, "--compile-for", architecture, "--quantize", name) for name, model, architecture in turns]
    failures = 0
    with ProcessPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for arguments, result in [(arguments, pool.submit(check, *arguments)) for arguments in checks]:
            status, report = result.result()
            print(*arguments, f"FAILS\n{report}" if status else "fits", flush=True)
            failures += status
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
