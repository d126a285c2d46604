"""Who is using a cache."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol


class Owner(Protocol):
    """A `generate` whose steps don't keep the cache's record of columns."""

    fed_columns: int

    def publish(self) -> None:
        """Brings that record up to date."""


class Claim:
    """Keeps a cache for one `generate` at a time. A copy of the cache starts unclaimed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: int | None = None
        self.owner: Owner | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise self._refusal()
        try:
            self._thread = threading.get_ident()
            yield
        finally:
            self._thread = self.owner = None
            self._lock.release()

    def before_copying(self) -> None:
        if self.owner is not None and self._thread == threading.get_ident():
            self.owner.publish()

    def before_writing(self) -> None:
        if self.owner is not None or self._thread not in (None, threading.get_ident()):
            raise self._refusal()

    def _refusal(self) -> RuntimeError:
        if self._thread == threading.get_ident():
            return RuntimeError("generate is using this cache, so its callbacks can't change it. Give them a copy.")
        return RuntimeError("Another thread's generate is using this cache. Give each thread its own.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Claim, ()
