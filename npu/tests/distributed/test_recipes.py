"""Recipes' plans, scaled down to at most 8 ranks, on tiny random models of their own families, against one rank.

TREADLE_RECIPES may name a folder of cann-recipes-infer's files, which then run beside those of recipes.yaml.
"""

import functools
import json
import os
import re
from pathlib import Path

import pytest
import torch
import yaml

from npu.tests import tiny
from npu.tests.distributed import mode_program, rank_program
from treadle import LLM
from treadle.config.recipe.keys import BY_NAME
from treadle.config.recipe.load import load_recipe

MOST_RANKS = 8
OWN = yaml.safe_load(Path(__file__).with_name("recipes.yaml").read_text())
UPSTREAM = sorted(Path(folder).rglob("*.yaml")) if (folder := os.environ.get("TREADLE_RECIPES")) else []
TEXTS = {name: yaml.safe_dump(each) for name, each in OWN.items()} | {str(path): path.read_text() for path in UPSTREAM}

LATENT = {"num_attention_heads": 8, "num_key_value_heads": 8, "n_routed_experts": 16}
GROUPED = {"num_attention_heads": 8}
# By how a model_name begins, once it has only its letters and digits.
MODELS = {
    "deepseekr1": ("deepseek_v3", LATENT | {"num_nextn_predict_layers": 1}),
    "deepseekv32": ("deepseek_v32", LATENT | {"num_nextn_predict_layers": 1}),
    "deepseekv4": ("deepseek_v4", GROUPED | {"n_routed_experts": 8}),
    "glm5": ("glm_moe_dsa", LATENT | {"num_nextn_predict_layers": 1}),
    "gptoss": ("gpt_oss", GROUPED | {"num_local_experts": 8}),
    "longcat": ("longcat_flash", LATENT),
    "pangu": ("llama", GROUPED | {"attention_bias": True}),  # Treadle has no family for it, and this is the nearest.
    "qwen3moe": ("qwen3_moe", GROUPED | {"num_experts": 8}),
    "qwen3": ("qwen3", GROUPED),
}


def scaled(recipe, ranks):
    """The keys that put it on that many ranks. A group keeps its share of them, but stays a group."""
    plan, keys = recipe.plan, {"world_size": ranks, "with_ckpt": False}
    keys |= {"pp_size": min(plan.pp_size, ranks), "enable_afd": plan.enable_afd and ranks > 1}
    for name, size in plan.sizes.items():
        keys[name] = max(size * ranks // plan.world_size, min(size, 2, ranks))
    return [f"{BY_NAME[name].paths[0]}={value}" for name, value in keys.items()]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """For each recipe, its ranks, and the keywords of `LLM` for any number of them."""

    def prepare(text):
        folder = tmp_path_factory.mktemp("recipe")
        (path := folder / "recipe.yaml").write_text(text)
        recipe = load_recipe(path)
        label = re.sub("[^a-z0-9]", "", recipe.model_name.lower())
        family, sizes = next(model for start, model in MODELS.items() if label.startswith(start))
        config = {
            key: each for key, each in (tiny.CONFIG | tiny.ALL_FAMILIES[family] | sizes).items() if each is not None
        }
        (folder / "config.json").write_text(json.dumps(config))
        fixed = {"model": str(folder), "recipe": str(path), "quant": "none", "dtype": "float32", "threads": 1}
        # Its own batch may not share out over fewer ranks, and its own steps are for a large machine.
        more = ["scheduler_config.batch_size=8", f"model_config.output_path={folder}"]
        fixed["max_step_tokens"] = min(recipe.max_prefill_tokens or 256, 256)
        return min(recipe.plan.world_size, MOST_RANKS), lambda ranks: fixed | {"set": scaled(recipe, ranks) + more}

    return {name: prepare(text) for name, text in TEXTS.items()}


@pytest.fixture(scope="module")
def results(prepared, tmp_path_factory):
    @functools.cache
    def run(ranks):
        cases = {name: ("answers", keywords(ranks)) for name, (own, keywords) in prepared.items() if own == ranks}
        return rank_program.run_cases(mode_program, ranks, cases, tmp_path_factory.mktemp("ranks"))

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", TEXTS)
def test_a_recipes_plan_gives_one_ranks_answers(prepared, results, name):
    ranks, keywords = prepared[name]
    expected = mode_program.answers(LLM(**keywords(1)))
    for found in (each[name] for each in results(ranks)):
        torch.testing.assert_close(found["logits"], expected["logits"], atol=1e-4, rtol=0)
        assert found["tokens"] == expected["tokens"]
