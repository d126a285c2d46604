"""Who is using a cache."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Claim:
    """Keeps a cache for one `generate` at a time. A copy of the cache starts unclaimed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: int | None = None
        # Set while `generate` steps past the record of columns: it brings that record up to date.
        self.publish: Callable[[], None] | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise self._refusal()
        try:
            self._thread = threading.get_ident()
            yield
        finally:
            self._thread = self.publish = None
            self._lock.release()

    def before_reading(self) -> None:
        if self.publish is not None and self._thread == threading.get_ident():
            self.publish()

    def before_writing(self) -> None:
        if self.publish is not None or self._thread not in (None, threading.get_ident()):
            raise self._refusal()

    def _refusal(self) -> RuntimeError:
        if self._thread == threading.get_ident():
            return RuntimeError("generate is using this cache, so its callbacks can't change it. Give them a copy.")
        return RuntimeError("Another thread's generate is using this cache. Give each thread its own.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Claim, ()
