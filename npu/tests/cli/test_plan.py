import json
import subprocess
import sys

import pytest
import torch

from npu.tests import tiny
from npu.tests.weights.test_hub import COMMITS, hub  # noqa: F401
from treadle.cli import plan
from treadle.config.json_file import Config
from treadle.config.options import Options
from treadle.config.plan import Plan
from treadle.model.families import read_spec
from treadle.model.layers.kind import Shard
from treadle.runtime.memory import Precision
from treadle.runtime.settings import resolve
from treadle_common.errors import UserError

LLAMA = tiny.CONFIG | {"torch_dtype": "bfloat16", "intermediate_size": 100}
DEEPSEEK = LLAMA | tiny.FAMILIES["deepseek_v3"] | {"num_hidden_layers": 5, "num_nextn_predict_layers": 1}
CUDA = ("--device", "cuda")


@pytest.fixture
def run(tmp_path, capsys):
    def run(*flags, config=None, text=False, **sections):
        (tmp_path / "r.yaml").write_text(json.dumps({f"{name}_config": keys for name, keys in sections.items()}))
        if config:
            (tmp_path / "config.json").write_text(json.dumps(config))
            flags += ("--model", str(tmp_path))
        plan.run(["--recipe", str(tmp_path / "r.yaml"), *flags, *([] if text else ["--json"])])
        out = capsys.readouterr().out
        return out if text else json.loads(out)

    return run


def column(report, name):
    return [rank[name] for rank in report["ranks"]]


def test_sizes_and_groups(run):
    parallel = {"world_size": 4, "attn_tp_size": 2, "moe_tp_size": 4, "lmhead_tp_size": 4}
    report = run("--set", "parallel_config.world_size=8", parallel=parallel, scheduler={"batch_size": 12})
    assert [report[key] for key in ("world_size", "attn_dp_size", "moe_ep_size", "batch_size_per_rank")] == [8, 4, 2, 3]
    assert report["ranks"][5]["groups"] == {
        "attn_tp": [4, 5],
        "attn_dp": [1, 3, 5, 7],
        "dense_tp": [5],
        "moe_tp": [4, 5, 6, 7],
        "moe_ep": [1, 5],
        "shared_tp": [5],
        "embed_tp": [5],
        "lmhead_tp": [4, 5, 6, 7],
    }


def test_a_big_world_prints_briefly(run):
    model = {"model_path": "your_model_path", "force_eplb": True}
    out = run(text=True, model=model, parallel={"world_size": 128, "embed_tp_size": 16, "cp_size": 128})
    assert len(out.splitlines()) < 20
    assert "0-15 | 16-31 | ... | 112-127" in out
    assert "No memory table: there is no folder 'your_model_path'" in out
    assert out.count("force_eplb") == 1


