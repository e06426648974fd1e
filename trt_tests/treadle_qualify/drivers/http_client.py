"""JSON requests to one server, with a time limit on them all. It follows no redirect and uses no proxy."""

import contextlib
import http.client
import json
import socket
import threading
import time
import urllib.parse
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

from tqdm import tqdm

from treadle_common.errors import TreadleError, UserError

_CONNECT_SECONDS = 30


class Unavailable(TreadleError):
    """The server is not listening, or says that it is not ready."""


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            self._url = urllib.parse.urlsplit(url)
            valid = self._url.scheme in ("http", "https") and self._url.hostname and self._url.port != 0
        except ValueError:
            valid = False
        if not valid or self._url.username:
            raise UserError("a server's URL looks like http://127.0.0.1:8000/v1, with no user or password")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise UserError("the API key has a line break or another character that a header cannot hold")
        self._base = self._url.path.rstrip("/") or "/v1"
        self._api_key = api_key

    def send(
        self,
        path: str,
        bodies: Sequence[dict[str, Any] | None],
        seconds: float,
        concurrency: int = 1,
        tick: Callable[[], object] = lambda: None,
    ) -> list[Any]:
        """The reply to each body, where None is a GET. `tick` is called while they are awaited."""
        sockets: list[socket.socket] = []
        cancelled = threading.Event()
        deadline = time.monotonic() + seconds
        pool = ThreadPoolExecutor(concurrency)
        try:
            futures = [pool.submit(self._exchange, path, body, sockets, cancelled) for body in bodies]
            pending = set(futures)
            with tqdm(total=len(bodies), unit="request", leave=False, delay=5, mininterval=2) as bar:
                while pending:
                    done, pending = wait(pending, 0.2, FIRST_EXCEPTION)
                    tick()
                    for future in done:
                        future.result()
                    bar.update(len(done))
                    if pending and time.monotonic() > deadline:
                        raise TreadleError(
                            f"{len(pending)} requests were unanswered at the time limit of {seconds:g} s"
                        )
            return [future.result() for future in futures]
        finally:
            cancelled.set()
            for open_socket in sockets:  # Wakes the threads that are reading.
                with contextlib.suppress(OSError):
                    open_socket.shutdown(socket.SHUT_RDWR)
            pool.shutdown(cancel_futures=True)

    def _exchange(
        self, path: str, body: dict[str, Any] | None, sockets: list[socket.socket], cancelled: threading.Event
    ) -> Any:
        where = f"{self._url.scheme}://{self._url.netloc}{self._base}{path}"
        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        try:
            with contextlib.closing(kind(self._url.netloc, timeout=_CONNECT_SECONDS)) as connection:
                connection.connect()
                connection.sock.settimeout(None)
                sockets.append(connection.sock)
                if cancelled.is_set():
                    return None
                method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
                connection.request(method, self._base + path, content, headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            raise Unavailable(f"no answer from {where}: {error}") from error
        if response.status == http.HTTPStatus.OK:
            with contextlib.suppress(json.JSONDecodeError):
                return json.loads(text)
        quoted = " ".join((text.replace(self._api_key, "***") if self._api_key else text).split())[:300]
        failure = Unavailable if response.status == http.HTTPStatus.SERVICE_UNAVAILABLE else TreadleError
        raise failure(f"{where} answered {response.status}: {quoted}")
