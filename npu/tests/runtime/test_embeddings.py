"""Embedding and reranking models, against sentence-transformers and transformers."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

from npu.tests.server.served import serving
from treadle import LLM, UserError
from treadle.config.json_file import Config
from treadle.config.plan import Plan
from treadle.model.families import read_spec
from treadle.model.layers.kind import Shard

SENTENCE = "a treadle is the lever worked by foot before electric motors it drove looms lathes and sewing machines"
WORDS = SENTENCE.split()
# Past a page, past a span of the attention kernel, past the limit, and far past it.
TEXTS = [" ".join(WORDS[(i * i + n) % len(WORDS)] for i in range(n)) for n in (1, 14, 15, 70, 280, 400, 9000)]
TEXTS += ["", "  The Lever, na\u00efve\r\n"]
QUERY, LIMIT = "the foot drove looms", 300
EXACT = {"quant": "none", "dtype": "float32"}
SHAPE = {"hidden_size": 60, "num_attention_heads": 3, "intermediate_size": 100, "num_hidden_layers": 2}
FAMILIES = {
    "bert": {},
    "roberta": {"type_vocab_size": 1, "layer_norm_eps": 1e-3},
    "xlm-roberta": {"type_vocab_size": 1, "hidden_act": "gelu_new"},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 24},
}


def write(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def checkpoint(folder, family, pooling="mean", normalize=True):
    """With no pooling, a reranker."""
    vocabulary = {word: i for i, word in enumerate(["[CLS]", "[PAD]", "[SEP]", "[UNK]", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", model_max_length=LIMIT, model_input_names=inputs
    ).save_pretrained(folder)
    sizes = {"vocab_size": len(vocabulary), "max_position_embeddings": 310, "pad_token_id": 1, "num_labels": 1}
    config = transformers.AutoConfig.for_model(family, **SHAPE, **sizes, **FAMILIES[family])
    torch.manual_seed(0)
    model = (transformers.AutoModel if pooling else transformers.AutoModelForSequenceClassification).from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float(name.lower().endswith("norm.weight")), 0.15)
    model.save_pretrained(folder)
    if pooling:
        kinds = [("Transformer", ""), ("Pooling", "1_Pooling"), *[("Normalize", "2_Normalize")] * normalize]
        modules = [{"name": kind, "path": at, "type": f"sentence_transformers.models.{kind}"} for kind, at in kinds]
        write(folder / "modules.json", modules)
        write(folder / "1_Pooling/config.json", {"embedding_dimension": 60, "pooling_mode": pooling})
        write(folder / "sentence_bert_config.json", {"max_seq_length": LIMIT, "do_lower_case": True})
        write(folder / "config_sentence_transformers.json", {"prompts": {"query": "sewing machines "}})
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("reranker"), "bert", pooling=None)


def their_embeddings(folder, texts=TEXTS, **asked):
    import sentence_transformers

    model = sentence_transformers.SentenceTransformer(str(folder), device="cpu")
    return model.encode(texts, convert_to_tensor=True, **asked)


def their_scores(folder, query, texts):
    import sentence_transformers

    model = sentence_transformers.CrossEncoder(str(folder), device="cpu")
    return model.predict([(query, text) for text in texts], activation_fn=torch.nn.Identity()).tolist()


def treadle(*argv):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "treadle.cli.main", *map(str, argv)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_an_encoder_and_a_reranker_agree_with_transformers(bert, reranker):
    tokenize = transformers.AutoTokenizer.from_pretrained(bert)
    encoder = transformers.AutoModel.from_pretrained(bert)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(reranker)
    texts, asked = TEXTS[:6], {"truncation": True, "return_tensors": "pt"}
    with torch.no_grad():
        means = torch.cat([encoder(**tokenize(text, **asked)).last_hidden_state.mean(1) for text in texts])
        scores = [classifier(**tokenize(QUERY, text, **asked)).logits.item() for text in texts]
    torch.testing.assert_close(LLM(bert, **EXACT).embed(texts), torch.nn.functional.normalize(means), atol=2e-5, rtol=0)
    assert LLM(reranker, **EXACT).rerank(QUERY, texts) == pytest.approx(scores, abs=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "pooling", "normalize"),
    [
        ("bert", "mean", True),
        ("bert", "lasttoken", False),
        ("roberta", "cls", False),
        ("xlm-roberta", "max", True),
        ("qwen3", "lasttoken", True),
    ],
)
def test_embeddings_agree_with_sentence_transformers(tmp_path, family, pooling, normalize):
    folder = checkpoint(tmp_path, family, pooling, normalize)
    plain, prompted = their_embeddings(folder), their_embeddings(folder, prompt_name="query")
    for backend in ("cpu", "reference"):
        llm = LLM(folder, backend=backend, max_step_tokens=64, **EXACT)
        torch.testing.assert_close(llm.embed(TEXTS), plain, atol=2e-5, rtol=0)
        torch.testing.assert_close(llm.embed(TEXTS, prompt_name="query"), prompted, atol=2e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_scores_agree_with_sentence_transformers(tmp_path, family):
    folder = checkpoint(tmp_path, family, pooling=None)
    for query in (QUERY, TEXTS[4]):
        expected = their_scores(folder, query, TEXTS)
        for backend in ("cpu", "reference"):
            assert LLM(folder, backend=backend, **EXACT).rerank(query, TEXTS) == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("precision", [{}, EXACT])
def test_a_text_has_the_same_bits_in_any_company(bert, precision, caplog):
    llm = LLM(bert, threads=1, **precision)
    assert "plain torch" not in caplog.text
    alone = torch.cat([llm.embed(text) for text in TEXTS])
    for options in ({"threads": 2, "max_step_tokens": 2000}, {"exe_mode": "eager", "max_batch_size": 2}):
        other = LLM(bert, **precision, **options)
        assert torch.equal(other.embed(TEXTS[::-1]).flip(0), alone)
        assert torch.equal(other.embed(TEXTS[4]), alone[4:5])


def test_token_ids_dimensions_and_long_lists(bert):
    llm = LLM(bert)
    whole = llm.embed(QUERY)
    assert torch.equal(llm.embed([llm.encode(QUERY)]), whole)
    torch.testing.assert_close(llm.embed(QUERY, dimensions=7), torch.nn.functional.normalize(whole[:, :7]))
    assert torch.equal(llm.embed([*["a"] * 1100, QUERY])[-1:], whole)
    assert llm.embed([]).shape == (0, 60)


def test_what_does_not_apply_is_refused(bert, reranker):
    llm = LLM(bert)
    for call, words in [
        (lambda: llm.generate("a"), "embedding model, and cannot generate"),
        (lambda: llm.logits("a"), "cannot generate"),
        (lambda: llm.rerank("a", ["a"]), "gives no scores"),
        (lambda: LLM(reranker).embed("a"), "is a reranker"),
        (lambda: LLM(reranker).rerank("a", [3]), "text 1 must be a string"),
        (lambda: llm.embed("a", dimensions=61), "dimensions must be"),
        (lambda: llm.embed("a", prompt_name="passage"), "the model has query"),
        (lambda: llm.embed([*["a"] * 1100, None]), "text 1101 must be"),
        (lambda: llm.embed([[1] * 301]), "301 tokens"),
        (lambda: llm.embed([[99]]), "token id 99"),
        (lambda: llm.embed("\ud800"), "not valid Unicode"),
        (lambda: read_spec(Config.read(bert / "config.json")).shard(Shard(Plan(world_size=2), 0)), "one rank"),
        (lambda: LLM(bert, next_n=2), "drafting"),
        (lambda: LLM(bert, kv_cache_dtype="int8"), "--kv-cache-dtype"),
    ]:
        with pytest.raises(UserError, match=words):
            call()


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "not by weightedmean"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], "Dense"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ("config.json", {"architectures": ["BertForSequenceClassification"], "num_labels": 3}, "has 3"),
    ],
)
def test_what_a_file_asks_for_and_is_not_implemented_is_refused(bert, tmp_path, file, change, words):
    folder = shutil.copytree(bert, tmp_path / "model")
    stated = json.loads((folder / file).read_text())
    write(folder / file, stated + change if isinstance(stated, list) else stated | change)
    with pytest.raises(UserError, match=words):
        LLM(folder)


def test_a_causal_model_pools_only_by_its_last_token(tmp_path):
    with pytest.raises(UserError, match="only by lasttoken"):
        LLM(checkpoint(tmp_path, "qwen3", "mean"))
    (tmp_path / "modules.json").unlink()
    write(tmp_path / "config.json", json.loads((tmp_path / "config.json").read_text()) | {"tie_word_embeddings": True})
    with pytest.raises(UserError, match="is a language model"):
        LLM(tmp_path).embed("a")


@pytest.mark.slow
def test_the_commands(bert, reranker, tmp_path):
    assert not treadle("convert", "--model", bert, "--output-dir", tmp_path / "int8").returncode
    assert not treadle("build", "--checkpoint-dir", tmp_path / "int8", "--output-dir", tmp_path / "engine").returncode
    (tmp_path / "texts").write_bytes(f"\ufeff{TEXTS[1]}\r\n\r\n{TEXTS[5]}\r\n".encode())
    done = treadle("embed", "--model", tmp_path / "engine", "--prompt-file", tmp_path / "texts")
    rows = [json.loads(line)["embedding"] for line in done.stdout.splitlines()]
    assert rows == LLM(bert).embed([TEXTS[1], TEXTS[5]]).tolist(), done.stderr
    done = treadle("embed", "--model", reranker, "--query", QUERY, "--prompt", TEXTS[1])
    assert [json.loads(done.stdout)["score"]] == LLM(reranker).rerank(QUERY, TEXTS[1])
    assert "cannot generate" in treadle("generate", "--model", bert, "--prompt", "a").stderr


@pytest.mark.slow
def test_the_routes(bert, reranker):
    llm, scores = LLM(bert), LLM(reranker).rerank(QUERY, TEXTS)
    with serving(bert) as served:
        for asked in ({}, {"encoding_format": "float"}, {"dimensions": 7}):  # The client's default is base64.
            reply = served.client.embeddings.create(model=served.name, input=TEXTS, **asked)
            assert [each.embedding for each in reply.data] == llm.embed(
                TEXTS, dimensions=asked.get("dimensions")
            ).tolist()
        reply = served.client.embeddings.create(model=served.name, input=llm.encode(QUERY))
        assert ([reply.data[0].embedding], reply.usage.prompt_tokens) == (llm.embed(QUERY).tolist(), 6)
        for wrong in ([], [[]], [[99]], [1] * 301, [True], ["a"] * 2049):
            assert served.ask("/v1/embeddings", {"input": wrong})[0] == 400
        assert "cannot generate" in served.ask("/v1/completions", {"prompt": "a"})[1]["error"]["message"]
        assert served.ask("/v1/rerank", {"query": "a", "documents": ["a"]})[0] == 400
        assert served.is_idle()
    with serving(reranker) as served:
        documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
        results = served.ask("/v1/rerank", {"query": QUERY, "documents": documents, "top_n": 3})[1]["results"]
        best = torch.tensor(scores).sigmoid().topk(3)
        assert [each["document"]["text"] for each in results] == [TEXTS[index] for index in best.indices]
        assert [each["relevance_score"] for each in results] == pytest.approx(best.values.tolist())
