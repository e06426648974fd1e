import dataclasses
import re

import pytest

from treadle.config.plan import Plan
from treadle.config.recipe import keys
from treadle.config.recipe.load import load_recipe
from treadle.config.recipe.recipe import Recipe
from treadle_common.errors import UserError

NESTED = """\
draft_model_path: small
model_config:
  model_name: toy
  model_path: /models/toy  # A comment.
  exe_mode: ge_graph
  next_n: 2
  force_eplb: true
  platform_version: 950
  custom_params:
    enable_multi_streams: 2
    micro_batch_mode: 2
data_config:
  input_truncated_len: 48
  temperature: 0.00001
parallel_config:
  world_size: 12
  attn_tp_size: 3
  moe_tp_size: 2
  o_proj_tp_size: 3
scheduler_config:
  batch_size: 8
  max_new_tokens: 10
  block_size: 64
"""
FLAT = """\
model_name: toy
model_path: /models/toy
draft_model_path: small
exe_mode: ge_graph
world_size: 12
model_config:
  next_n: 2
  perfect_eplb: True
  platform_version: "950"
  enable_multi_stream: 2
  micro_batch_mode: 2
  pa_block_size: 64
data_config: {input_max_len: 48, temperature: 0.00001, batch_size: 8, max_new_tokens: 10}
parallel_config: {attn_tp_size: 3, moe_tp_size: 2, oproj_tp_size: 3, moe_ep_size: 6}
"""
EXPECTED = Recipe(
    plan=Plan(world_size=12, attn_tp_size=3, moe_tp_size=2, o_proj_tp_size=3),
    model_name="toy",
    model_path="/models/toy",
    draft_model_path="small",
    exe_mode="ge_graph",
    next_n=2,
    micro_batch_mode=2,
    input_max_len=48,
    temperature=1e-5,
    batch_size=8,
    max_new_tokens=10,
    switches={"force_eplb": True, "platform_version": "950", "enable_multi_streams": 2, "block_size": 64},
)


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "r.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(tmp_path / "r.yaml", overrides)

    return load


def sets(**values):
    return load_recipe(None, [f"{keys.BY_NAME[name].paths[0]}={value}" for name, value in values.items()])


