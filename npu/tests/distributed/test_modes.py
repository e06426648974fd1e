"""`cp_size`, `kvp_size`, `o_proj_tp_size`, `enable_afd` and `pp_size` on real ranks, against one rank."""

import functools
import json

import pytest
import torch

from npu.tests import tiny
from npu.tests.distributed import mode_program, rank_program
from treadle import LLM, UserError
from treadle.cli import plan
from treadle.config.json_file import Config
from treadle.config.options import Options
from treadle.config.plan import Plan
from treadle.config.recipe.keys import BY_NAME
from treadle.distributed.context_parallel import zigzag
from treadle.model.families import read_spec
from treadle.model.layers.kind import Shard
from treadle.runtime import export
from treadle.runtime.settings import resolve
from treadle.runtime.source import open_source

STORED = {"torch_dtype": "float32"}  # `treadle plan` reads only config.json.
LATENT = STORED | {"num_hidden_layers": 3, "num_nextn_predict_layers": 1}
MODELS = {
    "gqa": ("qwen3_moe", STORED | {"num_experts": 12, "num_hidden_layers": 4, "attention_bias": True}),
    "latent": ("deepseek_v3", LATENT),
    "guessable": ("deepseek_v3", LATENT | {"edit": tiny.few_words}),
    "dense": ("llama", {}),
} | {family: (family, {}) for family in tiny.ALL_FAMILIES}
FLOAT = {"quant": "none", "dtype": "float32"}
CP, KVP, O_PROJ = {"cp_size": 2}, {"kvp_size": 2, "o_proj_tp_size": 2}, {"o_proj_tp_size": 2}
MODES = {"cp": CP, "kvp": KVP, "o_proj": O_PROJ, "afd": {"enable_afd": True}, "pp": {"pp_size": 2}}
SMALL_STEPS = {"max_step_tokens": 72}
REFERENCE = {"backend": "reference", "max_context": 512}
PAGE_BYTES = 4 * 16 * 2 * 2 * 20 * 4  # Of "gqa", over its layers.

# Ranks, model, the recipe's keys, and keywords of LLM.
ALONE = {f"{model} {mode}": (2, model, keys, {}) for model in ("gqa", "latent") for mode, keys in MODES.items()}
MEASURED = {f"{name} measured": (*case[:2], case[2] | {"batch_size": 4}, REFERENCE) for name, case in ALONE.items()}
MIXED = {
    "cp in chunks": (2, "gqa", CP, SMALL_STEPS | {"exe_mode": "eager"}),
    "cp int8": (2, "latent", CP, SMALL_STEPS | {"quant": "int8", "dtype": "auto"}),
    "kvp in chunks": (2, "gqa", KVP, SMALL_STEPS | {"exe_mode": "eager"}),
    "cp micro-batches": (2, "latent", CP | {"micro_batch_mode": 1}, SMALL_STEPS),
    "kvp micro-batches": (2, "latent", KVP | {"micro_batch_mode": 2}, SMALL_STEPS),
    "cp3": (3, "gqa", {"cp_size": 3, "o_proj_tp_size": 3}, {"max_step_tokens": 100}),
    "kvp3": (3, "latent", {"kvp_size": 3, "o_proj_tp_size": 3, "lmhead_tp_size": 3}, {}),
    "pp3": (3, "gqa", {"pp_size": 3}, {}),
    "cp4": (4, "latent", {"cp_size": 4, "o_proj_tp_size": 2, "dense_tp_size": 2, "embed_tp_size": 4}, {}),
    "kvp4": (4, "gqa", {"kvp_size": 4, "o_proj_tp_size": 4, "moe_tp_size": 2}, {}),
    "kvp2 dp2": (4, "latent", KVP | {"dense_tp_size": 4, "lmhead_tp_size": 4}, SMALL_STEPS),
    "afd ep2": (4, "latent", O_PROJ | {"enable_afd": True, "dense_tp_size": 2, "lmhead_tp_size": 2}, {}),
    "afd tp2": (4, "gqa", {"enable_afd": True, "attn_tp_size": 2, "moe_tp_size": 2}, {}),
    "afd cp2": (4, "gqa", CP | {"enable_afd": True}, {}),
    "afd kvp2": (4, "latent", KVP | {"enable_afd": True}, {}),
    "pp2 tp2": (4, "gqa", {"pp_size": 2, "attn_tp_size": 2, "dense_tp_size": 2, "embed_tp_size": 2}, {}),
    "pp2 ep2": (4, "latent", {"pp_size": 2, "lmhead_tp_size": 2, "micro_batch_mode": 1}, {}),
    "pp2 dp2": (4, "dense", {"pp_size": 2}, {}),
    "pp2 cp2": (4, "latent", CP | {"pp_size": 2}, {}),
    "pp2 kvp2": (4, "gqa", KVP | {"pp_size": 2}, {}),
}
DRAFTING = {
    f"{mode} {name}": (2, "guessable", MODES[mode], SMALL_STEPS | {"next_n": 2} | keywords)
    for mode in ("cp", "o_proj", "afd", "pp")
    for name, keywords in {"mtp": {}, "draft model": {"draft_model_path": "guessable"}}.items()
}
REFUSALS = ("cp_size must be 1", "use cp_size", "nothing to spread", "this model has none", "pp_size must be at most 1")
CASES = ALONE | MEASURED | MIXED


