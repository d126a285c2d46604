"""Checks this checkout on a GPU, offline and in under eight minutes, and writes one report to send back.

It installs and builds nothing: it uses this interpreter's packages, and the GPU tests don't need the CPU kernels.
Arguments after the report's path go to pytest.
"""

import contextlib
import importlib.metadata
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
MOST_TELLING = ("kernels", "backends", "models", "step", "engine", "generation")  # folders of tests/, in this order
MOST_WORKERS = 8  # each holds a CUDA context of its own
GRACE_SECONDS = 12  # for an interrupted part to say how far it came
PACKAGES = ("torch", "triton", "flash-attn", "numpy", "transformers", "peft", "torchao", "pytest", "pytest-xdist")


class Part(NamedTuple):
    name: str
    seconds: float
    arguments: list[str]  # for the interpreter


def parts(pytest_arguments: list[str]) -> list[Part]:
    """Their limits and grace periods add up to less than eight minutes."""
    first = [f"tests/{name}" for name in MOST_TELLING]
    found = sorted({f"tests/{path.relative_to(ROOT / 'tests').parts[0]}" for path in ROOT.glob("tests/**/test_*.py")})
    tests = [*first, *(path for path in found if path not in first)]
    options = ["-m", "gpu and not slow", "--tb=short", "-rfEs", "--durations=10", "--disable-warnings"]
    options += ["--continue-on-collection-errors"]
    if importlib.util.find_spec("xdist"):  # small batches keep the workers close to the order above
        options += ["-n", "logical", f"--maxprocesses={MOST_WORKERS}", "--maxschedchunk=4"]
    return [
        Part("doctor", 60, ["-m", "fa_models", "doctor"]),
        Part("tests", 260, ["-m", "pytest", *tests, *options, *pytest_arguments]),
        Part("benchmark", 120, ["benchmarks/gpu.py", "--quick"]),
    ]


def link_package(folder: Path) -> None:
    """Lays the checkout out as it installs, so that `folder` can go on the import path."""
    (folder / "fa_models").mkdir()
    for path in (*ROOT.glob("models/*.py"), ROOT / "modeling_common", ROOT / "scripts"):
        (folder / "fa_models" / path.name).symlink_to(path)


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "is not installed"


def run(part: Part, report: Path, variables: dict[str, str]) -> str:
    """Appends the part's output to the report as it comes, and returns how the part ended."""
    with report.open("a") as output:
        print(f"\n==== {part.name}: python {' '.join(part.arguments)}\n", file=output, flush=True)
        command = [sys.executable, "-u", *part.arguments]
        process = subprocess.Popen(
            command, cwd=ROOT, env=os.environ | variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        status = process.wait(part.seconds)
        return f"failed with status {status}" if status else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # like Ctrl-C, after which pytest prints the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # no worker may keep the GPU busy during the next part
        process.wait()


def check(report: Path, chosen: list[Part]) -> bool:
    """Runs every part, whatever became of the one before it. Returns whether all of them passed."""
    versions = [f"Python {sys.version.split()[0]}", *(f"{name} {version_of(name)}" for name in PACKAGES)]
    report.write_text("\n".join(["==== versions\n", *versions, ""]))
    outcomes, summary = [], []
    with tempfile.TemporaryDirectory() as folder:
        link_package(Path(folder))
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        for part in chosen:
            start = time.monotonic()
            outcomes.append(run(part, report, {"PYTHONPATH": path, "REQUIRE_GPU": "1", "HF_HUB_OFFLINE": "1"}))
            summary.append(f"{part.name}: {outcomes[-1]}, after {time.monotonic() - start:.0f} s")
            print(summary[-1], flush=True)
    with report.open("a") as output:
        print("\n==== summary\n", *summary, sep="\n", file=output)
    print(f"The report is in {report}")
    return set(outcomes) == {"passed"}


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would the parts
    sys.exit(0 if check(Path(sys.argv[1]), parts(sys.argv[2:])) else 1)