SAVED = {
    "nested": NESTED,
    "flat": FLAT,
    "both layouts at once": "world_size: 12\nmodel_name: toy\n" + NESTED,
    "Windows": "\ufeff" + NESTED.replace("\n", "\r\n"),
    "exponent": NESTED.replace("0.00001", "1e-5"),
    "quoted": re.sub(r": ([\d.]+|true)\n", r': "\1"\n', NESTED),
    "leading zero": NESTED.replace("tokens: 10", "tokens: 010"),
    "whole float": NESTED.replace("size: 8", "size: 8.0"),
    "case": NESTED.replace("ge_graph", "GE_GRAPH").replace("world_size", "World-Size").replace("true", "YES"),
    "empty section": FLAT + "scheduler_config:\n",
    "no value": NESTED.replace("data_config:\n", "data_config:\n  seed: None\n  top_k:\n  dataset_path: ''\n"),
    "marks and gaps": "---\n" + NESTED.replace("\n", "  \n\n") + "...\n",
    "alias": NESTED.replace("attn_tp_size: 3", "attn_tp_size: &tp 3").replace("proj_tp_size: 3", "proj_tp_size: *tp"),
    "speculative_config": NESTED.replace("  next_n: 2\n", "") + "speculative_config:\n  num_speculative_tokens: 2\n",
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_every_way_of_saving_means_the_same(load, text):
    assert load(text) == EXPECTED


def test_only_what_is_stated_is_set():
    assert load_recipe(None) == Recipe()
    recipe = sets(world_size=4, max_prefill_tokens=0)
    assert (recipe.batch_size, recipe.max_prefill_tokens, recipe.plan.attn_dp_size) == (None, None, 4)
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.batch_size = 4


@pytest.mark.parametrize("text", [NESTED, FLAT])
def test_set_wins_over_either_layout(load, text):
    recipe = load(
        text,
        "parallel_config.world_size=3",
        "parallel_config.world_size = 6",
        "data_config.input_truncated_len='7'",
        "model_config.model_path=a=b: #1",
        "draft_model_path=",
    )
    assert (recipe.plan.world_size, recipe.plan.moe_ep_size, recipe.input_max_len) == (6, 3, 7)
    assert (recipe.model_path, recipe.draft_model_path) == ("a=b: #1", None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("attn_tp_size", "atn_tp_size", r":17: unknown key .*atn_tp_size; did you mean parallel_config.attn_tp_size\?"),
        ("scheduler_config", "schedular_config", r":20: unknown key schedular_config; did you mean scheduler_config\?"),
        ("custom_params", "custom_param", r"did you mean model_config.custom_params\?"),
        ("multi_streams", "mutli_streams", r"did you mean model_config.custom_params.enable_multi_streams\?"),
        ("enable_multi", "enabel_multi", r"did you mean model_config.custom_params.enable_multi_streams\?"),
        ("enable_multi", "multi", r"did you mean model_config.custom_params.enable_multi_streams\?"),
        ("block_size", "top_k", r"unknown key scheduler_config.top_k; did you mean data_config.top_k\?"),
        ("next_n", "zzz", "unknown key model_config.zzz; a model's own switch goes under"),
        ("size: 12", "size: 0", ":16: parallel_config.world_size must be a whole number from 1 to 1024, not '0'"),
        ("size: 12", "size: true", "must be a whole number"),
        ("size: 12", "size: 1e999", "must be a whole number"),
        ("size: 8", "size: 8.5", "batch_size must be a whole number, 1 or more, not '8.5'"),
        ("size: 8", "size: [8]", "not a list"),
        ("size: 8", "size: {a: 8}", "not a section"),
        ("0.00001", ".nan", "temperature must be a number, 0 or more"),
        ("0.00001", "0,6", "temperature must be a number, 0 or more, not '0,6'"),
        ("ge_graph", "graph", "exe_mode must be one of .*npugraph_ex"),
        ("eplb: true", "eplb: ture", "must be true or false"),
        ("draft_model_path: small", "world_size: 6", ":16: parallel_config.world_size is 12, but world_size on line 1"),
        ("  block_size: 64", "  batch_size: 4", "batch_size is 4, but scheduler_config.batch_size on line 21 is 8"),
        ("name: toy", "name:\xa0toy", "line 3 has a no-break space"),
        ("  next_n", "\tnext_n", ":6: not valid YAML: .*use spaces, not tabs"),
        ("draft_model_path: small", "speculative_config: 3", "speculative_config must hold indented"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, old, new, message):
    with pytest.raises(UserError, match=r"r\.yaml.*" + message) as caught:
        load(NESTED.replace(old, new))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# Nothing.\n", "is empty"),
        ("- a\n", "is not a recipe"),
        ("a: 1\n---\nb: 2\n", "not valid YAML"),
        ("a: \x00", "has NUL characters"),
        ("a: \x01", "not valid YAML"),
        pytest.param("- " * 2000, "not valid YAML", id="deep"),
        pytest.param("#" * 300_000, "larger than 256 KiB", id="large"),
        pytest.param(NESTED.encode("utf-16"), "save it as UTF-8", id="utf-16"),
    ],
)
def test_files_that_are_not_recipes(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("world_size", "--set takes section.key=value"),
        ("next_n=3", r"--set: unknown key next_n; did you mean model_config.next_n\?"),
        ("parallel_config=2", "is a section"),
        ("model_config.next_n=-1", "--set: model_config.next_n must be a whole number, 0 or more"),
    ],
)
def test_bad_overrides(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe(None, [override])


def test_a_models_own_switches_are_kept_and_listed(load):
    own = (
        "    warp_drive: false\n    lanes: 7\n    kernel_config: {gate: fused}\n    online_mxfp8_quant_layers: [a, b]\n"
    )
    recipe = load("model_config:\n  custom_params:\n" + own)
    values = {"kernel_config": {"gate": "fused"}, "lanes": 7, "online_mxfp8_quant_layers": ("a", "b")}
    assert recipe.switches == values | {"warp_drive": False}
    assert recipe.not_acted_on("npu") == [*values, "warp_drive"]
    assert load("world_size: 1\nmodel_config:\n  warp_drive: on").switches == {"warp_drive": True}


def test_switches_that_a_device_does_not_act_on():
    idle = {"enable_offload": False, "dataset": "Default", "mm_quant_mode": "a16w16", "cp_mini_batch": -1}
    recipe = sets(enable_prefetch=True, force_eplb=True, mem_fraction_static=0.9, enable_profiler=True, **idle)
    assert recipe.not_acted_on("cpu") == ["enable_prefetch", "force_eplb", "mem_fraction_static"]
    assert recipe.not_acted_on("cuda") == ["enable_prefetch", "force_eplb"]
    assert recipe.not_acted_on("npu") == ["force_eplb"]


def test_limiting_cores_is_not_acted_on_without_streams():
    assert sets(enable_limit_core=True, enable_multi_streams=False).not_acted_on("npu") == ["enable_limit_core"]
    assert sets(enable_limit_core=True, enable_multi_streams=True).not_acted_on("npu") == []


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"attn_tp_size": 3, "cp_size": 5}, "attn_tp_size 3 and cp_size 5 must divide world_size 8; use 1, 2, 4 or 8"),
        ({"attn_tp_size": 2, "batch_size": 6}, r"batch_size 6 .* 4 \(world_size 8 / attn_tp_size 2\); use 4 or 8"),
        ({"batch_size": 1}, "multiple of attn_dp_size 8 .*; use 8$"),
        ({"moe_ep_size": 2}, "moe_ep_size 2 conflicts with moe_tp_size 1.* set moe_tp_size to 4"),
        ({"cp_size": 4}, "cp_size 4 must be 1 or 8"),
        ({"cp_size": 8, "attn_tp_size": 2}, r"cp_size 8 needs attn_tp_size 1 \(not 2\)"),
        ({"o_proj_tp_size": 4, "attn_tp_size": 2}, "o_proj_tp_size must be 1 or 2, not 4"),
        ({"kvp_size": 4, "next_n": 1}, r"kvp_size 4 needs next_n 0 \(not 1\) and o_proj_tp_size 4 \(not 1\)"),
        ({"kvp_size": 4, "o_proj_tp_size": 4, "batch_size": 3}, r"multiple of 2 .*kvp_size 4\); use 2 or 4"),
        ({"enable_afd": True, "world_size": 3}, "world_size must be even, such as 4, not 3"),
        ({"enable_afd": True, "embed_tp_size": 8}, "embed_tp_size 8 must divide 4, the half of world_size 8"),
        ({"enable_afd": True, "batch_size": 2}, "multiple of 4"),
        ({"pp_size": 3}, "pp_size 3 must divide world_size 8"),
        ({"pp_size": 4, "attn_tp_size": 4}, "attn_tp_size 4 must divide 2, the ranks of a stage .*; use 1 or 2"),
        ({"pp_size": 2, "batch_size": 2}, r"multiple of 4 .*pp_size 2\)"),
        ({"pp_size": 2, "enable_afd": True}, r"enable_afd true needs pp_size 1 \(not 2\)"),
        ({"micro_batch_mode": 1, "moe_tp_size": 2}, r"micro_batch_mode 1 needs moe_tp_size 1 \(not 2\)"),
        ({"micro_batch_mode": 2, "attn_tp_size": 8, "batch_size": 1}, "batch_size must be 2 or more"),
        ({"enable_limit_core": True, "enable_multi_streams": 1, "enable_pypto": True}, "needs enable_pypto false"),
        ({"offline_prefill_dp_group_size": 2, "batch_size": 24}, "must divide the 3 requests .* such as 16"),
    ],
)
def test_a_broken_rule_names_values_that_work(values, message):
    with pytest.raises(UserError, match=message):
        sets(**{"world_size": 8} | values)