def spec_of(family, **sizes):
    return read_spec(Config(tiny.CONFIG | tiny.ALL_FAMILIES[family] | sizes, "config.json"))


def runs(family, mode):
    try:
        spec_of(family).shard(Shard(Plan(world_size=2, moe_tp_size=1 + (family in ODD_EXPERTS), **MODES[mode]), 0))
    except UserError as error:
        if not any(reason in str(error) for reason in REFUSALS):
            raise
        return False
    return True


ODD_EXPERTS = ("mixtral", "qwen3_moe", "granitemoe")
FAMILIES = {
    f"{family} {mode}": (2, family, MODES[mode], SMALL_STEPS if mode in ("cp", "kvp") else {})
    for family in tiny.ALL_FAMILIES
    for mode in ("cp", "kvp", "afd", "pp")
    if family not in ODD_EXPERTS and runs(family, mode)
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return functools.cache(lambda name: str(tiny.write_model(root / name, MODELS[name][0], **MODELS[name][1])))


def sets(ranks, keys):
    return [f"{BY_NAME[name].paths[0]}={value}" for name, value in ({"world_size": ranks} | keys).items()]


@pytest.fixture(scope="module")
def keywords_of(folder_of):
    def keywords_of(ranks, model, keys, keywords):
        draft = {"draft_model_path": folder_of(keywords["draft_model_path"])} if "draft_model_path" in keywords else {}
        return FLOAT | keywords | draft | {"model": folder_of(model), "set": sets(ranks, keys)}

    return keywords_of


@pytest.fixture(scope="module")
def results(keywords_of, tmp_path_factory):
    """Each rank's result of a case. One start runs all the cases of its table that have as many ranks."""
    tables = [(ALONE, "everything"), (MEASURED | MIXED, "everything"), (DRAFTING, "drafts"), (FAMILIES, "answers")]

    @functools.cache
    def run(index, ranks):
        table, function = tables[index]
        cases = {name: (function, keywords_of(*case)) for name, case in table.items() if case[0] == ranks}
        try:
            return rank_program.run_cases(mode_program, ranks, cases, tmp_path_factory.mktemp("ranks"))
        except AssertionError as error:
            return error

    def results(name):
        index, table = next((index, table) for index, (table, _) in enumerate(tables) if name in table)
        found = run(index, table[name][0])
        assert isinstance(found, list), found
        return [each[name] for each in found]

    return results


@pytest.fixture(scope="module")
def one_rank(folder_of):
    return functools.cache(lambda model: mode_program.answers(LLM(folder_of(model), threads=1, **FLOAT)))


def slow(names):
    return [pytest.param(name, marks=[] if name in ALONE else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", slow(name for name in CASES | DRAFTING | FAMILIES if "int8" not in name))
def test_every_rank_gets_one_ranks_answers(results, one_rank, name):
    expected = one_rank((CASES | DRAFTING | FAMILIES)[name][1])
    for found in results(name):
        torch.testing.assert_close(found["logits"], expected["logits"], atol=1e-4, rtol=0)
        assert found["tokens"] == expected["tokens"]


@pytest.mark.parametrize("name", slow(ALONE | MIXED))
def test_the_company_changes_no_bit(results, name):
    assert torch.equal(*results(name)[0]["company"])


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAFTING)
def test_the_drafts_are_those_of_one_rank(results, keywords_of, name):
    """A draft that had read the wrong state would only be rejected."""
    _, model, _, keywords = DRAFTING[name]
    drafted, accepted = results(name)[0]["drafts"]
    assert accepted > 0
    assert (accepted == drafted) == ("draft model" in name)
    assert (drafted, accepted) == mode_program.drafts(LLM(**keywords_of(1, model, {}, keywords)))["drafts"]


def test_a_prompt_is_spread_in_a_zigzag(results):
    first, second = (each["steps"] for each in results("gqa cp"))
    assert (first, second) == ([[*range(64), *range(192, 256)]], [[*range(64, 192)]])


@pytest.mark.parametrize("ranks", [2, 3, 16])
@pytest.mark.parametrize(("start", "end"), [(0, 4096), (500, 1009), (15, 497)])
def test_a_zigzag_evens_out_the_keys_that_the_ranks_read(ranks, start, end):
    pieces = zigzag(start, end, ranks)
    assert [position for _, low, high in pieces for position in range(low, high)] == [*range(start, end)]
    assert all(low % 16 == 0 for _, low, _ in pieces[1:])
    assert pieces[0][0] == pieces[-1][0] == 0
    reads = [sum(sum(range(low, high)) for taker, low, high in pieces if taker == rank) for rank in range(ranks)]
    assert max(reads) - min(reads) <= 2 * 16 * end


@pytest.mark.parametrize(("name", "count"), [("gqa afd", 2), ("gqa pp", 4)])
def test_a_prompt_goes_through_in_micro_batches(results, name, count):
    for found in results(name):
        assert sorted(found["steps"]) == [[*range(at, at + 256 // count)] for at in range(0, 256, 256 // count)]


@pytest.mark.slow
@pytest.mark.parametrize("name", MEASURED)
def test_the_plan_has_each_ranks_memory(results, folder_of, capsys, name):
    ranks, model, keys, _ = MEASURED[name]
    found = results(name)
    capsys.readouterr()
    plan.run(
        [f"--model={folder_of(model)}", "--json", "--quant=none", "--dtype=float32"]
        + [f"--set={each}" for each in sets(ranks, keys)]
    )
    for planned, (weights, cache) in zip(
        json.loads(capsys.readouterr().out)["ranks"], (each["bytes"] for each in found), strict=True
    ):
        assert weights == planned["weight_bytes"]
        # A rank has 64 blocks or more, and up to two spare ones.
        assert planned["cache_bytes"] <= cache <= planned["cache_bytes"] * 66 / 64


@pytest.mark.slow
def test_engines_and_a_context_that_fits_no_single_rank(keywords_of, folder_of, tmp_path):
    tight = {"kv_cache_bytes": 16 * PAGE_BYTES, "max_context": 512}
    with pytest.raises(UserError, match="cannot hold 512 tokens"):
        LLM(folder_of("gqa"), **FLOAT, **tight)
    cases = {mode: ("longest", keywords_of(2, "gqa", MODES[mode], tight)) for mode in ("kvp", "pp")}
    for mode, keys in MODES.items():
        keywords, engine = keywords_of(2, "latent", keys, {}), tmp_path / f"{mode}.engine"
        export.build(open_source(keywords["model"]), engine, resolve(Options(**keywords)))
        cases[engine.name] = "longest", {"model": str(engine)}
    found = rank_program.run_cases(mode_program, 2, cases, tmp_path)[0]
    expected = {model: mode_program.longest(LLM(folder_of(model), threads=1, **FLOAT)) for model in ("gqa", "latent")}
    for name, logits in found.items():
        torch.testing.assert_close(logits, expected["latent" if "engine" in name else "gqa"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("qwen3_5_text", CP, "a recurrent layer .* cp_size must be 1"),
        ("deepseek_v32", KVP, "kvp_size is not implemented for sparse attention"),
        ("mistral", KVP, "kvp_size has nothing to spread"),
        ("llama", {"enable_afd": True}, "enable_afd .* this model has none"),
        ("llama", {"pp_size": 4}, "2 layers, so pp_size must be at most 2, not 4"),
        ("longcat_flash", {"pp_size": 4}, "4 layers, some of which read .* at most 2, not 4"),
        ("gemma4_text", {"pp_size": 2}, "pp_size must be at most 1"),
    ],
)
def test_what_a_model_cannot_follow_is_refused_by_name(family, keys, message):
    with pytest.raises(UserError, match=message):
        spec_of(family).shard(Shard(Plan(world_size=4, **keys), 0))


def test_drafting_is_refused_with_a_spread_cache():
    with pytest.raises(UserError, match="kvp_size 2 needs next_n 0"):
        resolve(Options(model="any", next_n=2, set=sets(2, KVP)))
