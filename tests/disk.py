"""A disk that fills up, for native code too."""

import contextlib
import errno
import os

import pytest

TOO_LARGE = os.strerror(errno.EFBIG)


@contextlib.contextmanager
def disk_full_after(size):
    """The system refuses to let any file grow past `size` bytes, with TOO_LARGE as its reason."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