def test_a_flat_recipe_may_have_smaller_context_groups(load):
    assert load("world_size: 8\nparallel_config: {cp_size: 4}").plan.cp_size == 4


@pytest.mark.parametrize(
    "values",
    [
        {"cp_size": 8, "batch_size": 3},
        {"kvp_size": 4, "o_proj_tp_size": 4, "batch_size": 2},
        {"enable_afd": True, "batch_size": 4},
        {"pp_size": 2},
    ],
)
def test_each_mode_is_part_of_the_plan(values):
    sizes = {name: value for name, value in values.items() if name != "batch_size"}
    assert sets(world_size=8, **values).plan == Plan(world_size=8, **sizes)


@pytest.mark.parametrize(
    "text",
    [
        "parallel_config:\n  <<: {world_size: 4, attn_tp_size: 2}",
        "base: &a {world_size: 4, Attn-TP-Size: 4}\nparallel_config:\n  attn_tp_size: 2\n  <<: *a",
        "a: &a {world_size: 4}\nb: &b {world_size: 8, attn_tp_size: 2}\nparallel_config: {<<: [*a, *b]}",
        "a: &a {world_size: 4, attn_tp_size: 1}\nb: &b {<<: *a, attn_tp_size: 2}\nparallel_config: {<<: *b}",
        "<<: {parallel_config: &a {<<: *a, world_size: 4, attn_tp_size: 2}}",
        "<<: {world_size: 4}\nparallel_config: {attn_tp_size: 2}",
    ],
)
def test_merge_keys(load, text):
    assert load(text).plan == sets(world_size=4, attn_tp_size=2).plan


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: &a\n  world_size: many\nparallel_config:\n  <<: *a", ":2: parallel_config.world_size must be"),
        ("parallel_config:\n  <<: base", ":2: not valid YAML: << takes a section"),
        ("unused: &a {world_size: 4}", ":1: .*unused"),
    ],
)
def test_a_mistake_in_a_merge_is_named_with_its_line(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)
