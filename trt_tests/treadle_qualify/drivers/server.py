"""Any server with OpenAI's interface, such as `treadle serve`, `trtllm-serve` or vLLM's."""

import contextlib
import math
import socket
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle_common.errors import TreadleError, UserError
from treadle_qualify import processes, task
from treadle_qualify.drivers.http_client import Client, Unavailable
from treadle_qualify.drivers.interface import Measurement
from treadle_qualify.job import Command, Job

_SCORED_ARTICLES = 16
_TOP_TOKENS = 20

Send = Callable[[str, Sequence[dict[str, Any]]], list[Any]]


@dataclass(frozen=True, kw_only=True)
class OpenAIServer:
    """A server that is running at `url`, or one that `command` starts and that is stopped afterwards.

    Attributes:
      command: a program and its arguments, in which `{port}` becomes a free port of 127.0.0.1.
      model: the name in requests. Default: the first that the server lists.
      concurrency: the most requests at a time.
    """

    url: str | None = None
    command: Sequence[str] = ()
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    concurrency: int = 16

    def __post_init__(self) -> None:
        if bool(self.url) == bool(self.command):
            raise UserError("a server needs either a URL or a command")
        if self.command and not any("{port}" in word for word in self.command):
            raise UserError("a server's command is a list of words, with {port} where its port goes")
        if self.concurrency < 1:
            raise UserError(f"concurrency must be at least 1, not {self.concurrency}")
        if self.url:
            Client(self.url, self.api_key)

    def __str__(self) -> str:
        return f"Server: {self.url or processes.shown(self.command)}"

    def run(self, job: Job) -> Measurement:
        with self.connected(job) as send:
            return _measure(job, send)

    @contextlib.contextmanager
    def connected(self, job: Job) -> Iterator[Send]:
        """Yields a function that sends requests to a route, and returns their replies."""
        with contextlib.ExitStack() as stack:
            with job.stage("start"):
                client, tick = stack.enter_context(self._serving(job))
                with _reading():
                    model = self.model or client.send("/models", [None], job.task.timeout)[0]["data"][0]["id"]

            def send(path: str, bodies: Sequence[dict[str, Any]]) -> list[Any]:
                requests = [{"model": model, **body} for body in bodies]
                return client.send(path, requests, job.task.timeout, self.concurrency, tick)

            yield send

    @contextlib.contextmanager
    def _serving(self, job: Job) -> Iterator[tuple[Client, Callable[[], None]]]:
        """Yields a client, and a function that raises if the server's process has ended."""
        if self.url:
            yield Client(self.url, self.api_key), lambda: None
            return
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        client = Client(f"http://127.0.0.1:{port}/v1", self.api_key)
        command = [word.replace("{port}", str(port)) for word in self.command]
        deadline = time.monotonic() + job.task.timeout
        with job.start(command, Path.cwd()) as server:  # Where its relative paths were meant.
            while True:
                _check_alive(server)
                with contextlib.suppress(Unavailable):
                    client.send("/models", [None], max(deadline - time.monotonic(), 1))
                    break
                if time.monotonic() > deadline:
                    raise server.failure(f"the server was not ready at the time limit of {job.task.timeout:g} s")
                time.sleep(0.1)
            yield client, lambda: _check_alive(server)


def _check_alive(server: Command) -> None:
    if (status := server.poll()) is not None:
        raise server.failure(f"the server ended, with status {status}")


def _measure(job: Job, send: Send) -> Measurement:
    def generate(prompts: Sequence[str], **settings: object) -> tuple[list[str], int]:
        if job.task.chat:
            bodies = [{"messages": [{"role": "user", "content": prompt}], **settings} for prompt in prompts]
            replies = send("/chat/completions", bodies)
        else:
            replies = send("/completions", [{"prompt": prompt, **settings} for prompt in prompts])
        with _reading():
            choices = [reply["choices"][0] for reply in replies]
            texts = [(choice["message"]["content"] or "") if job.task.chat else choice["text"] for choice in choices]
            counts: list[Any] = [(reply.get("usage") or {}).get("completion_tokens") for reply in replies]
            return texts, 0 if None in counts else sum(counts)

    sampled = perplexity = None
    if job.task.sampling_prompt is not None:
        with job.stage("run"):  # OpenAI's interface has no top-k.
            settings = {"temperature": task.SAMPLING_TEMPERATURE, "seed": task.SAMPLING_SEED}
            (sampled,), _ = generate([job.task.sampling_prompt], max_tokens=task.SAMPLING_TOKENS, **settings)
    with job.stage("summarize"):
        if job.task.sampling_prompt is None:
            # Or a reference, which has no sampling run, would alone be timed on a server's slow first request.
            generate(["Hello"], max_tokens=2, temperature=0)
        start = time.monotonic()
        summaries, tokens = generate(job.prompts, max_tokens=job.task.max_new_tokens, temperature=0)
        speed = tokens / (time.monotonic() - start)
    if job.wants_perplexity:
        with job.stage("perplexity"):
            echo = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
            articles = job.articles[:_SCORED_ARTICLES]
            perplexity = _perplexity(send("/completions", [{"prompt": article, **echo} for article in articles]))
    return Measurement(
        summaries=summaries,
        sampled=sampled,
        tokens_per_second=speed or None,
        perplexity=perplexity,
        top_logprobs=top_logprobs(job, send) if job.contexts else (),
    )


def top_logprobs(job: Job, send: Send) -> list[dict[str, float]]:
    """One new token for each context, because few servers can score a prompt."""
    settings = {"logprobs": _TOP_TOKENS, "max_tokens": 1, "temperature": 0}
    with job.stage("distribution"), _reading():
        replies = send("/completions", [{"prompt": context, **settings} for context in job.contexts])
        return [_likeliest(reply["choices"][0].get("logprobs") or {}) for reply in replies]


def _likeliest(logprobs: dict[str, Any]) -> dict[str, float]:
    if logprobs.get("content"):  # llama-server answers in the form that OpenAI has for chat.
        pairs = [(entry["token"], entry["logprob"]) for entry in logprobs["content"][0]["top_logprobs"]]
    else:
        pairs = list(((logprobs.get("top_logprobs") or [{}])[0] or {}).items())
    if len(pairs) < 2:
        raise TreadleError("the server gives no top log-probabilities for a completion, so it has no KL divergence")
    # Where two tokens are spelt alike the likelier stays, and the other counts among those that are not listed.
    return dict(sorted(((token, math.nan if value is None else value) for token, value in pairs), key=lambda x: x[1]))


def _perplexity(replies: Sequence[Any]) -> float:
    with _reading():
        # The first token has no prediction, and the last is the one that was generated.
        scored = [(reply["choices"][0].get("logprobs") or {}).get("token_logprobs", [])[1:-1] for reply in replies]
        if not any(scored):
            raise TreadleError("the server gives no log-probabilities for a prompt (echo), so it has no perplexity")
        # JSON has no NaN, so servers send null.
        loss = -statistics.fmean(math.nan if value is None else value for values in scored for value in values)
    return math.inf if loss > 700 else math.exp(loss)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        raise TreadleError(f"the server's reply does not have OpenAI's shape ({error!r})") from error
