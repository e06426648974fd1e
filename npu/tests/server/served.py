"""`treadle serve` as a real process, and plain HTTP for what the openai package would not send."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 240
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def limited_to(soft, hard):
    """The command, with these limits on open files."""
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))"
    return "-c", f"{limit}; from treadle.cli.main import main; main()"


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def events(response):
    """A stream's events, held to the framing that the strictest clients need."""
    while line := response.readline():
        assert (line[:6], line[-2:] != b"\r\n", response.readline()) == (b"data: ", True, b"\n")
        yield "[DONE]" if line == b"data: [DONE]\n" else json.loads(line[6:])


def named_events(response):
    """The same for Responses and Messages, where each has its type on a line before it."""
    data = events(response)
    while line := response.readline():
        event = next(data)
        assert line == f"event: {event['type']}\n".encode()
        yield event


def joined(chunks):
    """The choices of a completions stream, in the form of an unstreamed reply."""
    choices = {}
    for piece in (choice for chunk in chunks if chunk != "[DONE]" for choice in chunk["choices"]):
        if (whole := choices.setdefault(piece["index"], piece)) is piece:
            continue
        assert whole["finish_reason"] is None
        whole["finish_reason"] = piece["finish_reason"]
        for name in piece.keys() & {"text", "token_ids"}:
            whole[name] += piece[name]
        for name, values in (piece["logprobs"] or {}).items():
            whole["logprobs"][name] += values
    return [choices[index] for index in range(len(choices))]


class Served:
    def __init__(self, process, log_file, key):
        self.process, self._log_file = process, log_file
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        until(lambda: re.search("serving .*\n", self.log()) or process.poll() is not None)
        ready = re.search(r"serving (.+) at (http://127\.0\.0\.1:(\d+))\n", self.log())
        assert ready, self.log()
        self.name, self.url, self.port = ready[1], ready[2], int(ready[3])
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def log(self):
        return self._log_file.read_text()

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def send(self, path, body=None, headers=None):
        """Returns the connection without waiting for the reply."""
        connection = self.connect()
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, self._headers if headers is None else headers)
        return connection

    def ask(self, path, body=None, headers=None):
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            kind = response.headers["content-type"]
            if kind == "text/event-stream":
                return response.status, list((named_events if path in (RESPONSES, MESSAGES) else events)(response))
            return response.status, json.load(response) if kind == "application/json" else response.read().decode()

    def choices(self, **body):
        status, reply = self.ask(COMPLETIONS, {"return_token_ids": True} | body)
        assert status == 200, reply
        if body.get("stream"):
            assert reply[-1] == "[DONE]", reply[-1]
            return joined(reply)
        return reply["choices"]

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([s.name.removeprefix("treadle_"), *s.labels.values()]): s.value for s in samples}

    def is_idle(self):
        now = self.metrics()
        return (now["running"], now["waiting"], now["cache_free_pages"]) == (0, 0, now["cache_pages"])


@contextlib.contextmanager
def serving(model, *flags, key=None, program=("-m", "treadle.cli.main")):
    environment = {name: value for name, value in os.environ.items() if name != "TREADLE_API_KEY"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path)} | ({"TREADLE_API_KEY": key} if key else {})
    argv = [sys.executable, *program, "serve", f"--model={model}", "--port=0", "--threads=1", *flags]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(argv, env=environment, stdin=subprocess.PIPE, stderr=log, bufsize=0) as process,
    ):
        try:
            served = Served(process, Path(log.name), key)
            with served.client:
                yield served
        finally:
            process.kill()


_ODD = [None, True, 0, -1, 2**64, 10**400, 1e-320, 1e308, float("inf"), "", "\0", "\udc00", [], [[]], [None], {}]
_ODD += [{"\udc00": 1}, {"9" * 5000: 1}]


def spoilt(value):
    """Copies of a JSON value, each with one of its parts replaced by an odd one."""
    yield from _ODD
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for inner in spoilt(value[key]):
            (copy := value.copy())[key] = inner
            yield copy
