"""LoRA adapters: against the model with one merged in, against PEFT, and in company."""

import json
import random

import pytest
import safetensors.torch
import torch

from npu.tests import gguf_files, tiny
from treadle import LLM, Sampling, UserError
from treadle.cli import build, convert, evaluate

IDS = tiny.tokens(50)
EXACT = {"quant": "none", "dtype": "float32"}


def write_adapter(folder, base, rank=5, only=("_proj",), **settings):
    """In PEFT's layout, which takes seconds to import. Returns the folder of the merged model."""
    tensors, factors = safetensors.torch.load_file(base / "model.safetensors"), {}
    generator = torch.Generator().manual_seed(rank)
    for name, weight in tensors.items():
        if any(word in name for word in only):
            down, up = (
                torch.randn(shape, generator=generator) / 12 for shape in [(rank, weight.shape[1]), (len(weight), rank)]
            )
            layer = "base_model.model." + name.removesuffix(".weight")
            factors |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
            tensors[name] = weight + up @ down * 10 / rank
    (merged := folder / "merged").mkdir(parents=True)
    for file in base.glob("*.json"):
        (merged / file.name).write_bytes(file.read_bytes())
    safetensors.torch.save_file(tensors, merged / "model.safetensors")
    safetensors.torch.save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 10, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return merged


def scores(llm, *adapters):
    """Each request's tokens and their logprobs, from one batch, and how much of each prompt was cached."""
    outputs = llm.generate(
        [IDS] * len(adapters),
        [Sampling(adapter=each, max_new_tokens=6, logprobs=3, ignore_eos=True) for each in adapters],
    )
    return [each.logprobs for each in outputs], [each.cached_tokens for each in outputs]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"))


def test_an_adapters_folder_is_a_model(tmp_path, base):
    expected = LLM(write_adapter(tmp_path, base, only=("_proj", "lm_head")), **EXACT).logits(IDS)
    assert (LLM(base, **EXACT).logits(IDS) - expected).abs().max() > 1
    torch.testing.assert_close(LLM(tmp_path, **EXACT).logits(IDS), expected, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="convert and build take no adapter"):
        convert.run(["--model", str(tmp_path), "--output-dir", str(tmp_path / "out")])
    for file in base.iterdir():  # Now it lies beside the weights, and names no base.
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 5, "lora_alpha": 10}))
    torch.testing.assert_close(LLM(tmp_path, **EXACT).logits(IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [EXACT, {}, {"quant": "int4", "max_step_tokens": 7, "next_n": 2}])
def test_each_request_gets_the_bits_that_it_gets_alone(tmp_path, base, options):
    write_adapter(tmp_path / "a", base)
    write_adapter(tmp_path / "b", base, rank=11, only=("v_proj", "up_proj"))
    alone = [scores(LLM(base, lora={name: tmp_path / name}, **options), name)[0][0] for name in "ab"]
    alone += scores(LLM(base, **options), None)[0]
    assert alone[0] != alone[1] != alone[2] != alone[0]
    both = LLM(base, lora=[f"{name}={tmp_path / name}" for name in "ba"], **options)
    assert scores(both, "a", "b", None) == (alone, [0, 0, 0])
    assert scores(both, "a", "b", None) == (alone, [48, 48, 48])
    with pytest.raises(UserError, match="no adapter 'c'; --lora has named b, a"):
        scores(both, "c")


def test_on_a_gguf_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    file = gguf_files.write(tmp_path, {"": "Q4_0", "attn_v": "Q8_0"})
    merged = write_adapter(tmp_path / "a", tmp_path / "floats", base_model_name_or_path=str(file))
    expected = LLM(merged, **EXACT).logits(IDS)
    assert (LLM(tmp_path / "a").logits(IDS) - expected).norm() < 0.03 * expected.norm()


def test_eval_applies_an_adapter_to_its_baseline_too(tmp_path, base, capsys):
    merged = write_adapter(tmp_path, base)
    (tmp_path / "text").write_text("Some words. " * 9)
    flags, reports = ["--text-file", str(tmp_path / "text"), "--window", "64", "--windows", "1", "--json"], []
    for model in (tmp_path, merged):
        evaluate.run(["--model", str(model), *flags])
        reports.append(json.loads(capsys.readouterr().out))
    assert reports[0]["float32_perplexity"] == pytest.approx(reports[1]["float32_perplexity"], rel=1e-4)
    with pytest.raises(UserError, match="applies no adapter of --lora"):
        evaluate.run(["--model", str(base), "--lora", f"a={tmp_path}", *flags])


def test_on_an_engine(tmp_path, base):
    write_adapter(tmp_path, base)
    convert.run(["--model", str(base), "--output-dir", str(tmp_path / "checkpoint")])
    build.run(["--checkpoint-dir", str(tmp_path / "checkpoint"), "--output-dir", str(tmp_path / "engine")])
    built, plain = (scores(LLM(each, lora={"a": tmp_path}), "a") for each in (tmp_path / "engine", base))
    assert built == plain


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"use_dora": True}, {}, "DoRA"),
        ({"peft_type": "IA3"}, {}, "peft_type must be LORA"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights = pissa"),
        ({"r": 4}, {}, "of rank 4"),
        ({"rank_pattern": {"(": 3}}, {}, "not a regular expression"),
        ({}, {"backend": "reference"}, "only on the cpu backend"),
    ],
)
def test_refusals(tmp_path, base, settings, options, message):
    write_adapter(tmp_path, base, **settings)
    with pytest.raises(UserError, match=message):
        LLM(base, lora={"a": tmp_path}, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 66}, "another base.*in the model, not"),
        ({"num_hidden_layers": 3}, "another base.*the model lacks"),
        ({"family": "qwen3_moe", "mlp_only_layers": []}, "not implemented for experts"),
    ],
)
def test_an_adapter_for_another_base(tmp_path, base, changes, message):
    write_adapter(tmp_path, tiny.write_model(tmp_path / "other", **changes))
    with pytest.raises(UserError, match=message):
        LLM(base, lora={"a": tmp_path})


