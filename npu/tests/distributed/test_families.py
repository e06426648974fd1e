"""The families of families.yaml on two real ranks, against one rank."""

import pytest
import torch

from npu.tests import tiny
from npu.tests.distributed import rank_program
from treadle import LLM, UserError
from treadle.config.json_file import Config
from treadle.config.options import Options
from treadle.config.plan import Plan
from treadle.model.families import read_spec
from treadle.model.layers.kind import Shard
from treadle.runtime import export
from treadle.runtime.settings import resolve
from treadle.runtime.source import open_source

FLOAT = {"quant": "none", "dtype": "float32"}
# The modules that each plan slices. Experts that are not sliced are spread.
PLANS = {"sliced": ("attn", "dense", "moe", "shared", "embed", "lmhead"), "spread": (), "replicas": ("moe", "dense")}
REFUSED = {("minimax_m2", "sliced"): "attn_tp_size must be 1", ("deepseek_v4", "replicas"): "routes by token ids"}
CASES = [(family, plan) for family in tiny.MORE_FAMILIES for plan in PLANS if (family, plan) not in REFUSED]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """With each family's checkpoint, and the ranks' results. The sliced ones run from engines."""
    root, cases = tmp_path_factory.mktemp("families"), {}
    for family, plan in CASES:
        sizes = ["parallel_config.world_size=2", *(f"parallel_config.{kind}_tp_size=2" for kind in PLANS[plan])]
        keywords = {"model": str(tiny.write_model(root / family, family)), "set": sizes, **FLOAT}
        if plan == "sliced":
            export.build(open_source(root / family), root / f"{family}.engine", resolve(Options(**keywords)))
            keywords = {"model": str(root / f"{family}.engine")}
        cases[f"{family} {plan}"] = "answers", keywords
    rank_program.run_cases(rank_program, 2, cases, root)
    return root


@pytest.mark.slow
@pytest.mark.parametrize(("family", "plan"), CASES)
def test_two_ranks_give_one_ranks_answers(root, family, plan):
    expected = rank_program.answers(LLM(root / family, threads=1, **FLOAT))
    found = torch.load(root / "1.pt")[f"{family} {plan}"]
    torch.testing.assert_close(found.pop("logits"), expected.pop("logits"), atol=1e-4, rtol=0)
    assert found == expected


@pytest.mark.parametrize(("family", "plan"), REFUSED)
def test_a_plan_that_a_family_cannot_follow_is_refused(family, plan):
    spec = read_spec(Config(tiny.CONFIG | tiny.MORE_FAMILIES[family], "config.json"))
    with pytest.raises(UserError, match=REFUSED[family, plan]):
        spec.shard(Shard(Plan(world_size=2, **{f"{kind}_tp_size": 2 for kind in PLANS[plan]}), 0))
