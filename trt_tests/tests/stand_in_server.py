"""An OpenAI-style server on loopback whose summaries are first sentences. Its arguments are a port and a fault."""

import http.server
import json
import math
import os
import sys
import time
from pathlib import Path


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"data": [{"id": "lead"}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert request["model"] == "lead"
        chat = self.path == "/v1/chat/completions"
        text = (request["messages"][0]["content"] if chat else request["prompt"]).partition(". ")[0]
        with open("prompts.log", "a") as log:
            print(json.dumps(text), file=log)
        if fault == "constant":
            text = "a the of and to in after for its has will"
        elif fault == "dies":
            os._exit(9)
        elif fault == "drips":
            Path("asked").touch()
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            while True:
                self.wfile.write(b" ")
                time.sleep(0.05)
        choice = {"message": {"content": text}} if chat else {"text": text}
        if request.get("echo") and fault != "no echo":
            choice["logprobs"] = {"token_logprobs": [None, -math.log(2), None if fault == "nan" else -math.log(8), -9]}
            if fault == "zeros":
                choice["logprobs"] = {"token_logprobs": [0.0] * 4}
        if request.get("logprobs") == 20 and fault != "no echo":
            chances = {" a": 0.25, " b": 0.75} if fault == "skewed" else {" a": 0.5, " b": 0.5}
            top = {token: 0.0 if fault == "zeros" else math.log(chance) for token, chance in chances.items()}
            listed = [{"token": token, "logprob": value} for token, value in top.items()]
            choice["logprobs"] = (
                {"content": [{"top_logprobs": listed}]} if fault == "skewed" else {"top_logprobs": [top]}
            )
        usage = None if fault == "some usage" and len(text) % 2 else {"completion_tokens": 5}
        self.reply({} if fault == "shapeless" else {"choices": [choice], "usage": usage})

    def reply(self, body):
        refused = fault == "locked" and (key := self.headers["Authorization"]) != "Bearer sesame"
        self.send_response(401 if refused else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"error": f"bad key {key}"} if refused else body).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    port, fault = sys.argv[1:3]
    Path("server.pid").write_text(str(os.getpid()))
    http.server.ThreadingHTTPServer.request_queue_size = 64
    http.server.ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
