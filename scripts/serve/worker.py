"""Steps the engine in one thread, for requests that live in another's event loop. It never waits for a client."""

import asyncio
import logging
import math
import queue
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from ...modeling_common.engine.engine import Engine
from ...modeling_common.engine.request import Request
from . import limits
from .choice import Choice, Delta
from .errors import ApiError

Update = list[Delta] | ApiError | None  # None follows the last


class Job:
    """The choices of one HTTP request."""

    def __init__(self, choices: list[Choice]) -> None:
        self.choices, self.requests = choices, list[Request]()
        self.loop, self.updates = asyncio.get_running_loop(), asyncio.Queue[Update]()

    @property
    def unfinished(self) -> int:
        return sum(not choice.is_finished for choice in self.choices)

    async def next_update(self) -> list[Delta] | None:
        if isinstance(update := await self.updates.get(), ApiError):
            raise update
        return update

    async def __aiter__(self) -> AsyncIterator[Delta]:
        while (deltas := await self.next_update()) is not None:
            for delta in deltas:
                yield delta


class Worker:
    """`submit` and `release` belong to the event loop. The engine is touched only by the thread that calls `run`."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.deadline = engine, math.inf  # on the monotonic clock; answers that run past it are ended
        self._commands = queue.SimpleQueue[Callable[[], None] | None]()
        self._jobs: set[Job] = set()  # the event loop's: all that are not released yet
        self._running: dict[Request, tuple[Job, Choice]] = {}  # the engine's, whether or not they have a slot
        self._outbox: list[tuple[Job, Update]] = []

    @property
    def load(self) -> int:
        """How many answers are running or waiting."""
        return sum(job.unfinished for job in self._jobs)

    def submit(self, choices: list[Choice]) -> Job:
        """The job's first update is empty, and says that the engine has taken it."""
        if self.load + len(choices) > self.engine.max_sequences + limits.WAITING_ANSWERS:
            message = f"The queue of {limits.WAITING_ANSWERS} answers is full. Try again later."
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._jobs.add(job := Job(choices))
        self._commands.put(lambda: self._start(job))
        return job

    def release(self, job: Job) -> None:
        """Its client has gone, with or without the answer."""
        self._jobs.remove(job)
        if job.unfinished:
            self._commands.put(lambda: self._cancel(job))
            job.updates.put_nowait(ApiError(499, "The client has closed the connection."))

    def quit(self) -> None:
        self._commands.put(None)

    def run(self) -> None:
        while True:
            while not (self._running and self._commands.empty()):
                if (command := self._commands.get()) is None:
                    return
                command()
                self._send()
            if time.monotonic() < self.deadline:
                self._step()
            else:
                self._fail_all(ApiError(503, "The server is shutting down."))
            self._send()

    def _start(self, job: Job) -> None:
        try:
            for choice in job.choices:
                job.requests.append(self.engine.add(choice.prompt.ids, **choice.settings))
                self._running[job.requests[-1]] = job, choice
            self._outbox.append((job, []))
        except Exception as error:
            self._fail(job, _for_client(error))

    def _step(self) -> None:
        try:
            served = self.engine.step()
        except Exception as error:  # such as a lack of memory. The next requests may fare better
            self._fail_all(_for_client(error))
            return
        for request in served:
            if request in self._running:  # another choice of its job may have failed
                job, choice = self._running[request]
                try:
                    self._deliver(request, job, choice)
                except Exception as error:
                    self._fail(job, _for_client(error))

    def _deliver(self, request: Request, job: Job, choice: Choice) -> None:
        if request.error is not None:
            raise request.error
        delta = choice.advance(request)
        if delta.text or delta.scored or delta.finish_reason:
            self._outbox.append((job, [delta]))
        if choice.is_finished:
            self.engine.cancel(request)  # if a stop string finished it
            del self._running[request]
            if not job.unfinished:
                self._outbox.append((job, None))

    def _cancel(self, job: Job) -> None:
        for request in job.requests:
            self.engine.cancel(request)
            self._running.pop(request, None)

    def _fail(self, job: Job, error: ApiError) -> None:
        self._cancel(job)
        self._outbox.append((job, error))

    def _fail_all(self, error: ApiError) -> None:
        for job in {job for job, _ in self._running.values()}:
            self._fail(job, error)

    def _send(self) -> None:
        """Wakes the event loop once for all the updates of a step."""
        updates, self._outbox = self._outbox, []

        def receive() -> None:
            for job, update in updates:
                job.updates.put_nowait(update)

        if updates:
            with suppress(RuntimeError):  # the loop has closed, and `quit` follows
                updates[0][0].loop.call_soon_threadsafe(receive)


def _for_client(error: Exception) -> ApiError:
    if isinstance(error, ValueError):  # the library's word for bad input
        return ApiError(400, str(error))
    logging.getLogger("uvicorn.error").error("An answer failed.", exc_info=error)
    return ApiError(500, f"The answer failed with {type(error).__name__}: {error}")
