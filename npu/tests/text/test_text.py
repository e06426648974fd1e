import json
import random

import pytest
import sentencepiece
import tokenizers

from npu.tests import tiny
from treadle.text.chat_template import ChatTemplate
from treadle.text.stream import Stops, TextStream
from treadle.text.tokenizer import load_tokenizer
from treadle_common.errors import UserError


def write_sentencepiece_style(folder):
    """Llama 2's pipeline: a first space is dropped, and unknown characters become a token for each byte."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁abc") + ["▁a", "ab"]
    model = tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a"), ("a", "b")], byte_fallback=True)
    tokenizer, normalizers, decoders = tokenizers.Tokenizer(model), tokenizers.normalizers, tokenizers.decoders
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(params=[tiny.write_tokenizer, write_sentencepiece_style])
def tokenizer(request, tmp_path):
    request.param(tmp_path)
    return load_tokenizer(tmp_path, None)


def stream(tokenizer, prompt, answer, stops=(), cut=0):
    prompt_ids, ids = tokenizer.encode(prompt), tokenizer.encode(prompt + answer)
    ids = ids[len(prompt_ids) : len(ids) - cut]
    text_stream, stopping, pieces = TextStream(tokenizer, prompt_ids), Stops(stops), []
    for index, token_id in enumerate(ids):
        is_last = index + 1 == len(ids)
        pieces.append(stopping.push(text_stream.push([token_id], is_last), is_last))
        if stopping.found:
            break
    return pieces


@pytest.mark.parametrize("seed", range(20))
def test_pieces_join_to_the_text_and_split_no_character(tokenizer, seed):
    rng = random.Random(seed)
    answer = "".join(rng.choices("ab c é語🙂\n", k=30))
    assert "".join(stream(tokenizer, rng.choice(["c", "語", "c🙂"]), answer)) == answer


def test_a_character_comes_as_soon_as_it_is_whole(tokenizer):
    assert stream(tokenizer, "c", "語c") == ["", "", "語", "c"]


def test_a_character_cut_by_the_limit_is_marked(tokenizer):
    assert "".join(stream(tokenizer, "c", "c語", cut=2)) == "c\ufffd"


def pushed(tokenizer, ids):
    text_stream = TextStream(tokenizer, tokenizer.encode("c"))
    return "".join(text_stream.push([token_id], index + 1 == len(ids)) for index, token_id in enumerate(ids))


def byte_ids(tokenizer, raw):
    ids = {tokenizer.token_bytes(token_id): token_id for token_id in range(256)}
    return [ids[bytes([byte])] for byte in raw]


@pytest.mark.parametrize("run", [b"\xff", b"\x80", b"\xe8", None], ids=["invalid", "tail", "lead", "padding id"])
def test_a_long_run_that_makes_no_character_takes_linear_work(tokenizer, run, monkeypatch):
    ids = (byte_ids(tokenizer, run) if run else [9999]) * 2000 + tokenizer.encode("ac")[-1:]
    lengths, decode = [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **kept: lengths.append(len(ids)) or decode(ids, **kept))
    assert pushed(tokenizer, ids) == ("\ufffd" * 2000 if run else "") + "c"
    assert sum(lengths) < 50 * len(ids)


def test_characters_among_invalid_bytes_come_out_as_python_decodes_them(tmp_path):
    tiny.write_tokenizer(tmp_path)
    tokenizer, rng = load_tokenizer(tmp_path, None), random.Random(0)
    parts = [b"\xff", b"\x80", b"\xe8", b"\xf0\x9f\x99", "\ufffd".encode(), "語".encode(), "🙂".encode()]
    raw = b"".join(rng.choices(parts, weights=[9, 9, 9, 9, 9, 1, 1], k=5000))
    assert pushed(tokenizer, byte_ids(tokenizer, raw)) == raw.decode(errors="replace")


@pytest.mark.parametrize(
    ("answer", "stops", "text"),
    [
        ("cc DEFGHIJ c", ["DEFGHIJ"], "cc "),
        ("c DEF DEFG", ["DEFGH"], "c DEF DEFG"),
        ("cxxxy", ["xxy"], "cx"),
        ("c語🙂c", ["🙂"], "c語"),
        ("cwxyz", ["wxyz", "xy"], "cw"),
        ("cab", ["b"], "ca"),
    ],
)
def test_no_part_of_a_stop_string_leaks(tokenizer, answer, stops, text):
    assert "".join(stream(tokenizer, "c", answer, stops)) == text


def test_tokens_spell_their_bytes(tokenizer):
    text = "c" + "".join(map(chr, range(1, 400))) + " a語🙂"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))).lstrip(b" ") == text.encode()
    assert tokenizer.token_bytes(9999) == b""


def test_a_long_text_is_encoded_as_a_short_one(tokenizer):
    ids = tokenizer.encode("ab é" * 5000)
    assert (ids[:4], tokenizer.decode(ids)) == (tokenizer.encode("ab é")[:4], "ab é" * 5000)


def test_a_sentencepiece_model_spells_its_tokens(tmp_path):
    with (tmp_path / "model").open("wb") as file:
        options = {"vocab_size": 264, "byte_fallback": True, "model_type": "bpe", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["ab c"]), model_writer=file, **options)
    tokenizer = load_tokenizer(tmp_path, tmp_path / "model")
    ids = tokenizer.encode("ab 語")
    assert b"".join(map(tokenizer.token_bytes, ids)) == " ab 語".encode()
    assert [tokenizer.decode([1, *ids, 2], keep) for keep in (False, True)] == ["ab 語", "<s>ab 語</s>"]


def template(folder, source, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source, **settings}))
    return ChatTemplate(folder)


USER = [{"role": "user", "content": "{{ 1 + 1 }} <é>"}]


def test_messages_stay_text(tmp_path):
    source = "{{ bos_token }}{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}"
    assert template(tmp_path, source, bos_token={"content": "<s>"}).render(USER) == '<s>"{{ 1 + 1 }} <é>"'


def test_a_template_changes_only_its_own_copy(tmp_path):
    source = "{% set _ = messages.pop().clear(), tools[0].tags.append(1), seen.append(1) %}{{ messages, tools, seen }}"
    changing, messages, tools, variables = template(tmp_path, source), [{"role": "user"}], [{"tags": []}], {"seen": []}
    assert [changing.render(messages, tools, True, variables) for _ in range(2)] == ["([], [{'tags': [1]}], [1])"] * 2
    assert (messages, tools, variables) == ([{"role": "user"}], [{"tags": []}], {"seen": []})


def test_the_templates_own_file_wins_however_it_was_saved(tmp_path):
    (tmp_path / "chat_template.jinja").write_bytes("\ufeffa\r\nb".encode())
    assert template(tmp_path, "old").render(USER) == "a\nb"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no chat template"),
        ("{% if %}", "broken at line 1"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append.__self__.x }}", "unsafe"),
        ("{{ strftime_now.__globals__.x }}", "unsafe"),
        ("{% include 'tokenizer_config.json' %}", "no loader"),
        ("{{ range(10 ** 6) }}", "Range too big"),
        ("{% for m in messages %}{{ messages.extend(messages) }}{% endfor %}", "more than 100000 items"),
    ],
)
def test_template_faults(tmp_path, source, message):
    with pytest.raises(UserError, match=message):
        template(tmp_path, source).render(USER)
