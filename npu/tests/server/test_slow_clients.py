"""Clients that are slow, idle or too many. The server's patience with them is cut to two seconds."""

import contextlib
import json
import signal
import socket

import psutil
import pytest

from npu.tests.server.served import COMPLETIONS, PATIENCE, events, limited_to, serving, until

IMPATIENT = """
import time
from treadle.cli.main import main
from treadle.server import config, intake

config.CLIENT_SECONDS = 2
tokenize = intake.Intake.tokenize
intake.Intake.tokenize = lambda *arguments: time.sleep(5) or tokenize(*arguments)
main()
"""
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, program=("-c", IMPATIENT)) as served:
        yield served
        assert "Traceback" not in served.log()


@contextlib.contextmanager
def connected(server):
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.settimeout(PATIENCE)
        client.connect(("127.0.0.1", server.port))
        yield client


def test_clients_that_stop_sending_are_closed(server):
    health = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
    with contextlib.ExitStack() as stack:
        clients = []
        for start in (b"", HEAD[:30], HEAD % 100 + b'{"prompt"', health):
            clients.append(stack.enter_context(connected(server)))
            clients[-1].sendall(start)
        assert [client.makefile("rb").read()[:12] for client in clients] == [b"", b"", b"", b"HTTP/1.1 200"]


@pytest.mark.parametrize("start", [b"GET /", HEAD % 100_000, HEAD % 10**9], ids=["headers", "body", "refused body"])
def test_a_trickle_buys_no_time(server, start):
    with connected(server) as client:
        client.sendall(start)
        with pytest.raises(ConnectionError):
            until(lambda: client.sendall(b"a"))


def test_a_client_that_stops_reading_is_dropped(server):
    def is_held():
        return any(each.raddr == client.getsockname() for each in process.net_connections())

    process = psutil.Process(server.process.pid)
    body = json.dumps({"prompt": "a", "n": 100, "max_tokens": 2000, "ignore_eos": True, "stream": True}).encode()
    with connected(server) as client:
        client.sendall(HEAD % len(body) + body)
        assert client.recv(12) == b"HTTP/1.1 200"
        until(lambda: not is_held())
        until(server.is_idle)
    assert server.metrics()["answers_total cancelled"] == 100
    assert server.ask(COMPLETIONS, {"prompt": "a"})[0] == 200


@pytest.mark.parametrize(("hard", "warnings"), [(256, 1), (1000, 0)], ids=["sheds idle ones", "raises the soft limit"])
def test_more_connections_than_open_files(folder, hard, warnings):
    body = {"prompt": "a", "n": 40, "max_tokens": 300, "ignore_eos": True, "stream": True}
    with serving(folder, program=limited_to(256, hard)) as server, contextlib.ExitStack() as stack:
        stream = stack.enter_context(contextlib.closing(server.send(COMPLETIONS, body))).getresponse()
        sending = stack.enter_context(connected(server))
        sending.sendall(HEAD % 14 + b'{"prompt"')
        server.metrics()
        server.process.send_signal(signal.SIGSTOP)  # So that they all come at once.
        idle = [stack.enter_context(connected(server)) for _ in range(400)]
        server.process.send_signal(signal.SIGCONT)
        assert server.ask("/health")[0] == 200
        sending.sendall(b':"a"}')
        assert sending.recv(12) == b"HTTP/1.1 200"
        assert list(events(stream))[-1] == "[DONE]"
        for client in idle[-1:] if warnings else idle:
            client.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
            assert client.recv(12) == b"HTTP/1.1 200"
        assert not warnings or idle[0].recv(1) == b""
        assert (server.log().count("idle ones are now closed"), "Traceback" in server.log()) == (warnings, False)


def test_the_servers_own_slowness_does_not_count(server):
    assert server.ask("/tokenize", {"prompt": "a"})[0] == 200
