"""Drafts change the speed, and never a token."""

import json
import random

import pytest
import torch

from npu.tests import tiny
from treadle import LLM, Sampling, UserError
from treadle.backends.cpu.sampling import Sampler
from treadle.backends.step import Result
from treadle.config.options import Options
from treadle.engine.drafting import model as drafting
from treadle.runtime import export
from treadle.runtime.settings import resolve
from treadle.runtime.source import open_source

PROMPTS = [tiny.tokens(9) * 4, tiny.tokens(33, seed=1), [5]]


def bend(tensors):
    """Near enough to be right often, and wrong often."""
    tensors["lm_head.weight"] += 0.03 * torch.randn(301, 78, generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {
        "model": tiny.write_model(root / "model"),
        "draft": tiny.write_model(root / "draft", edit=bend),
        "mtp": tiny.write_model(root / "mtp", "deepseek_v3", num_nextn_predict_layers=1, edit=tiny.few_words),
    }


@pytest.mark.parametrize(
    "limits",
    [{}, {"max_step_tokens": 5}, {"max_context": 64, "kv_cache_bytes": 45_000}],
    ids=["roomy", "chunks", "tight"],
)
@pytest.mark.parametrize("drafter", ["model", "mtp", "lookup"])
def test_the_tokens_are_those_of_plain_decoding(folders, drafter, limits):
    folder = folders["model" if drafter == "model" else "mtp"]
    plain = LLM(folder, threads=1, **limits)
    llm = LLM(folder, threads=1, next_n=3, drafter=drafter, draft_model_path=folders["draft"], **limits)
    rng = random.Random(0)
    for _ in range(6):
        chance = rng.choice([{}, {"temperature": 0.3, "top_k": 3, "seed": rng.randrange(99)}])
        text = plain.generate(PROMPTS[:1], Sampling(max_new_tokens=40, **chance))[0].text
        at = rng.randrange(len(text))
        samplings = [
            Sampling(max_new_tokens=rng.randint(1, 70), stop=text[at : at + 6] * rng.randint(0, 1) or (), **chance)
            for _ in PROMPTS
        ]
        assert llm.generate(PROMPTS, samplings) == plain.generate(PROMPTS, samplings)
    assert 0 < llm._runtime.engine.accepted < llm._runtime.engine.drafted
    assert llm._runtime.engine.steps < plain._runtime.engine.steps
    assert llm._runtime.engine.load().free_blocks == llm._runtime.engine.load().blocks


def test_no_request_is_preempted_for_a_draft(folders):
    three_pages = 3 * sum(LLM(folders["model"])._runtime.placement.block_bytes.values())
    llm = LLM(folders["model"], threads=1, next_n=7, kv_cache_bytes=three_pages)
    llm.generate([tiny.tokens(10), tiny.tokens(15, seed=1)], Sampling(max_new_tokens=5, ignore_eos=True))
    assert llm._runtime.engine.load().preemptions == 0


def test_nothing_is_drafted_past_the_last_token(folders):
    llm = LLM(folders["model"], threads=1, next_n=7, draft_model_path=folders["model"])
    assert len(llm.generate([[5]], Sampling(max_new_tokens=4, ignore_eos=True))[0].token_ids) == 4
    assert (llm._runtime.engine.drafted, llm._runtime.engine.steps) == (2, 2)


def test_nothing_after_an_accepted_eos_is_returned(folders, tmp_path):
    ids = LLM(folders["model"], threads=1).generate([[5]], Sampling(max_new_tokens=12))[0].token_ids
    tiny.write_model(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ids[3]}))
    llm = LLM(tmp_path, threads=1, next_n=7, draft_model_path=tmp_path)
    assert llm.generate([[5]])[0].token_ids == ids[:4]
    assert llm._runtime.engine.steps == 2


def test_a_model_accepts_all_its_own_drafts_through_chunks_and_shared_pages(folders):
    llm = LLM(folders["model"], threads=1, next_n=4, draft_model_path=folders["model"], max_step_tokens=20)
    for seed in range(2):
        llm.generate(PROMPTS[:1], Sampling(max_new_tokens=41, temperature=1.0, seed=seed, ignore_eos=True))
    assert llm._runtime.engine.load().reused_tokens
    assert llm._runtime.engine.accepted == llm._runtime.engine.drafted == 64


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_mtp_drafts_against_transformers(folders, monkeypatch, backend):
    import transformers
    from transformers.modeling_layers import MtpModel

    seen, draft = [], drafting.ModelDrafter.draft
    monkeypatch.setattr(Sampler, "result", lambda self, draws: Result(self._logits[: len(draws)]))
    monkeypatch.setattr(drafting, "sample", lambda logits, _: seen[-1][1].append(logits.copy()) or int(logits.argmax()))

    def spy(self, batch):
        seen.append((list(batch[0].request.token_ids), []))
        draft(self, batch)

    monkeypatch.setattr(drafting.ModelDrafter, "draft", spy)
    llm = LLM(folders["mtp"], threads=1, next_n=2, quant="none", dtype="float32", backend=backend, max_step_tokens=20)
    llm.generate(PROMPTS[1:2], Sampling(max_new_tokens=14, temperature=0.3, seed=0, ignore_eos=True))
    assert llm._runtime.engine.accepted

    model = transformers.AutoModelForCausalLM.from_pretrained(
        folders["mtp"], dtype=torch.float32, experts_implementation="eager"
    )
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    mtp = MtpModel.from_pretrained(model).eval()
    for tokens, rows in filter(lambda each: each[1], seen):
        with torch.no_grad():
            ids = torch.tensor([tokens])
            states = model.model(ids[:, :-1]).last_hidden_state
            for row in rows:
                after = mtp.forward_layer(0, states, torch.arange(1, ids.shape[1])[None], None, input_ids=ids[:, 1:])
                expected = mtp.shared_head(after)[0, -1]
                torch.testing.assert_close(torch.from_numpy(row), expected, atol=2e-4, rtol=0)
                ids, states = torch.cat([ids, expected.argmax().view(1, 1)], 1), torch.cat([states, after[:, -1:]], 1)


def test_a_checkpoint_and_an_engine_keep_the_mtp_layer(folders, tmp_path):
    export.convert(open_source(folders["mtp"]), tmp_path / "checkpoint", resolve(Options(model=folders["mtp"])))
    export.build(open_source(tmp_path / "checkpoint"), tmp_path / "engine", resolve(Options(model=folders["mtp"])))
    counts = []
    for folder in (folders["mtp"], tmp_path / "checkpoint", tmp_path / "engine"):
        llm = LLM(folder, threads=1, next_n=2, drafter="mtp")
        counts.append((llm.generate(PROMPTS, Sampling(max_new_tokens=30)), llm._runtime.engine.accepted))
    assert counts[0] == counts[1] == counts[2]


def test_a_copy_without_its_mtp_layer_still_loads(tmp_path):
    def drop(tensors):
        for name in [name for name in tensors if name.startswith("model.layers.2.")]:
            del tensors[name]

    tiny.write_model(tmp_path, "deepseek_v3", num_nextn_predict_layers=1, edit=drop)
    assert LLM(tmp_path, next_n=1)._runtime.drafter == "lookup"
    with pytest.raises(UserError, match="has no MTP layer"):
        LLM(tmp_path, next_n=1, drafter="mtp")


def test_a_draft_model_with_another_tokenizer_is_refused(folders, tmp_path):
    path = tiny.write_model(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(UserError, match="another tokenizer"):
        LLM(folders["model"], next_n=1, draft_model_path=tmp_path)
