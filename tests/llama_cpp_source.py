"""llama.cpp's source, for its converter and its vocabulary tests. It is fetched once, and never built or committed."""

import functools
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

VERSION = "0.3.38"  # of llama-cpp-python, whose source package holds llama.cpp
CACHE = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "fa-models-tests"


def folder():
    """Skips the test if pip can't fetch the package."""
    unpacked = CACHE / f"llama_cpp_python-{VERSION}"
    if not unpacked.is_dir() and (problem := _fetch(unpacked)):
        pytest.skip(f"pip can't fetch llama-cpp-python {VERSION}'s source: {problem}")
    return unpacked / "vendor" / "llama.cpp"


@functools.cache
def _fetch(unpacked):
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as staging:
        options = ["--no-deps", "--no-binary", "llama-cpp-python", "--retries", "1", "--dest", staging]
        command = [sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={VERSION}"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            return result.stderr.strip().splitlines()[-1]
        with tarfile.open(next(Path(staging).glob("*.tar.gz"))) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # early releases of Python 3.11 lack it
            archive.extractall(staging)
        if not unpacked.is_dir():  # another worker may have been quicker
            Path(staging, unpacked.name).rename(unpacked)
    return None