def test_a_damaged_adapter_loads_or_is_refused(tmp_path, base):
    write_adapter(tmp_path, base, only=("0.mlp.up",))
    chance, refused = random.Random(0), 0
    for file in [tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"] * 20:
        whole = file.read_bytes()
        at = chance.randrange(min(len(whole), 300))
        file.write_bytes(whole[:at] + chance.choice([b"", b"7" + whole[at + 1 :], b"x" + whole[at + 1 :]]))
        try:
            LLM(base, lora={"a": tmp_path})
        except UserError:
            refused += 1
        file.write_bytes(whole)
    assert refused > 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rank_pattern": {"q_proj": 3, r"1\.mlp\.up_proj": 17}, "alpha_pattern": {"down_proj": 40}}),
        ("llama", {"use_rslora": True, "target_modules": ["k_proj", "gate_proj"], "layers_to_transform": [1]}),
        ("granite", {}),
        ("gemma3_text", {}),
        ("phi3", {}),
        ("gpt2", {}),
        ("qwen3_5_text", {}),
    ],
)
def test_against_peft(tmp_path, family, settings):
    import peft
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.write_model(tmp_path / "base", family), attn_implementation="eager"
    )
    config = peft.LoraConfig(
        **{"r": 6, "lora_alpha": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    )
    (model := peft.get_peft_model(model, config).eval()).save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        expected = model(torch.tensor([IDS])).logits[0]
    assert (LLM(tmp_path / "base", **EXACT).logits(IDS) - expected).abs().max() > 0.1
    torch.testing.assert_close(LLM(tmp_path / "adapter", **EXACT).logits(IDS), expected, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_over_http_an_adapter_is_a_model(tmp_path, base):
    from npu.tests.server.served import serving

    write_adapter(tmp_path, base)
    samplings = [Sampling(adapter=each, max_new_tokens=12) for each in ("sql", None)]
    expected = [each.text for each in LLM(base, lora={"sql": tmp_path}).generate([IDS] * 2, samplings)]
    with serving(base, f"--lora=sql={tmp_path}") as served:
        ask = served.client.completions.create
        texts = [
            ask(model=each, prompt=IDS, max_tokens=12, temperature=0).choices[0].text for each in ("sql", served.name)
        ]
        assert [each.id for each in served.client.models.list()] == [served.name, "sql"]
        assert ask(model="sql", prompt=IDS, max_tokens=1).model == "sql"
    assert texts == expected
    assert texts[0] != texts[1]
