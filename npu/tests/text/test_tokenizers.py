"""A tokenizer's files mean what they mean to transformers."""

import json
import random

import pytest
import transformers

from npu.tests import tiny
from npu.tests.text.saved_tokenizers import (
    SPECIAL,
    byte_level,
    new_llama,
    old_llama,
    save,
    save_sentencepiece,
    with_both_ends,
)
from treadle import LLM, Sampling
from treadle.text.chat_template import ChatTemplate
from treadle.text.tokenizer import eos_ids, load_tokenizer
from treadle_common.errors import UserError


def listed(*tokens, first=300):
    flags = {"lstrip": False, "rstrip": False, "single_word": False, "normalized": False, "special": True}
    usual = {str(i): flags | {"content": name} for i, name in enumerate(SPECIAL)}
    return {"added_tokens_decoder": usual | {str(i): flags | token for i, token in enumerate(tokens, first)}}


LLAMA = {"tokenizer_class": "LlamaTokenizer"}
ADDED = listed({"content": "<|end|>"}, {"content": "<tool>", "special": False, "normalized": True})
SAVED = {
    "byte level": (byte_level, {}),
    "both ends": (with_both_ends, {}),
    "GPT-2 with a first space": (byte_level, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    "old Llama, no class of its own": (old_llama, {}),
    "old Llama": (old_llama, LLAMA),
    "old Llama, legacy": (old_llama, LLAMA | {"legacy": True}),
    "old Llama, not legacy": (old_llama, LLAMA | {"legacy": False}),
    "old Llama, no first space": (old_llama, LLAMA | {"add_prefix_space": False}),
    **{
        f"old Llama in {kind}": (old_llama, LLAMA | {"legacy": False, "files": {"config.json": {"model_type": kind}}})
        for kind in ("llama", "mistral", "ministral", "mixtral", "granitemoe")
    },
    "new Llama": (new_llama, {"tokenizer_class": "LlamaTokenizerFast", "legacy": False, "add_prefix_space": None}),
    "new Llama, legacy": (new_llama, LLAMA | {"legacy": True}),
    "a BOS in both files": (new_llama, LLAMA | {"add_bos_token": True}),
    "the post-processor wins": (new_llama, LLAMA | {"add_bos_token": False, "add_eos_token": True}),
    "listed tokens": (byte_level, ADDED),
    "listed tokens, Llama": (old_llama, LLAMA | ADDED | {"legacy": False}),
    "a listed token strips": (byte_level, listed({"content": "<|end|>", "lstrip": True, "rstrip": True})),
    "the list changes a flag": (byte_level, listed({"content": "</s>", "rstrip": True}, first=2)),
    "the list makes a token plain": (
        byte_level,
        listed({"content": "<unk>", "special": False}, first=0) | {"unk_token": None},
    ),
    "a token that is only named": (byte_level, {"eos_token": "<|end|>"}),
    "named as an object": (byte_level, {"eos_token": {"__type": "AddedToken", "content": "<|end|>"}}),
    "additional tokens": (byte_level, {"additional_special_tokens": ["<|end|>", "<tool>"]}),
    "extra tokens": (byte_level, {"extra_special_tokens": ["<tool>"]}),
    "extra tokens by name": (byte_level, {"extra_special_tokens": {"tool_token": "<tool>"}}),
    "split special tokens": (byte_level, {"split_special_tokens": True}),
    "added_tokens.json": (byte_level, {"files": {"added_tokens.json": {"<tool>": 301, "<|end|>": 300}}}),
    "the older map wins": (byte_level, {"files": {"special_tokens_map.json": {"eos_token": {"content": "<|end|>"}}}}),
    "the older map loses": (byte_level, ADDED | {"files": {"special_tokens_map.json": {"eos_token": "<|end|>"}}}),
}
PARTS = ["hi", " the", "cat", " ", "  ", "\n", ".", "é", "語", "🙂", *SPECIAL, "<|end|>", "<tool>"]


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("way", SAVED)
def test_each_way_of_saving(tmp_path, way, saved_again):
    make, settings = SAVED[way]
    folder = save(tmp_path, make(), chat_template=tiny.CHAT_TEMPLATE, **settings)
    if saved_again:
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder := tmp_path / "again")
    ours, theirs, rng = (
        load_tokenizer(folder, None),
        transformers.AutoTokenizer.from_pretrained(folder),
        random.Random(0),
    )
    for text in ["hi</s>\nhi", *("".join(rng.choices(PARTS, k=rng.randint(1, 8))) for _ in range(200))]:
        for flag in (False, True):
            assert ours.encode(text, flag) == (ids := theirs.encode(text, add_special_tokens=flag)), text
            assert ours.decode(ids, keep_special=flag) == theirs.decode(ids, skip_special_tokens=not flag), text
    assert eos_ids(folder, ours) == {theirs.eos_token_id}
    messages = [{"role": "user", "content": "hi"}]
    assert ChatTemplate(folder).render(messages) == theirs.apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize("make", [byte_level, lambda: old_llama(with_bos=False)])
def test_add_bos_token_is_honoured(tmp_path, make):
    ours = load_tokenizer(save(tmp_path, make(), add_bos_token=True), None)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs.add_bos_token = True  # Since version 5 it drops the key as it reads the file.
    assert ours.encode("hi") == theirs.encode("hi") == [1, *ours.encode("hi", add_special_tokens=False)]


def test_a_byte_level_tokenizer_that_names_llamas_class_stays_as_it_is(tmp_path):
    ours = load_tokenizer(save(tmp_path, byte_level(), legacy=True, **LLAMA), None)
    assert ours.encode("the cat 語") == byte_level().encode("the cat 語").ids


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (listed({"content": "<tool>"}, first=305), "'<tool>' has the id 305, and by tokenizer.json 300"),
        ({"added_tokens_decoder": {"x": {"content": "a"}}}, "must have token ids"),
        ({"added_tokens_decoder": {"300": {}}}, "300: content is missing"),
        ({"add_bos_token": "yes"}, "add_bos_token must be true or false"),
    ],
)
def test_faults_are_named(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        load_tokenizer(save(tmp_path, byte_level(), **settings), None)


@pytest.mark.parametrize("is_sentencepiece", [False, True])
def test_every_files_end_tokens_count(tmp_path, is_sentencepiece):
    files = {"config.json": {"eos_token_id": 7, "text_config": {"eos_token_id": 8}}}
    save(tmp_path, byte_level(), files)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 10]}))
    tokenizer = load_tokenizer(tmp_path, save_sentencepiece(tmp_path / "model") if is_sentencepiece else None)
    assert eos_ids(tmp_path, tokenizer) == {2, 7, 8, 9, 10}


def test_a_grammar_works_though_the_model_lacks_some_added_tokens(tmp_path):
    save(tiny.write_model(tmp_path), byte_level(), sep_token="<a>", pad_token="<b>", mask_token="<c>")
    assert LLM(tmp_path).generate("hi", Sampling(regex="the cat"))[0].text == "the cat"
