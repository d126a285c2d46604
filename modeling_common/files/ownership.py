"""Locks on files and folders. The system drops one when its process dies, so none is ever left behind."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Gives False if `path` was removed or replaced before the lock came. Without `wait`, raises BlockingIOError.

    Windows and some network file systems have no such locks, and there nothing is locked.
    """
    with ExitStack() as stack:
        is_there = True
        if sys.platform != "win32":
            import fcntl

            try:
                descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # closing isn't enough after a fork
                is_there = os.path.samestat(os.fstat(descriptor), path.stat())
            except BlockingIOError:
                raise
            except OSError as error:
                is_there = not isinstance(error, FileNotFoundError | IsADirectoryError)
        yield is_there


@contextmanager
def scratch_folder(path: Path, salvage: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """An empty folder with one owner at a time. It is removed afterwards, or by the next owner if this one is killed.

    Either way `salvage` is called first.
    """
    while True:
        with suppress(FileExistsError):
            path.mkdir()
        if path.is_symlink() or path.is_file():
            raise FileExistsError(f"{path} is in the way of a temporary folder. Remove it.")
        with locked(path) as is_there:
            if is_there:
                try:
                    if not any(path.iterdir()):
                        yield path
                        return
                finally:
                    salvage()
                    shutil.rmtree(path)
