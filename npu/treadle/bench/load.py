"""A load generator for any OpenAI-style server: clients that each send their next request when the last one ends.

It often shares its CPUs with the server, so while the clock runs it only notes when bytes came, and reads them later.
"""

import collections
import contextlib
import http.client
import itertools
import json
import os
import random
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle_common.errors import TreadleError, UserError

PERCENTILES = (50, 90, 99)
# Each is one token, with its space, in the usual vocabularies.
_WORDS = "time year people way day man thing world life hand part child eye place work week case point water room"

_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}

_Arrivals = list[tuple[float, bytes]]


def random_prompts(count: int, words: int) -> list[str]:
    """Fresh each time, or a server would find them in its cache."""
    return [" " + " ".join(random.choices(_WORDS.split(), k=words)) for _ in range(count)]


@dataclass(frozen=True)
class Result:
    clients: int
    requests: int
    failed: int
    first_error: str | None
    seconds: float
    prompt_tokens: int
    new_tokens: int
    tokens_per_second: float
    first_token_ms: dict[str, float]
    inter_token_ms: dict[str, float]


@dataclass(frozen=True)
class _Stream:
    first_token: float
    gaps: list[float]
    prompt_tokens: int
    new_tokens: int


class Target:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url, self._timeout = url, timeout
        try:
            parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
            self._kind = _CONNECTIONS[parts.scheme]
            self._host, self._port = parts.hostname or "", parts.port or self._kind.default_port
            if not self._host:
                raise ValueError("no host")
            self._connect()  # It opens nothing yet, but checks the host's name.
        except (KeyError, ValueError, http.client.InvalidURL) as error:
            raise UserError(f"{url!r} is not a URL like http://127.0.0.1:8000") from error
        self._root = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": b"application/json"}
        if api_key:
            # As `treadle serve` reads the same variable.
            self._headers["Authorization"] = b"Bearer " + os.fsencode(api_key.strip())

    def first_model(self) -> str:
        try:
            with contextlib.closing(self._connect()) as connection:
                return str(json.loads(self._ask(connection, "GET", "/models").read())["data"][0]["id"])
        except (OSError, http.client.HTTPException, TreadleError, ValueError, LookupError, TypeError) as error:
            raise UserError(f"cannot list the models at {self.url}: {error}; check --url and --api-key") from error

    def run(
        self, model: str, prompts: Sequence[str], new_tokens: int, clients: int, on_end: Callable[[], Any]
    ) -> Result:
        """Streams a greedy completion of exactly `new_tokens` for each prompt."""
        settings = {"model": model, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        settings["stream_options"] = {"include_usage": True}
        bodies = collections.deque(json.dumps(settings | {"prompt": prompt}).encode() for prompt in prompts)
        received: list[_Arrivals] = []
        errors: list[str] = []
        threads = [
            threading.Thread(target=self._client, args=(bodies, received, errors, on_end), daemon=True)
            for _ in range(clients)
        ]
        start = time.perf_counter()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        seconds = time.perf_counter() - start

        streams = []
        for arrivals in received:
            try:
                streams.append(_read(arrivals))
            except TreadleError as error:
                errors.append(str(error))
        if not streams:
            raise TreadleError(f"every request to {self.url} failed; the first: {errors[0]}")
        tokens = sum(stream.new_tokens for stream in streams)
        return Result(
            clients=clients,
            requests=len(prompts),
            failed=len(errors),
            first_error=errors[0] if errors else None,
            seconds=seconds,
            prompt_tokens=sum(stream.prompt_tokens for stream in streams),
            new_tokens=tokens,
            tokens_per_second=tokens / seconds,
            first_token_ms=_percentiles([stream.first_token for stream in streams]),
            inter_token_ms=_percentiles([gap for stream in streams for gap in stream.gaps]),
        )

    def _client(
        self, bodies: collections.deque[bytes], received: list[_Arrivals], errors: list[str], on_end: Callable[[], Any]
    ) -> None:
        with contextlib.closing(self._connect()) as connection, contextlib.suppress(IndexError):
            while body := bodies.popleft():
                start, arrivals = time.perf_counter(), []
                try:
                    with self._ask(connection, "POST", "/completions", body) as response:
                        while data := response.read1():
                            arrivals.append((time.perf_counter() - start, data))
                    received.append(arrivals)
                except (OSError, http.client.HTTPException, TreadleError, ValueError) as error:
                    errors.append(str(error) or type(error).__name__)
                    connection.close()  # The next request opens it again.
                on_end()

    def _connect(self) -> http.client.HTTPConnection:
        return self._kind(self._host, self._port, timeout=self._timeout)

    def _ask(
        self, connection: http.client.HTTPConnection, method: str, path: str, body: bytes | None = None
    ) -> http.client.HTTPResponse:
        connection.request(method, self._root + path, body, self._headers)
        response = connection.getresponse()
        if response.status != 200:
            raise TreadleError(f"status {response.status}: {_one_line(response.read(300))}")
        return response


def _read(arrivals: _Arrivals) -> _Stream:
    """A stream that broke off or ended in an error is a failure, however many tokens came first."""
    times: list[float] = []
    usage: dict[str, int] = {}
    is_finished = False
    for moment, data in _events(arrivals):
        try:
            event = json.loads(data)
            if event.get("error"):
                raise TreadleError(f"the stream ended in an error: {_one_line(data)}")
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                is_finished |= bool(choice.get("finish_reason"))
                # Some servers give the reason in an event of its own, which is no token.
                if choice.get("text") or not choice.get("finish_reason") or not times:
                    times.append(moment)
        except (ValueError, AttributeError, TypeError) as error:
            raise TreadleError(f"an event is not a completion: {_one_line(data)}") from error
    if not is_finished:
        raise TreadleError("the stream ended before its answer did")
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    return _Stream(times[0], gaps, usage.get("prompt_tokens", 0), usage.get("completion_tokens", len(times)))


def _events(arrivals: _Arrivals) -> Iterator[tuple[float, bytes]]:
    rest = b""
    for moment, data in arrivals:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                yield moment, payload


def _percentiles(seconds: Sequence[float]) -> dict[str, float]:
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in PERCENTILES} if seconds else {}


def _one_line(data: bytes) -> str:
    return " ".join(data[:300].decode(errors="replace").split())
