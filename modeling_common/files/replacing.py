"""Replaces several files of a folder in one step, so that a kill at any point leaves all the old or all the new.

    .saving/new/      the new files, written first
    .saving/old/      hard links to the files that they replace
    .saving/current   a link to old/, and then to new/

Each name in the folder becomes a link through `current`, which changes nothing for a reader. Turning `current` is the
one step. Then the files take their links' places. A link to no file stands for a file that isn't there.

A file system without links commits by renaming new/ to ready/. Whoever finds ready/ finishes moving its files.
"""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .ownership import locked, scratch_folder

STAGING = ".saving"


@contextmanager
def replacing(folder: Path, stale: Sequence[str] = ()) -> Iterator[Path]:
    """Gives a folder to write files into. They go into `folder` together, and those that match `stale` leave it."""
    folder.mkdir(parents=True, exist_ok=True)

    def settle() -> None:
        with locked(folder):
            _settle(folder)

    with naming_errors(folder), scratch_folder(folder / STAGING, settle) as staging:
        (new := staging / "new").mkdir()
        yield new
        names = _names_in(new)
        for name in names:
            flush_to_disk(new / name)
            (folder / name).parent.mkdir(exist_ok=True)
        with locked(folder):
            leaving = {path.relative_to(folder).as_posix() for glob in stale for path in folder.glob(glob)} - names
            if _link_old_files(folder, names | leaving):
                for name in sorted(names | leaving):
                    _link(folder / name, _through_current(folder, name), staging)
                _link(staging / "current", "new", staging)
            else:
                (staging / "leaving.json").write_text(json.dumps(sorted(leaving)))
                new.rename(staging / "ready")
            _settle(folder)


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Nothing is replaced in `folder` during this block. It has no need to write, unless it finds ready/."""
    while True:
        with locked(folder, shared=True):
            if not os.path.exists(folder / STAGING / "ready"):
                yield
                return
        with locked(folder):
            _settle(folder)


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """A write that fails, as on a full disk, doesn't say to what."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = os.fspath(path)
        raise


def flush_to_disk(path: Path) -> None:
    """Before a file takes another's name. Some file systems find out only now that they are full."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _link_old_files(folder: Path, names: set[str]) -> bool:
    """Whether the file system could do it."""
    staging = folder / STAGING
    try:
        for name in names:
            path, kept = folder / name, staging / "old" / name
            kept.parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink():  # as in the hub's cache
                kept.symlink_to(path.resolve())
            elif path.exists():
                os.link(path, kept)
        _link(staging / "current", "old", staging)
    except OSError:
        return False
    return os.name == "posix"  # Windows can't turn a link to a folder in one step


def _settle(folder: Path) -> None:
    """Leaves plain files in `folder`: the old ones before the commit, and the new ones after. It can be repeated."""
    staging = folder / STAGING
    if (ready := staging / "ready").exists():
        for name in json.loads((staging / "leaving.json").read_text()):
            (folder / name).unlink(missing_ok=True)
        for name in _names_in(ready):
            os.replace(ready / name, folder / name)
        shutil.rmtree(ready)
    for name in _names_in(staging / "old") | _names_in(staging / "new"):
        path = folder / name
        if path.is_symlink() and os.readlink(path) == _through_current(folder, name):  # not since overwritten
            if path.exists():
                os.replace(staging / "current" / name, path)
            else:
                path.unlink()


def _names_in(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}


def _through_current(folder: Path, name: str) -> str:
    return os.path.relpath(folder.resolve() / STAGING / "current" / name, (folder / name).parent.resolve())


def _link(path: Path, target: str, staging: Path) -> None:
    os.symlink(target, staging / "link")
    os.replace(staging / "link", path)
