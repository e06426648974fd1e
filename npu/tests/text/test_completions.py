"""For any prompt, a completion is the decoding of all tokens less that of the prompt, and offsets point at tokens."""

import json
import random
import re

import pytest
import sentencepiece
import transformers

from npu.tests import tiny
from npu.tests.text.saved_tokenizers import byte_level, new_llama, old_llama, save, save_sentencepiece
from treadle import LLM, Sampling
from treadle.cli import generate
from treadle.engine.sampling.logprobs import Scorer
from treadle.server.dialects.chat import Chat
from treadle.server.intake import Intake
from treadle.text.stream import TextStream
from treadle.text.tokenizer import load_tokenizer

PARTS = ["hi", " the", "cat", " ", " ", "   ", "\n", ".", "é", "語", "🙂", "語🙂", "\ufffd", "</s>", "<s></s>" * 3]
JSON = {"byte level": byte_level, "old Llama": old_llama, "new Llama": new_llama}


@pytest.fixture(params=[*JSON, "SentencePiece", "SentencePiece that joins spaces"])
def pair(request, tmp_path):
    """Treadle's tokenizer, and another program's way to decode."""
    if request.param in JSON:
        theirs = transformers.AutoTokenizer.from_pretrained(save(tmp_path, JSON[request.param]()))
        return load_tokenizer(tmp_path, None), lambda ids: theirs.decode(ids, skip_special_tokens=True)
    path = save_sentencepiece(tmp_path / "model", remove_extra_whitespaces="joins" in request.param)
    return load_tokenizer(tmp_path, path), sentencepiece.SentencePieceProcessor(model_file=str(path)).decode


def cases(tokenizer):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices(PARTS, k=rng.randint(1, 5)))

    space = [token_id for token_id in range(300) if tokenizer.token_bytes(token_id) == b" "][-1]
    for _ in range(500):
        prompt, answer = text(), tokenizer.encode(text(), False) + [space] * rng.randrange(3) + tokenizer.encode(text())
        if ids := tokenizer.encode(prompt):
            yield prompt, ids, answer


def streamed(tokenizer, prompt, answer):
    stream = TextStream(tokenizer, prompt)
    return "".join(stream.push([token_id], count == len(answer)) for count, token_id in enumerate(answer, 1))


def offsets(tokenizer, prompt, echo, tokens):
    scorer = Scorer(tokenizer, prompt, echo, 0)
    return [scorer.score(token_id, None).offset for token_id in tokens]


def check_offsets(tokenizer, text, tokens, starts):
    assert starts == sorted(starts), text
    for token_id, start in zip(tokens, starts, strict=True):
        if token_id < 3:  # A special token may have no text.
            continue
        spelt, there = tokenizer.token_bytes(token_id), text[start:].encode()
        inside = range(len(text[start : start + 1].encode()) or 1)
        is_found = any(there[skipped:].startswith(spelt) for skipped in inside)
        # SentencePiece adds a space where a text starts, which is in no text.
        may_add_space = not text[:start].strip(" ") or text[:start].endswith("s>")
        assert is_found or (may_add_space and there.startswith(spelt.removeprefix(b" "))), (text, spelt, start)


def test_a_completion_is_the_whole_less_the_prompt(pair):
    tokenizer, decode = pair
    for _, prompt, answer in cases(tokenizer):
        assert decode(prompt) + streamed(tokenizer, prompt, answer) == decode(prompt + answer)


def test_a_character_that_the_prompt_leaves_unfinished_goes_to_the_answer(pair):
    tokenizer, _ = pair
    ids = tokenizer.encode("hi☃ the")
    cut = len(tokenizer.encode("hi")) + 2
    assert streamed(tokenizer, ids[:cut], ids[cut:]) == "☃ the"


@pytest.mark.parametrize("as_ids", [False, True])
def test_offsets_point_at_their_tokens(pair, as_ids):
    tokenizer, _ = pair
    for text, prompt, answer in cases(tokenizer):
        if "  " in text and tokenizer.encode("a  a") == tokenizer.encode("a a"):
            text = re.sub(" +", " ", text)  # One token would stand for more than it spells.
        echo = tokenizer.decode(prompt, keep_special=True) if as_ids else text
        starts, completion = offsets(tokenizer, prompt, echo, prompt + answer), streamed(tokenizer, prompt, answer)
        check_offsets(tokenizer, echo, prompt, starts[: len(prompt)])
        own = offsets(tokenizer, prompt, None, answer)
        check_offsets(tokenizer, completion, answer, own)
        assert starts[len(prompt) :] == [len(echo) + start for start in own]


def test_a_prompt_that_opens_with_a_space(tmp_path):
    tokenizer, text = load_tokenizer(save(tmp_path, new_llama()), None), " the the the"
    ids = tokenizer.encode(text)
    assert offsets(tokenizer, ids, text, ids) == [0, 0, 4, 8]


def test_a_chats_reply_is_decoded_by_itself(tmp_path, capsys):
    save(tiny.write_model(tmp_path), new_llama(), chat_template=tiny.CHAT_TEMPLATE)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    bias = {theirs.convert_tokens_to_ids("▁the"): 100}
    llm = LLM(tmp_path)
    assert llm.generate("hi", Sampling(max_new_tokens=2, logit_bias=bias))[0].text == " the the"
    flags = ["--chat", "--json", "--logprobs=0", "--max-new-tokens=2", f"--logit-bias={json.dumps(bias)}"]
    generate.run([f"--model={tmp_path}", "--prompt=hi", *flags])
    output = json.loads(capsys.readouterr().out)
    assert output["text"] == theirs.decode(output["token_ids"]) == "the the"
    assert [each["offset"] for each in output["logprobs"]] == [0, 3]
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2, "logit_bias": bias}
    requests = Intake(llm._runtime).requests(Chat.model_validate_json(json.dumps(body)))
    assert "".join(piece.text for piece in llm._runtime.stream(requests)) == "the the"