def test_memory_against_a_count_by_hand(run):
    sections = {"data": {"input_truncated_len": 50}, "scheduler": {"batch_size": 6, "max_new_tokens": 14}}
    one = run(*CUDA, config=LLAMA, **sections)["ranks"][0]
    assert one["cache_bytes"] == 6 * 64 * (2 * 2 * 2 * 20) * 2
    attention, mlp, vocabulary = 78 * 20 * (6 + 2 + 2 + 6), 3 * 78 * 100, 78 * 301
    assert one["weight_bytes"] == 2 * (2 * (attention + mlp) + 2 * vocabulary)
    report = run(*CUDA, config=LLAMA, parallel={"world_size": 4, "attn_tp_size": 2, "dense_tp_size": 4}, **sections)
    assert column(report, "cache_bytes") == [one["cache_bytes"] // 4] * 4
    assert column(report, "weight_bytes") == [2 * (2 * (attention // 2 + mlp // 4) + 2 * vocabulary)] * 4


@pytest.mark.parametrize("quant", ["none", "int8"])
def test_the_shortcut_agrees_with_slicing_every_layer_for_every_rank(run, quant):
    sizes = {"world_size": 12, "attn_tp_size": 3, "moe_tp_size": 2, "embed_tp_size": 2, "lmhead_tp_size": 6}
    report = run(f"--quant={quant}", "--max-context=16", config=DEEPSEEK, parallel=sizes, model={"next_n": 1})
    spec = read_spec(Config(DEEPSEEK, "test"))
    for rank in report["ranks"]:
        own = spec.shard(Shard(Plan(**sizes), rank["rank"], 64 if quant == "int8" else 1))
        precision = Precision(resolve(Options(model="any", quant=quant)), torch.bfloat16)
        assert rank["weight_bytes"] == pytest.approx(precision.weight_bytes(own), abs=10)
        assert [rank["cache_bytes"]] == [*precision.block_bytes(own.state()).values()]


def test_a_window_and_a_recurrent_state_stop_growing(run):
    def cache_bytes(family, tokens):
        config = LLAMA | tiny.FAMILIES[family] | {"max_position_embeddings": 10**6}
        return run(*CUDA, f"--max-context={tokens}", config=config)["ranks"][0]["cache_bytes"]

    token = 2 * 2 * 20 * 2  # In one layer: each family has one with full attention.
    assert cache_bytes("gemma3_text", 8000) == (8000 + 2 * (32 + 512 + 16)) * token
    assert cache_bytes("qwen3_5_text", 8000) == 8000 * token + 2 * 2 * 4 * (6 * 35 * 75 + 3 * (2 * 2 * 75 + 6 * 35))


def test_whether_it_fits(run):
    report = run(*CUDA, config=LLAMA)
    assert report["memory"]["fits"] is None
    total = report["ranks"][0]["weight_bytes"] + report["ranks"][0]["cache_bytes"]
    half = {"mem_fraction_static": 0.5}
    assert run(*CUDA, f"--device-memory={2 * total}", config=LLAMA, scheduler=half)["memory"]["fits"] is True
    assert run(*CUDA, f"--device-memory={2 * total - 1}", config=LLAMA, scheduler=half)["memory"]["fits"] is False
    assert run(*CUDA, "--device-memory=2 GiB", config=LLAMA, scheduler=half)["memory"]["usable_bytes"] == 1 << 30
    assert run("--device-memory=1.5gb", config=LLAMA, scheduler=half)["memory"]["usable_bytes"] == 1.5e9
    assert " yes" in run(config=LLAMA, text=True)
    assert " NO" in run(config=LLAMA | {"intermediate_size": 1 << 40}, text=True)


def test_a_request_is_checked_against_the_models_context(run):
    memory = run(config=LLAMA, data={"input_truncated_len": 500}, scheduler={"max_new_tokens": 20})["memory"]
    assert memory["request_tokens"] == 512
    assert memory["notes"] == ["The recipe allows 520 tokens a request, and the model has 512 positions."]


def test_memory_of_each_mode(run):
    plain = run(*CUDA, config=DEEPSEEK, parallel={"world_size": 2})["ranks"][0]
    split = run(*CUDA, config=DEEPSEEK, parallel={"world_size": 2, "kvp_size": 2, "o_proj_tp_size": 2})["ranks"][0]
    assert split["cache_bytes"] == plain["cache_bytes"] // 2
    assert plain["weight_bytes"] - split["weight_bytes"] == 5 * (78 * 6 * 9 // 2) * 2
    report = run(*CUDA, config=DEEPSEEK, parallel={"world_size": 4}, model={"enable_afd": True})
    experts = 4 * ((6 + 2) * 3 * 78 * 19 * 2 + 12 * 78 * 4)  # With their routers.
    assert column(report, "weight_bytes") == [plain["weight_bytes"] - experts] * 2 + [experts] * 2
    assert column(report, "cache_bytes") == [plain["cache_bytes"]] * 2 + [0, 0]
    assert report["attn_dp_size"] == report["moe_ep_size"] == 2
    assert report["ranks"][3]["groups"] == {"moe_tp": [3], "moe_ep": [2, 3], "shared_tp": [3]}
    report = run(*CUDA, config=DEEPSEEK, parallel={"world_size": 2, "cp_size": 2})
    assert column(report, "cache_bytes") == [2 * plain["cache_bytes"]] * 2
    whole, report = (run(*CUDA, config=DEEPSEEK, parallel={"world_size": size, "pp_size": size}) for size in (1, 2))
    assert sum(column(report, "weight_bytes")) == whole["ranks"][0]["weight_bytes"]
    assert column(report, "cache_bytes") == [plain["cache_bytes"] * layers // 5 for layers in (2, 3)]
    assert report["ranks"][1]["groups"]["pp"] == [0, 1]


def test_an_unknown_family_is_still_planned(run):
    report = run(config={"model_type": "novel"}, parallel={"world_size": 2})
    assert (report["world_size"], report["memory"]) == (2, None)
    assert "unknown architecture" in report["no_memory_reason"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set=world_size=4", "--set=parallel_config.attn_tp_size=4"], "attn_tp_size 4 .* 6 heads"),
        (["--set=world_size=8"], "moe_ep_size 8 .* 12 experts"),
        (["--device-memory=64"], "with its unit"),
        (["--max-context=999"], "512 positions"),
    ],
)
def test_mistakes(run, flags, message):
    with pytest.raises(UserError, match=message):
        run(*flags, config=DEEPSEEK)


@pytest.mark.parametrize("model", ["./nowhere", "owner/" + "x" * 97])
def test_a_typed_model_must_exist(run, model):
    with pytest.raises(UserError, match="there is no folder"):
        run("--model", model)


def test_only_the_config_is_downloaded_and_only_once(run, hub):  # noqa: F811
    tiny.write_model(hub.root / "model" / COMMITS["main"])
    report = run("--model=owner/model")
    assert report["memory"]["request_tokens"] == 512
    assert {path.rpartition("/")[2] for path in hub.paths} == {"config.json"}
    with pytest.raises(UserError, match="unknown model owner/nothing"):
        run("--model=owner/nothing")
    hub.paths.clear()
    assert column(run(model={"model_path": "owner/model"}), "weight_bytes") == column(report, "weight_bytes")
    assert hub.paths == []


def test_planning_without_a_model_needs_no_torch():
    code = f"import sys; sys.path = {sys.path!r}; from treadle.cli import plan; "
    code += "plan.run(['--set', 'model_path=/no/such/folder']); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
