"""The routes."""

import asyncio
import contextlib
import functools
import json
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.runtime.runtime import Runtime
from treadle.server.config import TEXTS_A_PLACE, Config
from treadle.server.dialects.bodies import Body
from treadle.server.dialects.chat import Chat, ChatReply
from treadle.server.dialects.completions import Completion, CompletionReply
from treadle.server.dialects.embeddings import Embeddings, Pool, Rerank
from treadle.server.dialects.fields import parse
from treadle.server.dialects.messages import Messages, MessagesPrompt, MessagesReply
from treadle.server.dialects.replies import G, Reply, Usage
from treadle.server.dialects.responses import Responses, ResponsesReply
from treadle.server.dialects.tokens import Detokenize, Tokenize
from treadle.server.errors import CLIENT_LEFT, ApiError
from treadle.server.gate import Gate
from treadle.server.intake import Intake
from treadle.server.jobs import Job, Jobs
from treadle.server.metrics import Metrics
from treadle.text.tokenizer import special_tokens
from treadle_common.errors import UserError

_log = logging.getLogger("treadle")

A = TypeVar("A")
B = TypeVar("B", bound=Body)
T = TypeVar("T")

_LARGE_BYTES = 256 << 10
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


class Api:
    def __init__(self, runtime: Runtime, jobs: Jobs, metrics: Metrics, config: Config) -> None:
        self._prompts, self._loop, self._intake = runtime.prompts, runtime.loop, Intake(runtime)
        self._jobs, self._metrics, self._config = jobs, metrics, config
        self._runtime, self._queued = runtime, 0
        # A large schema or body takes seconds, and other requests must not wait behind it.
        self._compilers, self._large = ThreadPoolExecutor(2, "schema"), ThreadPoolExecutor(1, "large")
        self._special_tokens = {
            name: text for name, text in special_tokens(runtime.source.folder).items() if isinstance(text, str)
        }
        self._card = {
            "id": config.names[0],
            "object": "model",
            "created": int(time.time()),
            "owned_by": "treadle",
            "max_model_len": runtime.prompts.context,
        }

    def app(self) -> ASGIApp:
        def generating(path: str, kind: type[G], reply_kind: type[Reply[G]]) -> Route:
            return Route(path, _Endpoint(functools.partial(self._generate, kind, reply_kind)), methods=["POST"])

        routes = [
            generating("/v1/completions", Completion, CompletionReply),
            generating("/v1/chat/completions", Chat, ChatReply),
            generating("/v1/responses", Responses, ResponsesReply),
            generating("/v1/messages", Messages, MessagesReply),
            Route("/v1/embeddings", _Endpoint(functools.partial(self._pool, Embeddings)), methods=["POST"]),
            Route("/v1/rerank", _Endpoint(functools.partial(self._pool, Rerank)), methods=["POST"]),
            Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/tokenize", self._tokenize, methods=["POST"]),
            Route("/detokenize", self._detokenize, methods=["POST"]),
            Route("/tokenizer_info", self._tokenizer_info),
            Route("/health", self._health),
            Route("/metrics", self._report),
        ]
        handlers = dict.fromkeys([ApiError, UserError, HTTPException, ClientDisconnect, Exception], _refuse)
        app = Starlette(routes=routes, exception_handlers=handlers)
        return Gate(app, {route.path for route in routes}, self._config, self._metrics)

    async def _generate(self, kind: type[G], reply_kind: type[Reply[G]], request: Request, send: Send) -> None:
        arrival, scope = time.monotonic(), request.scope
        body = await self._body(request, kind)
        self._runtime.check_generates()
        with self._places(body.choice_count()):
            requests = await self._off_loop(request, self._intake.requests, body, bool(body.constraints()))
            job, usage = Job(requests, body.stream, arrival), Usage(requests[:: body.n])
            self._metrics.prompt_tokens.inc(usage.prompt)
            scope["notes"] += [usage, job]
            reply = reply_kind(
                scope["request_id"], self._card_of(body.model)["id"], body, usage, self._prompts.tokenizer
            )
            with self._jobs.running(job), _watching(request.receive, job):
                if body.stream:
                    await _stream(job, reply, send)
                    return
                pieces = await job.take()
            if job.error:
                response = job.error.response(scope["path"])
            else:
                response = Response(await asyncio.to_thread(reply.whole, pieces), media_type="application/json")
            await response(scope, request.receive, send)

    async def _pool(self, kind: type[Pool], request: Request, send: Send) -> None:
        arrival, scope = time.monotonic(), request.scope
        body = await self._body(request, kind)
        with self._places(min(-(-body.text_count() // TEXTS_A_PLACE), self._config.max_queue)):
            requests = await self._off_loop(request, body.requests, self._runtime.embedder)
            job = Job(requests, False, arrival)
            self._metrics.prompt_tokens.inc(sum(len(each.token_ids) for each in requests))
            scope["notes"] += [job]
            with self._jobs.running(job), _watching(request.receive, job):
                await job.take()
            if job.error:
                response = job.error.response(scope["path"])
            else:
                reply = await asyncio.to_thread(body.reply, scope["request_id"], self._config.names[0], requests)
                response = Response(reply, media_type="application/json")
            await response(scope, request.receive, send)

    @contextlib.contextmanager
    def _places(self, count: int) -> Iterator[None]:
        """Held until the reply is sent, so that the limit bounds memory even if clients do not read."""
        limit = self._config.max_queue
        if count > limit:
            raise ApiError(f"the request asks for {count} answers, and the queue holds {limit}; split it", "n")
        if self._queued + count > limit:
            raise ApiError(f"the queue of {limit} answers is full; try again later", code="queue_full", status=429)
        self._queued += count
        try:
            yield
        finally:
            self._queued -= count

    async def _body(self, request: Request, kind: type[B]) -> B:
        limit, raw = self._config.max_body_bytes, bytearray()
        too_large = f"the body is larger than the limit of {limit} bytes"
        if int(request.headers.get("content-length", 0)) > limit:
            raise ApiError(too_large, status=413)
        async for chunk in request.stream():
            raw += chunk
            if len(raw) > limit:
                raise ApiError(too_large, status=413)
        if self._config.log_requests:
            _log.info("%s %s %r", request.scope["request_id"], request.scope["path"], raw.decode(errors="replace"))
        request.state.is_large = len(raw) > _LARGE_BYTES
        body = await self._off_loop(request, functools.partial(parse, kind), raw)
        if body.model:
            self._check_name(body.model)
        return body

    async def _off_loop(self, request: Request, work: Callable[[A], T], given: A, has_grammar: bool = False) -> T:
        threads = self._large if request.state.is_large else self._compilers if has_grammar else None
        return await asyncio.get_running_loop().run_in_executor(threads, work, given)

    def _check_name(self, name: str) -> None:
        if name not in self._config.names:
            offered = " and ".join(map(repr, [self._config.names[0], *filter(None, self._prompts.adapters)]))
            problem = f"this server has the model {offered}, not {name!r}"
            raise ApiError(problem, "model", "model_not_found", status=404)

    async def _models(self, request: Request) -> Response:
        return _json(
            {"object": "list", "data": [self._card, *map(self._card_of, filter(None, self._prompts.adapters))]}
        )

    async def _model(self, request: Request) -> Response:
        self._check_name(request.path_params["name"])
        return _json(self._card_of(request.path_params["name"]))

    def _card_of(self, name: str | None) -> dict[str, Any]:
        """An adapter is a model of its own. Any other name means the base."""
        is_adapter = name and name in self._prompts.adapters
        return self._card | {"id": name, "parent": self._card["id"]} if is_adapter else self._card

    async def _tokenize(self, request: Request) -> Response:
        return _json(await self._off_loop(request, self._intake.tokenize, await self._body(request, Tokenize)))

    async def _count_tokens(self, request: Request) -> Response:
        body = await self._body(request, MessagesPrompt)
        return _json(await self._off_loop(request, self._intake.count_tokens, body))

    async def _detokenize(self, request: Request) -> Response:
        body = await self._body(request, Detokenize)
        return _json(await self._off_loop(request, self._intake.detokenize, body))

    async def _tokenizer_info(self, request: Request) -> Response:
        return _json(self._special_tokens)

    async def _health(self, request: Request) -> Response:
        if self._jobs.refusal:
            return self._jobs.refusal.response("/health")
        since = self._loop.busy_since
        if since is not None and (seconds := time.monotonic() - since) > self._config.stall_seconds:
            raise ApiError(f"the engine has made no progress for {seconds:.0f} seconds", status=503)
        return _json({"status": "ok"})

    async def _report(self, request: Request) -> Response:
        return Response(self._metrics.text(), media_type="text/plain; version=0.0.4")


class _Endpoint:
    """Lets a handler send for itself, so that one `with` block spans a job from the queue to its last byte."""

    def __init__(self, handler: Callable[[Request, Send], Awaitable[None]]) -> None:
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handler(Request(scope, receive), send)


@contextlib.contextmanager
def _watching(receive: Receive, job: Job) -> Iterator[None]:
    """Ends the job when its client leaves. A failed write would not tell: a queued job writes nothing."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        job.fail(CLIENT_LEFT)

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()


async def _stream(job: Job, reply: Reply[G], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    is_over = False
    while not is_over:
        events = reply.events(await job.take())
        if is_over := bool(job.error or not job.unfinished):
            events += reply.last_events(job.error)
        await send({"type": "http.response.body", "body": events.encode(), "more_body": not is_over})


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {request.method} {request.scope['path']}", status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = CLIENT_LEFT
    elif not isinstance(error, ApiError | UserError):
        error = ApiError("the server failed; see its log", status=500)
    refusal = ApiError.of(error)
    request.scope["notes"] += [f"error={refusal.code}"] if refusal.code else []  # Its message may quote the prompt.
    return refusal.response(request.scope["path"])


def _json(value: dict[str, Any]) -> Response:
    return Response(json.dumps(value), media_type="application/json")
