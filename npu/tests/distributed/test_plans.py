"""Real ranks under many plans, against one rank."""

import functools
import json
import os
import sys

import pytest
import torch

from npu.tests import tiny
from npu.tests.distributed import rank_program
from treadle import LLM, UserError
from treadle.config import options as config
from treadle.config.json_file import Config
from treadle.config.plan import Plan
from treadle.model.families import read_spec
from treadle.model.layers.kind import Shard
from treadle.runtime import export
from treadle.runtime.memory import Precision
from treadle.runtime.settings import resolve
from treadle.runtime.source import open_source
from treadle_launcher import Options, launch, make_plan

EIGHT_HEADS = {"num_attention_heads": 8}
MODELS = {
    "dense": ("llama", EIGHT_HEADS | {"attention_bias": True, "mlp_bias": True, "intermediate_size": 150}),
    "odd": ("qwen3", {"num_attention_heads": 12, "num_key_value_heads": 3}),
    "uneven": ("llama", {"num_attention_heads": 9, "num_key_value_heads": 3}),
    "moe": ("granitemoe", {"num_local_experts": 8, "num_attention_heads": 4, "hidden_size": 88}),
    "latent": ("deepseek_v3", EIGHT_HEADS | {"num_key_value_heads": 8, "num_nextn_predict_layers": 1}),
    "grok": ("grok-1", EIGHT_HEADS | {"num_experts": 8}),
    "windowed": ("gemma3_text", {}),
    "hybrid": ("qwen3_5_text", {}),
}
FLOAT, INT8 = {"quant": "none", "dtype": "float32"}, {"quant": "int8"}
TOKENS = ("greedy", "seeded", "scored")
KINDS = ("attn", "dense", "moe", "shared", "embed", "lmhead")
MICRO = "model_config.custom_params.micro_batch_mode="

# Ranks, model, the TP sizes in the order of KINDS, keywords, and more of the recipe.
CASES = {
    "dense-dp2": (2, "dense", "111111", FLOAT),
    "dense-tp2": (2, "dense", "221122", FLOAT),
    "dense-tp2-eager": (2, "dense", "121121", FLOAT | {"exe_mode": "eager"}),
    "dense-tp2-int8": (2, "dense", "221122", INT8),
    "odd-tp2": (2, "odd", "211112", FLOAT),
    "uneven-tp2": (2, "uneven", "221111", FLOAT),
    "moe-ep2": (2, "moe", "111111", FLOAT),
    "moe-tp2": (2, "moe", "112111", FLOAT),
    "moe-reference": (2, "moe", "111122", FLOAT | {"backend": "reference"}),
    "latent-ep2-micro": (2, "latent", "111122", FLOAT, MICRO + "1"),
    "latent-sp2-micro": (2, "latent", "221222", FLOAT, MICRO + "2"),
    "latent-mtp-micro": (2, "latent", "111122", FLOAT | {"next_n": 2}, MICRO + "1"),
    "dense-draft-model": (2, "dense", "121112", FLOAT | {"next_n": 3, "draft_model_path": "odd"}),
    "windowed-tp2": (2, "windowed", "221122", FLOAT | {"max_step_tokens": 16}),
    "hybrid-tp2": (2, "hybrid", "221122", FLOAT | {"next_n": 2, "draft_model_path": "windowed"}),
    "hybrid-dp2-micro": (2, "hybrid", "121112", FLOAT | {"max_step_tokens": 16}, MICRO + "1"),
    "hybrid-tp2-int8": (2, "hybrid", "221111", INT8),
    "dense-tp4": (4, "dense", "441144", FLOAT),
    "dense-mixed": (4, "dense", "241124", FLOAT | {"max_step_tokens": 16}),
    "dense-tp4-int8": (4, "dense", "441111", INT8),
    "moe-ep4": (4, "moe", "111141", FLOAT),
    "moe-ep2-tp2": (4, "moe", "212112", FLOAT),
    "latent-tp4": (4, "latent", "444444", FLOAT),
    "latent-mixed": (4, "latent", "242412", FLOAT | {"next_n": 1}),
    "grok-tp8": (8, "grok", "818188", FLOAT),
    "grok-ep8": (8, "grok", "811111", FLOAT),
}
OTHERS = {
    "invariance": ("invariance", 4, "latent", "242412", INT8),
    "invariance-micro": ("invariance", 2, "latent", "111122", INT8, MICRO + "1"),
    "invariance-hybrid": ("invariance", 4, "hybrid", "241124", INT8),
    "calls": ("calls", 2, "moe", "111111", FLOAT),
}
ENGINES = "dense-tp2-int8", "hybrid-tp2-int8"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: str(tiny.write_model(root / name, family, **sizes)) for name, (family, sizes) in MODELS.items()}


def keywords_for(folders, ranks, model, sizes, keywords, *more):
    plan = [f"parallel_config.{kind}_tp_size={size}" for kind, size in zip(KINDS, sizes, strict=True)]
    keywords = {name: folders.get(value, value) for name, value in keywords.items()}
    return {"model": folders[model], "set": [f"parallel_config.world_size={ranks}", *plan, *more], **keywords}


