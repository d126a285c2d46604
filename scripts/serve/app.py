"""The HTTP side: routes, the key, bodies, streams and errors."""

import asyncio
import hashlib
import hmac
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from . import limits
from .choice import Choice, Delta
from .errors import ApiError
from .protocol import ChatBody, CompletionBody, Kind, parse
from .replies import ChatReply, CompletionReply, Reply
from .service import Service
from .worker import Job, Worker


def make_app(service: Service, worker: Worker, key: str | None) -> FastAPI:
    app, routes = FastAPI(openapi_url=None), Routes(service, worker, key)
    app.add_api_route("/health", routes.health)
    app.add_api_route("/v1/models", routes.models)
    app.add_api_route("/v1/models/{name:path}", routes.model)
    app.add_api_route("/v1/chat/completions", routes.chat, methods=["POST"])
    app.add_api_route("/v1/completions", routes.completion, methods=["POST"])
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


class Routes:
    def __init__(self, service: Service, worker: Worker, key: str | None) -> None:
        self._service, self._worker, self._key = service, worker, key and _digest(key)
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop itself doesn't keep a task alive

    async def health(self) -> Response:
        return _json({"status": "ok", "answers": self._worker.load})

    async def models(self, request: Request) -> Response:
        self._require_key(request)
        return _json({"object": "list", "data": [self._describe_model()]})

    async def model(self, request: Request, name: str) -> Response:
        self._require_key(request)
        self._service.require_name(name)
        return _json(self._describe_model())

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody, self._service.chat, ChatReply)

    async def completion(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody, self._service.completion, CompletionReply)

    async def _answer(
        self, request: Request, kind: type[Kind], choices_for: Callable[[Kind], list[Choice]], shape: type[Reply]
    ) -> Response:
        self._require_key(request)
        body = parse(kind, await self._read(request))
        job = self._worker.submit(await asyncio.to_thread(choices_for, body))  # tokenising may take a while
        self._watchers.add(watcher := asyncio.create_task(self._release_when_done(request, job)))
        watcher.add_done_callback(self._watchers.remove)
        await job.next_update()
        reply = shape(self._service.name, job.choices, body.n)
        if body.stream:
            events = _events(job, reply, body.stream_options.include_usage)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        answers = [Delta(choice.index) for choice in job.choices]
        async for delta in job:
            answers[delta.index].extend(delta)
        return _json(reply.whole(answers))

    async def _release_when_done(self, request: Request, job: Job) -> None:
        """The message comes when the client leaves, or else when the response is complete."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._worker.release(job)

    async def _read(self, request: Request) -> bytes:
        # A browser lets any web page post other types to this machine without asking the server first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "The request needs the header Content-Type: application/json.")
        content, most = bytearray(), limits.body_bytes(self._service.context)
        async for piece in request.stream():
            content += piece
            if len(content) > most:
                raise ApiError(413, f"The body may have at most {most} bytes.")
        return bytes(content)

    def _require_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self._key and not (hmac.compare_digest(_digest(given), self._key) and scheme.lower() == "bearer"):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def _describe_model(self) -> dict[str, Any]:
        service = self._service
        described = {"id": service.name, "object": "model", "created": service.created, "owned_by": "fa-models"}
        return described | {"max_model_len": service.context}


async def _events(job: Job, reply: Reply, with_usage: bool) -> AsyncIterator[str]:
    def event(value: dict[str, Any]) -> str:
        return f"data: {json.dumps({'usage': None} | value if with_usage else value)}\n\n"

    try:
        for chunk in reply.opening_chunks():
            yield event(chunk)
        async for delta in job:
            yield event(reply.chunk(delta))
        if with_usage:
            yield event(reply.usage_chunk())
    except ApiError as error:  # the status has been sent already
        yield event(error.body())
    yield "data: [DONE]\n\n"


def _digest(key: str) -> bytes:
    """Digests are equally long, so comparing them doesn't give the key's length away."""
    return hashlib.sha256(key.encode()).digest()


def _json(value: dict[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}.")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "The client has closed the connection.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"The server failed with {type(error).__name__}.")
    return _json(error.body(), error.status)
