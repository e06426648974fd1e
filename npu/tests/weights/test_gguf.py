"""GGUF files that the gguf package wrote, against the float32 checkpoints that they stand for."""

import json
import os
import random
import re
import subprocess
import sys

import gguf
import pytest
import tokenizers
import torch

from npu.tests import gguf_files, tiny
from treadle import LLM, Sampling, UserError
from treadle.cli import convert, evaluate
from treadle.config.json_file import Config
from treadle.text.gguf_vocabulary import tokenizer_files
from treadle.weights.gguf import names
from treadle.weights.gguf.header import read_header

IDS = tiny.tokens(40)
SMALL = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))


def exact(model):
    return LLM(model, quant="none", dtype="float32").logits(IDS)


def error(logits, file):
    expected = exact(file.parent / "floats")
    return (logits - expected).norm() / expected.norm()


@pytest.mark.parametrize(
    "types",
    [
        {"": "Q4_K", "attn_v": "Q6_K", "attn_output": "Q5_0", "ffn_down": "Q5_K", "token_embd": "Q6_K"},
        {"": "Q4_0", "attn_k": "Q8_0", "attn_output": "IQ4_NL", "ffn_down": "IQ4_XS", "token_embd": "MXFP4"},
    ],
)
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_file_runs_in_its_own_formats(tmp_path, caplog, types, is_tied):
    file = gguf_files.write(tmp_path, types, tie_word_embeddings=is_tied)
    assert error(exact(file), file) < 1e-5
    llm = LLM(file)
    assert error(logits := llm.logits(IDS), file) < 0.02
    assert torch.equal(LLM(file, max_step_tokens=3, exe_mode="eager").logits(IDS), logits)
    assert "int8" not in caplog.text
    assert llm._runtime.placement.weight_bytes < 1.03 * file.stat().st_size


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
def test_floats_stay_floats(tmp_path, name):
    file = gguf_files.write(tmp_path, {"": name}, **SMALL)
    assert error(LLM(file).logits(IDS), file) < 5e-4


@pytest.mark.parametrize(
    ("types", "options", "line"),
    [
        ({"": "Q8_0", "ffn_down": "Q2_K"}, {}, "some Q2_K weights load as int8"),
        ({"": "Q8_0", "ffn_up": "Q4_0"}, {}, "some Q4_0 weights load as int8"),
        ({"": "Q8_0"}, {"backend": "reference"}, "reference backend has no kernels for Q8_0"),
    ],
)
def test_what_has_no_kernel_is_widened_and_named(tmp_path, caplog, types, options, line):
    file = gguf_files.write(tmp_path, types)
    assert error(LLM(file, **options).logits(IDS), file) < 0.04
    assert caplog.text.count(line) == 1


def test_text_comes_from_the_file_alone_even_with_no_cache(tmp_path, monkeypatch):
    file = gguf_files.write(tmp_path, {"": "F32"}, **SMALL)
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    ours, theirs = LLM(file.rename(tmp_path / "sha256-0a1b")), LLM(tmp_path / "floats", quant="none")
    chat = [[{"role": "user", "content": "Grüße"}]], Sampling(max_new_tokens=12)
    assert ours.chat(*chat)[0].token_ids == theirs.chat(*chat)[0].token_ids
    assert ours._prompts.eos_ids == {256}


def test_a_split_file(tmp_path):
    first = gguf_files.write(tmp_path, {"": "Q8_0"}, split=5, **SMALL)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3
    assert error(exact(parts[1]), first) < 1e-5
    parts[2].unlink()
    with pytest.raises(UserError, match=r"00003-of-00003\.gguf is missing"):
        LLM(first)
    with pytest.raises(UserError, match="is part 1 of 3, and must be called"):
        LLM(first.rename(tmp_path / "renamed.gguf"))


def test_endings_in_capitals(tmp_path):
    expected = exact(gguf_files.write(tmp_path, {"": "Q8_0"}, split=5, **SMALL))
    parts = [part.rename(part.with_suffix(".GGUF")) for part in sorted(tmp_path.glob("*.gguf"))]
    assert torch.equal(exact(parts[1]), expected)
    assert names.choose("a/b", ["m-q4_0.GGUF", "m-Q8_0.gguf"], "Q4_0.Gguf") == ["m-q4_0.GGUF"]


def test_what_is_not_applied_is_named(tmp_path, caplog):
    file = gguf_files.write(tmp_path, {"": "Q8_0"}, keys={"general.sampling.mirostat": 2}, **SMALL)
    (tmp_path / "adapter_config.json").write_text("{}")
    LLM(file)
    assert "general.sampling.mirostat" in caplog.text
    assert f"the adapter in {tmp_path}" in caplog.text


