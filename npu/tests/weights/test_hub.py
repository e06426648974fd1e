"""The real hub client against a stand-in hub on loopback."""

import hashlib
import http.server
import json
import re
import threading

import huggingface_hub
import pytest
import torch

from npu.tests import gguf_files, tiny
from treadle import LLM, Sampling, UserError
from treadle.cli.plan_config import find_config

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        if self.server.is_down:
            return self.reply(503, {})
        info = re.fullmatch(r"/api/models/owner/(\w+)(?:/revision/(\w+))?", self.path.partition("?")[0])
        name, revision, *file = (info or re.fullmatch(r"/owner/(\w+)/resolve/(\w+)/(.+)", self.path)).groups()
        commit = COMMITS.get(revision or "main", revision)
        folder = self.server.root / name / commit
        if not folder.parent.exists():
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if not folder.exists():
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if info:
            siblings = [{"rfilename": path.name} for path in folder.iterdir()]
            return self.reply(
                200, {}, json.dumps({"id": f"owner/{name}", "sha": commit, "siblings": siblings}).encode()
            )
        if name == "gated" and self.headers["Authorization"] != "Bearer hf_granted":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        data = (folder / file[0]).read_bytes()
        return self.reply(200, {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": commit}, data)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.paths, server.is_down = tmp_path, [], False
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_other")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def publish(hub, name, revision="main", **options):
    return tiny.write_model(hub.root / name / COMMITS[revision], **options)


def test_a_cached_model_starts_with_no_request(hub):
    expected = LLM(publish(hub, "model", shards=2)).logits([1])
    assert torch.equal(LLM("owner/model").logits([1]), expected)
    hub.paths.clear()
    LLM("owner/model")
    LLM("owner/model", revision=COMMITS["main"])
    assert hub.paths == []


def test_an_interrupted_download_is_finished(hub):
    expected = LLM(publish(hub, "model", shards=2)).logits([1])
    LLM("owner/model")
    next(hub.root.glob("cache/*/snapshots/*/model-1-of-2.safetensors")).unlink()
    assert torch.equal(LLM("owner/model").logits([1]), expected)


def fill_cache(*files):
    """As another program does, which fetches only what it needs."""
    for file in ("config.json", "model.safetensors", *files):
        huggingface_hub.hf_hub_download("owner/model", file)


def move_main(hub, monkeypatch):
    monkeypatch.setitem(COMMITS, "main", "c" * 40)
    publish(hub, "model", max_position_embeddings=99)


@pytest.mark.parametrize("cached", [(), ("tokenizer.json", "tokenizer_config.json")])
def test_a_cache_that_another_program_filled_is_completed_at_its_own_commit(hub, monkeypatch, cached):
    first = LLM(folder := publish(hub, "model")).generate([[1]], Sampling(max_new_tokens=1))[0].token_ids
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": first}))
    fill_cache(*cached)
    move_main(hub, monkeypatch)
    assert LLM("owner/model").generate([[1]])[0].token_ids == first
    hub.paths.clear()
    assert (LLM("owner/model").max_context, hub.paths) == (512, [])


def test_such_a_cache_starts_without_the_hub_and_says_what_it_may_lack(hub, caplog):
    publish(hub, "model")
    fill_cache("tokenizer.json", "tokenizer_config.json")
    hub.is_down = True
    assert LLM("owner/model").max_context == 512
    assert "the cache has no generation_config.json for owner/model" in caplog.text


def test_planning_leaves_a_cached_model_where_it_is(hub, monkeypatch):
    publish(hub, "model")
    LLM("owner/model")
    move_main(hub, monkeypatch)
    for revision in (None, "main", COMMITS["main"]):
        find_config("owner/model", revision, was_typed=True)
    hub.is_down = True
    assert LLM("owner/model").max_context == 512


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_stale_index_beside_a_single_file(hub, is_cached):
    expected = LLM(folder := publish(hub, "model")).logits([1])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "gone.safetensors"}}))
    if is_cached:
        huggingface_hub.hf_hub_download("owner/model", "model.safetensors.index.json")
    assert torch.equal(LLM("owner/model").logits([1]), expected)


def test_revisions(hub):
    publish(hub, "model")
    publish(hub, "model", "v1", max_position_embeddings=99)
    assert [LLM("owner/model", revision=revision).max_context for revision in (None, "v1", None)] == [512, 99, 512]
    with pytest.raises(UserError, match="no revision 'v2'"):
        LLM("owner/model", revision="v2")


def test_a_gated_model(hub, monkeypatch):
    publish(hub, "gated")
    with pytest.raises(UserError, match=r"gated: ask for access at .*owner/gated, then set HF_TOKEN"):
        LLM("owner/gated")
    monkeypatch.setenv("HF_TOKEN", "hf_granted")
    assert LLM("owner/gated").max_context == 512


def test_unknown_names(hub):
    with pytest.raises(UserError, match="unknown model owner/nothing"):
        LLM("owner/nothing")
    with pytest.raises(UserError, match="there is no folder"):
        LLM("./nothing")


def test_weights_that_cannot_run_are_not_downloaded(hub):
    (publish(hub, "other") / "config.json").write_text('{"model_type": "mpt"}')
    folder = publish(hub, "pickled")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    (publish(hub, "mute") / "tokenizer.json").unlink()
    for name, message in (("other", "unknown architecture"), ("pickled", "only pickled"), ("mute", "no tokenizer")):
        with pytest.raises(UserError, match=message):
            LLM(f"owner/{name}")
    assert not [path for path in hub.paths if path.endswith((".safetensors", ".bin"))]


def test_a_gguf_file_by_its_tag(hub, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(hub.root / "xdg"))
    folder, sizes = hub.root / "files" / COMMITS["main"], {"hidden_size": 32, "intermediate_size": 32}
    folder.mkdir(parents=True)
    for tag, split in [("Q8_0", 0), ("Q4_0", 7)]:
        for file in gguf_files.write(hub.root / tag, {"": tag}, split=split, **sizes).parent.glob("*.gguf"):
            (folder / file.name.replace("model", f"model-{tag}")).write_bytes(file.read_bytes())
    expected = LLM(folder / "model-Q4_0-00001-of-00002.gguf").logits([1])
    assert torch.equal(LLM("owner/files:q4_0").logits([1]), expected)
    assert not any("Q8_0" in path for path in hub.paths)
    hub.paths.clear()
    assert torch.equal(LLM("owner/files:Q4_0").logits([1]), expected)
    assert hub.paths == []
    for name, message in [
        ("owner/files:Q6_K", r"no file for Q6_K; it has model-Q4_0"),
        ("owner/files", "owner/repo:TAG"),
    ]:
        with pytest.raises(UserError, match=message):
            LLM(name)
