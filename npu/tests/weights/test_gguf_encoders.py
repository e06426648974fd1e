"""Embedding and reranking models from GGUF files, against transformers on the checkpoints that those were made from."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import tokenizers
import torch
import transformers

from treadle import LLM, UserError
from treadle.cli import convert

EXACT = {"quant": "none", "dtype": "float32"}
SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96, "num_hidden_layers": 2}
TEXTS = ["A treadle drove looms.", "  The Lever,  na\u00efve\r\n\uff21\ufb01 \u4e2d\u6587 <x> 1,234 ", "unworked " * 90]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "tread", "##le", "the", "naive", "un", "##work", "##ed", ","]
UNIGRAM = {"tokenizer.ggml.model": "t5", "tokenizer.ggml.scores": [0.0] * len(WORDS)}
SOURCE = Path(os.environ.get("TREADLE_LLAMA_CPP", ""))
needs_converter = pytest.mark.skipif("TREADLE_LLAMA_CPP" not in os.environ, reason="TREADLE_LLAMA_CPP names no folder")
# It imports SentencePiece's protobuf even where it reads tokenizer.json.
CONVERT = """
import runpy, sys, sentencepiece
sentencepiece.sentencepiece_model_pb2 = None
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))


def random_model(kind, family, vocabulary, **changes):
    config = transformers.AutoConfig.for_model(
        family, **SHAPE, vocab_size=vocabulary, max_position_embeddings=66, num_labels=1, **changes
    )
    torch.manual_seed(0)
    model = kind.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(float(name.lower().endswith("norm.weight")), 0.15)
    return model


def embeddings(model, encode, pool):
    rows = [pool(model(torch.tensor([encode(text)])).last_hidden_state[0]) for text in TEXTS]
    return torch.nn.functional.normalize(torch.stack(rows))


def write(file, model, keys=None, extra=(), without=""):
    writer, names = gguf.GGUFWriter(file, "bert"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 2)
    sizes = {"block_count": 2, "context_length": 66, "embedding_length": 64, "feed_forward_length": 96}
    sizes |= {"attention.head_count": 2, "attention.causal": False, "pooling_type": 2}
    tokens = [word if "[" in word else word[2:] if "#" in word else f"\u2581{word}" for word in WORDS]
    vocabulary = {"model": "bert", "tokens": tokens, "unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3}
    stated = {f"bert.{k}": v for k, v in sizes.items()} | {f"tokenizer.ggml.{k}": v for k, v in vocabulary.items()}
    for key, value in (stated | (keys or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in model.state_dict().items():
        if (stored := names.get_name(name, try_suffixes=[".weight", ".bias"])) and stored != without:
            writer.add_tensor(stored, tensor.numpy())
    for name in extra:
        writer.add_tensor(name, torch.ones(64).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def test_an_encoder_pools_as_its_file_says_and_converts(tmp_path, caplog):
    model = random_model(transformers.AutoModel, "bert", len(WORDS))
    tokenizer = tokenizers.BertWordPieceTokenizer({word: i for i, word in enumerate(WORDS)})
    tokenizer.enable_truncation(66)
    expected = embeddings(model, lambda text: tokenizer.encode(text).ids, lambda rows: rows[0])
    file = write(tmp_path / "model.gguf", model)
    convert.run(["--model", str(file), "--quant", "none", "--dtype", "float32", "--output-dir", str(tmp_path / "own")])
    for each in (file, tmp_path / "own"):
        torch.testing.assert_close(LLM(each, **EXACT).embed(TEXTS), expected, atol=2e-5, rtol=0)
    assert "not acted on" not in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"extra": ["cls.output.weight"]}, "left out this reranker's pooler"),
        ({"without": "token_types.weight"}, "no tensor token_types.weight"),
        ({"keys": {"bert.pooling_type": 9}}, "pooling_type must be"),
        ({"keys": {"tokenizer.ggml.seperator_token_id": 99}}, "seperator_token_id must be"),
        ({"keys": UNIGRAM | {"tokenizer.ggml.precompiled_charsmap": [4, 0, 0, 0] + [255] * 9}}, "is damaged"),
    ],
)
def test_refusals(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        LLM(write(tmp_path / "model.gguf", random_model(transformers.AutoModel, "bert", len(WORDS)), **changes))


def converted(folder, model, tokenizer, kind):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    file, paths = folder / f"{kind}.gguf", [str(SOURCE), str(SOURCE / "gguf-py"), *sys.path]
    command = [SOURCE / "convert_hf_to_gguf.py", folder, "--outtype", kind, "--outfile", file]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, "-B", "-c", CONVERT, *command], env=environment, check=True)
    return file


@pytest.mark.slow
@needs_converter
@pytest.mark.parametrize(
    ("family", "vocabulary"),
    [
        ("bert", "sentence-transformers/all-MiniLM-L6-v2"),
        ("roberta", "FacebookAI/roberta-base"),
        ("xlm-roberta", "FacebookAI/xlm-roberta-base"),
    ],
)
def test_what_llama_cpp_converts(tmp_path, caplog, family, vocabulary):
    tokenizer = transformers.AutoTokenizer.from_pretrained(vocabulary, clean_up_tokenization_spaces=True)
    model = random_model(transformers.AutoModel, family, len(tokenizer))
    limit = {"truncation": True, "max_length": 66 if family == "bert" else 64}
    (tmp_path / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Pooling", "path": ""}]))
    model.config.pooling_mode = "mean"
    expected = embeddings(model, lambda text: tokenizer.encode(text, **limit), lambda rows: rows.mean(0))
    model.pooler = None
    whole, rounded = (converted(tmp_path, model, tokenizer, kind) for kind in ("f32", "q8_0"))
    torch.testing.assert_close(LLM(whole, **EXACT).embed(TEXTS), expected, atol=2e-5, rtol=0)
    assert (LLM(rounded).embed(TEXTS) * LLM(rounded, **EXACT).embed(TEXTS)).sum(1).min() > 0.999

    model = random_model(transformers.AutoModelForSequenceClassification, family, len(tokenizer))
    file = converted(tmp_path / "reranker", model, tokenizer, "f32")
    if family == "bert":
        with pytest.raises(UserError, match="pooler"):
            LLM(file)
    else:
        scores = [model(**tokenizer("looms", text, **limit, return_tensors="pt")).logits.item() for text in TEXTS]
        assert LLM(file, **EXACT).rerank("looms", TEXTS) == pytest.approx(scores, abs=2e-5)
    assert "not acted on" not in caplog.text


@pytest.mark.slow
@needs_converter
def test_qwen3_pools_its_last_token(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = random_model(transformers.AutoModelForCausalLM, "qwen3", len(tokenizer), num_key_value_heads=1, head_dim=32)
    (tmp_path / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Pooling", "path": ""}]))
    model.config.pooling_mode = "lasttoken"
    expected = embeddings(model.model, lambda text: tokenizer.encode(text)[:66], lambda rows: rows[-1])
    llm = LLM(converted(tmp_path, model, tokenizer, "f32"), **EXACT)
    torch.testing.assert_close(llm.embed(TEXTS), expected, atol=2e-5, rtol=0)