def test_eval_and_convert(tmp_path, capsys):
    file = gguf_files.write(tmp_path, {"": "Q4_0"}, **SMALL)
    (text := tmp_path / "text").write_text("Some words. " * 9)
    evaluate.run(["--model", str(file), "--text-file", str(text), "--window", "64", "--windows", "1", "--json"])
    assert 0 < json.loads(capsys.readouterr().out)["kl_divergence"] < 1e-3
    convert.run(["--model", str(file), "--output-dir", str(tmp_path / "out"), "--quant", "none"])
    assert error(exact(tmp_path / "out"), file) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "rwkv7"}, "architecture 'rwkv7'"),
        ({"keys": {"tokenizer.ggml.pre": "viking"}}, "unknown pre-tokenizer 'viking'"),
        ({"keys": {"tokenizer.ggml.model": "rwkv"}}, "tokenizer.ggml.model must be"),
        ({"keys": {"general.type": "adapter"}}, "is no model"),
        ({"keys": {"llama.attention.causal": False}}, "is_causal is false"),
        ({"keys": {"llama.feed_forward_length": 64}}, r"ffn_gate\.weight has shape \[32, 32\]"),
        ({"keys": {"llama.block_count": 2}}, r"lacks the tensor blk\.1\."),
        ({"extra": ["blk.0.attn_q.scale"]}, r"blk\.0\.attn_q\.scale, which Treadle's llama does not use"),
    ],
)
def test_refusals(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        LLM(gguf_files.write(tmp_path, {"": "Q8_0"}, **SMALL, **changes))


def test_a_folder_of_them_names_its_files(tmp_path):
    gguf_files.write(tmp_path, {"": "Q8_0"}, **SMALL)
    with pytest.raises(UserError, match=r"holds GGUF files.*model\.gguf"):
        LLM(tmp_path)


def test_the_header_is_what_the_gguf_package_reads(tmp_path):
    file = gguf_files.write(tmp_path, {"": "Q4_0"}, keys={"a.list": [0.5, 2.0], "a.switch": True}, **SMALL)
    ours, theirs = read_header(file), gguf.GGUFReader(file)
    assert ours.keys.values == {key: field.contents() for key, field in theirs.fields.items() if key[:5] != "GGUF."}
    assert {name: (each.type, each.span.start, each.span.stop) for name, each in ours.tensors.items()} == {
        each.name: (each.tensor_type.name, each.data_offset, each.data_offset + each.n_bytes) for each in theirs.tensors
    }


@pytest.mark.parametrize("count", [60, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_damaged_file_loads_or_is_refused(tmp_path, count):
    file, chance, refused = gguf_files.write(tmp_path, {"": "Q8_0"}, **SMALL), random.Random(count), 0
    whole, end = file.read_bytes(), gguf.GGUFReader(file).data_offset
    for size in [0, 3, 4, 23, 500, end - 40, end, len(whole) - 40]:
        file.write_bytes(whole[:size])
        with pytest.raises(UserError, match=r"truncated or damaged|not a GGUF file"):
            LLM(file)
    for index in range(count):
        damaged, edge = bytearray(whole), chance.choice([range(600), range(end - 950, end), range(end)])
        at, size = chance.choice(edge), chance.choice([1, 1, 1, 4, 8])
        damaged[at : at + size] = chance.choice([chance.randbytes(size), b"\xff" * size, bytes(size)])
        (copy := tmp_path / f"{index}.gguf").write_bytes(damaged)
        try:
            LLM(copy, threads=1, kv_cache_bytes=1 << 20)
        except UserError:
            refused += 1
        copy.unlink()
    assert count / 3 < refused < count


@pytest.mark.slow
def test_two_ranks_keep_the_formats_that_they_can_cut(tmp_path):
    file = gguf_files.write(tmp_path, {"": "Q8_0", "attn_v": "Q4_0", "ffn_down": "Q4_K"})
    command = [sys.executable, "-m", "treadle.cli.main", "generate", f"--model={file}", "--prompt=Hello", "--json"]
    command += ["--max-new-tokens=1", "--logprobs=0", "--threads=1"]
    plan = [
        f"--set=parallel_config.{key}=2" for key in ("world_size", "attn_tp_size", "dense_tp_size", "lmhead_tp_size")
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    split = subprocess.run(command + plan, env=environment, capture_output=True, text=True, check=True)
    (score,) = json.loads(split.stdout)["logprobs"]
    expected = LLM(tmp_path / "floats", quant="none").logits("Hello")[-1].log_softmax(0)
    assert score["logprob"] == pytest.approx(expected[score["token_id"]].item(), abs=0.05)
    assert re.findall(r"some (\w+) weights load as int8", split.stderr) == ["Q4_K"]


def test_kimi_cuts_words_at_capitals_and_keeps_chinese_apart():
    keys = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "kimi-k2", "tokenizer.ggml.tokens": ["a"]}
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_files(Config(keys, "test"))["tokenizer.json"])
    pieces = ["Kimi", "你好", "camel", "Case", " it's", " ", "123", "45", ".\n", "/usr", " ", "中文"]
    text = "".join(pieces)
    assert [text[start:end] for _, (start, end) in tokenizer.pre_tokenizer.pre_tokenize_str(text)] == pieces
