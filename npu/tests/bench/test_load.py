"""`treadle bench --url`, against the real server and against one whose streams are scripted."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from treadle.bench import load
from treadle.cli import bench
from treadle_common.errors import TreadleError, UserError

TOKEN, END = b'data: {"choices":[{"text":"a"}]}\n\n', b'data: {"choices":[{"text":"","finish_reason":"length"}]}\n\n'
SMALL = ["--rounds=2", "--prompt-tokens=5", "--new-tokens=6"]


def test_it_counts_what_the_server_counts_without_torch(server, tmp_path):
    (tmp_path / "flags").write_text(f"--url={server.url}/v1/\n--api-key=sesame\n")
    before = server.metrics()["generated_tokens_total"]
    program = "import sys; sys.modules['torch'] = None; from treadle.cli.main import main; main()"
    flags = [f"--flagfile={tmp_path}/flags", "--clients=1", "--clients=3", f"--plot={tmp_path}/load.PNG", "--json"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MPLCONFIGDIR": str(tmp_path)}
    report = json.loads(
        subprocess.check_output([sys.executable, "-c", program, "bench", *flags, *SMALL], env=environment)
    )
    assert [(run["clients"], run["failed"], run["new_tokens"]) for run in report["runs"]] == [(1, 0, 12), (3, 0, 36)]
    assert server.metrics()["generated_tokens_total"] - before == 2 + 12 + 36
    assert (tmp_path / "load.PNG").read_bytes().startswith(b"\x89PNG")


def test_the_table_and_mistakes(server, capsys):
    bench.run(["--url", server.url, "--api-key=sesame\r", "--clients=2", *SMALL])
    assert capsys.readouterr().out.splitlines()[2].split()[:2] == ["2", "0"]
    for flags, message in [
        ([f"--url={server.url}", "--api-key=wrong"], "status 401"),
        (["--url=ftp://127.0.0.1"], "not a URL"),
        ([f"--url=http://127.0.0.1 :{server.port}", "--model=tiny"], "not a URL"),
        ([f"--url={server.url}", "--plot=load.doc"], "must end in"),
    ]:
        with pytest.raises(UserError, match=message):
            bench.run(flags)


def test_times_are_those_at_which_events_became_whole():
    stream = load._read([(1.0, b": ping\r\n\r\n" + TOKEN[:9]), (2.0, TOKEN[9:]), (5.0, TOKEN + TOKEN), (9.0, END)])
    assert (stream.first_token, stream.gaps, stream.new_tokens) == (2.0, [3.0, 0.0], 3)


@pytest.mark.parametrize("ending", [b"", b'data: {"error":{"message":"full"}}\n\n' + END, b"data: 1\n\n" + END])
def test_a_stream_that_breaks_after_its_first_token_is_a_failure(ending, capsys):
    replies = [TOKEN + END, TOKEN + ending, TOKEN * 6 + END]

    class Scripted(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(replies.pop(0))

    with http.server.HTTPServer(("127.0.0.1", 0), Scripted) as scripted:
        threading.Thread(target=scripted.serve_forever, args=[0.01], daemon=True).start()
        with pytest.raises(TreadleError, match="1 of the requests failed"):
            bench.run([f"--url=127.0.0.1:{scripted.server_port}", "--model=m", "--clients=1", "--json", *SMALL])
        scripted.shutdown()
    (run,) = json.loads(capsys.readouterr().out)["runs"]
    assert (run["failed"], run["new_tokens"]) == (1, 6)