@pytest.fixture(scope="module")
def results(folders, tmp_path_factory):
    """Every rank's results of all the cases with that many ranks."""

    @functools.cache
    def run(ranks):
        folder = tmp_path_factory.mktemp(f"ranks{ranks}")
        cases = {name: ("answers", *case) for name, case in CASES.items()} | OTHERS
        cases = {name: (case[0], keywords_for(folders, *case[1:])) for name, case in cases.items() if case[1] == ranks}
        for name in ENGINES if ranks == 2 else ():
            keywords, checkpoint, engine = cases[name][1], folder / f"{name}.checkpoint", folder / f"{name}.engine"
            settings = resolve(config.Options(**keywords))
            export.convert(open_source(settings.model), checkpoint, settings)
            export.build(open_source(checkpoint), engine, settings)
            cases[checkpoint.name] = "answers", keywords | {"model": str(checkpoint)}
            cases[engine.name] = "answers", {"model": str(engine)}
            cases["released"] = "released", {"model": str(rank_program.RELEASED / "engine_v2_ranks")}
        (folder / "cases.json").write_text(json.dumps(cases))
        options = Options(accelerator="cpu", devices=str(ranks), module=True, python=sys.executable)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return launch(make_plan([rank_program.__name__, str(folder)], options, environment=environment)), folder

    def load(ranks):
        outcome, folder = run(ranks)
        assert outcome.exit_code == 0, outcome.report
        return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]

    return load


@pytest.mark.parametrize("name", CASES)
def test_every_rank_gets_one_ranks_answers(folders, results, name):
    ranks, model, _, keywords, *_ = CASES[name]
    formats = {key: keywords[key] for key in keywords.keys() & {"quant", "dtype"}}
    expected = rank_program.answers(LLM(folders[model], threads=1, **formats))
    first, *others = (each[name] for each in results(ranks))
    for other in others:
        assert torch.equal(other["logits"], first["logits"])
        assert [other[key] for key in TOKENS] == [first[key] for key in TOKENS]
    if formats == INT8:
        # A slice's inputs are rounded apart from the rest, so only the size of the error can agree.
        exact = LLM(folders[model], threads=1, **FLOAT).logits(rank_program.PROMPT)
        assert (first["logits"] - exact).norm() < 1.3 * (expected["logits"] - exact).norm()
    else:
        torch.testing.assert_close(first["logits"], expected["logits"], atol=1e-4, rtol=0)
        assert [first[key] for key in TOKENS] == [expected[key] for key in TOKENS]


@pytest.mark.parametrize("kind", ["checkpoint", "engine"])
@pytest.mark.parametrize("name", ENGINES)
def test_converted_slices_are_the_same_bits(results, kind, name):
    found = results(2)[0]
    assert torch.equal(found[f"{name}.{kind}"]["logits"], found[name]["logits"])


def test_a_released_engine_for_two_ranks_still_opens(results):
    """The logits are transformers' for the unquantised model."""
    expected = torch.tensor(json.loads((rank_program.RELEASED / "expected.json").read_text())["logits"])
    assert (results(2)[1]["released"][:, : expected.shape[1]] - expected).std() < 0.1 * expected.std()


def test_an_engine_refuses_another_plan():
    with pytest.raises(UserError, match="is an engine for world_size 2, attn_tp_size 2"):
        LLM(rank_program.RELEASED / "engine_v2_ranks", set=["parallel_config.world_size=2"])


@pytest.mark.parametrize("name", ["invariance", "invariance-micro", "invariance-hybrid"])
def test_the_company_changes_no_bit(results, name):
    assert torch.equal(*results(OTHERS[name][1])[0][name])


def test_ranks_may_ask_for_different_things(folders, results):
    expected = rank_program.answers(LLM(folders["moe"], threads=1, **FLOAT))["greedy"]
    for rank, found in enumerate(each["calls"] for each in results(2)):
        assert (found["own"], found["after"]) == (expected[:rank], expected[0])
        assert found["error"].startswith("rank 1: prompt 2 has the token id 999")
        assert [found[str(closers)] for closers in ({rank}, {1 - rank}, {0, 1})] == [1, 9, 1]


def test_ranks_on_one_machine_listen_on_loopback(results):
    assert [each["calls"]["listening"] for each in results(2)] == [{"127.0.0.1"}] * 2


def test_llm_starts_no_ranks(folders):
    with pytest.raises(UserError, match="world_size is 2, and only this process was started"):
        LLM(folders["dense"], set=["parallel_config.world_size=2"])


def spec_of(family, **sizes):
    return read_spec(Config(tiny.CONFIG | tiny.FAMILIES[family] | sizes, "config.json"))


def test_sizes_that_do_not_divide_name_those_that_do():
    with pytest.raises(UserError, match=r"52 heads; use 1, 2, 4, 13, 26, 52$"):
        spec_of("llama", num_attention_heads=52).shard(Shard(Plan(world_size=8, attn_tp_size=8), 0))
    with pytest.raises(UserError, match=r"6 experts; set moe_tp_size to 2, 4$"):
        spec_of("mixtral", num_local_experts=6).shard(Shard(Plan(world_size=4), 0))
    with pytest.raises(UserError, match=r"2 linear key heads; use 1, 2$"):
        spec_of("qwen3_5_text").shard(Shard(Plan(world_size=3, attn_tp_size=3), 0))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_rank_holds_only_its_slice(family):
    spec, plan = spec_of(family, num_attention_heads=8), Plan(world_size=2, **{f"{k}_tp_size": 2 for k in KINDS})
    sizes = Precision(resolve(config.Options(model="any", quant="none")), torch.float32)
    slices = [spec.shard(Shard(plan, rank)) for rank in range(2)]
    assert sum(map(sizes.weight_bytes, slices)) == sizes.weight_bytes(spec)
    halves = {state: size // 2 for state, size in sizes.block_bytes(spec.state()).items()}
    assert [sizes.block_bytes(each.state()) for each in slices] == [halves] * 2
