"""`treadle serve`"""

import gc
import importlib.util
import ipaddress
import logging
import os
import re
import sys
from dataclasses import dataclass

from treadle.cli.loading import load
from treadle.config.options import Options
from treadle.runtime.settings import resolve
from treadle.server.config import PARTING_SECONDS, Config
from treadle_common import command
from treadle_common.errors import TreadleError, UserError
from treadle_common.flags import flag

_log = logging.getLogger("treadle")

_EXTRA = ("prometheus_client", "pydantic", "starlette", "uvicorn")


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Answers OpenAI's completions, chat, responses and embeddings, Anthropic's messages, and reranking, over HTTP."""

    host: str = flag("The address to listen on; 0.0.0.0 is every network.", default="127.0.0.1")
    port: int = flag("The port; 0 takes a free one.", default=8000, minimum=0, maximum=65535)
    api_key: str | None = flag("Guards every route but /health. Default: $TREADLE_API_KEY.", default=None)
    cors_origin: tuple[str, ...] = flag("A site whose pages may call the server, or *.", default=(), metavar="ORIGIN")
    served_model_name: str | None = flag("What clients call the model. Default: its own name.", default=None)
    max_queue: int = flag("Most answers, running or waiting; then 429.", default=Config.max_queue, minimum=1)
    max_body_bytes: int = flag("The largest request; then 413.", default=Config.max_body_bytes, minimum=1)
    grace_seconds: float = flag("How long answers may go on after SIGTERM.", default=Config.grace_seconds, minimum=0)
    stall_seconds: float = flag("A longer step makes /health fail.", default=Config.stall_seconds, minimum=0)
    log_requests: bool = flag("Log each request's body, prompts included.", default=False)
    model: Options


def run(argv: list[str]) -> None:
    flags = command.parse(Flags, argv, "treadle serve --model NAME_OR_FOLDER [flags]")
    if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
        raise UserError(f"serving needs {', '.join(missing)}; install the extra: pip install 'treadle[serve]'")
    api_key = os.environ.get("TREADLE_API_KEY") if flags.api_key is None else flags.api_key
    # An empty key is most often a shell variable that was never set, and must not leave the server open.
    if api_key is not None and not (api_key := api_key.strip()):
        raise UserError("the API key is empty; give --api-key or TREADLE_API_KEY a value, or leave both out")
    origins = tuple(map(_origin, flags.cors_origin))
    runtime = load(resolve(flags.model, uses=()), grace=flags.grace_seconds + 3 * PARTING_SECONDS, generates=False)

    from treadle.server.lifetime import Server, listen  # Only now, since only the first rank serves.

    config = Config(
        names=(
            flags.served_model_name or runtime.source.name,
            os.fspath(runtime.settings.model),
            *filter(None, runtime.settings.adapters),
        ),
        api_key=api_key,
        cors_origins=origins,
        max_body_bytes=flags.max_body_bytes,
        max_queue=flags.max_queue,
        grace_seconds=flags.grace_seconds,
        stall_seconds=flags.stall_seconds,
        log_requests=flags.log_requests,
    )
    server = Server(runtime, config)
    # A full collection that walked torch's objects would hold every stream for a tenth of a second.
    gc.freeze()
    # The engine takes the GIL many times in a step, and waits this long each time that a large request holds it.
    sys.setswitchinterval(0.0005)
    with listen(flags.host, flags.port) as listener, server.capture_signals():
        host, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(host).is_loopback:
            _log.warning("anyone who can reach %s may use this server; set --api-key", host)
        placement, pages = runtime.placement, runtime.engine.load().blocks // runtime.settings.plan.replicas
        sizes = placement.cache_bytes, pages, runtime.prompts.context
        _log.info("the cache's budget is %d bytes, in %d pages; the context is %d tokens", *sizes)
        _log.info("serving %s at http://%s:%d", config.names[0], f"[{host}]" if ":" in host else host, port)
        server.run([listener])
    if failure := server.jobs.failure:
        raise TreadleError(f"the engine failed: {failure}") if isinstance(failure, TreadleError) else failure
    if server.was_interrupted:
        raise KeyboardInterrupt


def _origin(given: str) -> str:
    """As a browser would send it."""
    origin = given.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin, re.ASCII):
        raise UserError(f"--cors-origin must be * or have the form http://localhost:3000, not {given!r}")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")
