"""int4 in whole models: `generate`, `convert` and `build`, on one rank and on two."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from npu.tests import real_model, tiny
from treadle import LLM, Sampling, UserError
from treadle.cli import build, convert
from treadle.runtime.calibration import samples
from treadle_common import host
from treadle_launcher import Options, launch, make_plan

IDS = tiny.tokens(100)
RELEASED = Path(__file__).parents[1] / "formats/int4"
SIZES = {"llama": {"attention_bias": True, "mlp_bias": True}, "deepseek_v3": {"num_nextn_predict_layers": 1}}


def convert_to_int4(source, output):
    convert.run([f"--model={source}", f"--output-dir={output}", "--quant=int4", "--threads=1"])
    return output


def build_engine(checkpoint, output, *flags):
    build.run([f"--checkpoint-dir={checkpoint}", f"--output-dir={output}", *flags])
    return output


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A family's source, checkpoint and engine, calibrated on less text than usual."""
    torch.set_num_threads(1)

    @functools.cache
    def make(family):
        root = tmp_path_factory.mktemp("made")
        source = tiny.write_model(root / "source", family, **SIZES.get(family, {}))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(samples, "SEQUENCES", 18)
            patch.setattr(samples, "LENGTH", 100)
            checkpoint = convert_to_int4(source, root / "checkpoint")
        return source, checkpoint, build_engine(checkpoint, root / "engine")

    return make


def logits(model, ids=IDS, **settings):
    return LLM(model, threads=1, **settings).logits(ids)


def distance(ours, expected):
    """A median, since a token that changes its experts may change altogether."""
    return float(((ours - expected).std(1) / expected.std(1)).median())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_calibration_beats_plain_rounding_in_every_family(made, family, monkeypatch):
    source, checkpoint, engine = made(family)
    monkeypatch.setattr("treadle.runtime.source.int8_matrices", lambda *_: [])  # The same matrices in four bits.
    exact, calibrated = logits(source, quant="none"), logits(checkpoint)
    assert distance(calibrated, exact) < 0.9 * distance(logits(source, quant="int4"), exact) < 0.5
    assert torch.equal(logits(engine), calibrated)
    assert distance(logits(checkpoint, backend="reference"), calibrated) < 0.04


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_the_reference_backend_rounds_plainly_as_the_kernels_do(made, family):
    source, _, _ = made(family)
    assert distance(logits(source, quant="int4", backend="reference"), logits(source, quant="int4")) < 0.04


@pytest.mark.parametrize("family", ["llama", "qwen3", "granitemoe"])
@pytest.mark.parametrize("quant", ["none", "int8"])
def test_an_int4_checkpoint_can_run_in_a_wider_format(made, family, quant):
    _, checkpoint, _ = made(family)
    assert 0 < distance(logits(checkpoint, quant=quant), logits(checkpoint)) < 0.05


def test_plain_rounding_says_once_that_convert_does_better(made, caplog, tmp_path):
    source, checkpoint, engine = made("qwen3")
    convert.run([f"--model={source}", f"--output-dir={tmp_path}/int8"])
    for model, times in ((source, 1), (tmp_path / "int8", 1), (checkpoint, 0), (engine, 0)):
        caplog.clear()
        assert distance(logits(model, quant="int4"), logits(source, quant="none")) < 0.4
        assert caplog.text.count(f"{model} are rounded plainly; `treadle convert --quant int4`") == times


def test_build_rounds_a_wider_checkpoint_as_generate_does(made, caplog, tmp_path):
    source, _, _ = made("qwen3")
    convert.run([f"--model={source}", f"--output-dir={tmp_path}/wide", "--quant=none"])
    engine = build_engine(tmp_path / "wide", tmp_path / "engine", "--quant=int4")
    assert "rounded plainly" in caplog.text
    assert torch.equal(logits(engine), logits(source, quant="int4"))


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_with_no_calibration_the_sensitive_matrices_stay_int8(tmp_path, monkeypatch, family):
    source = tiny.write_model(tmp_path / "source", family, num_hidden_layers=8)
    convert.run([f"--model={source}", f"--output-dir={tmp_path}/wide", "--quant=none"])
    engine = build_engine(tmp_path / "wide", tmp_path / "engine", "--quant=int4")
    spared = [name.split(".")[2:4] for name in json.loads((engine / "treadle.json").read_text())["int8_matrices"]]
    assert [layer for layer, part in spared if part == "self_attn"] == [*"01234567"]
    assert [layer for layer, part in spared if part != "self_attn"] == ["0", "7"]
    exact, mixed = logits(source, quant="none"), logits(source, quant="int4")
    assert torch.equal(logits(engine), mixed)
    monkeypatch.setattr("treadle.runtime.source.int8_matrices", lambda *_: [])
    assert distance(mixed, exact) < 0.9 * distance(logits(source, quant="int4"), exact)


def test_an_engine_drafts_for_a_model_in_int8(made):
    (source, _, engine), sampling = made("llama"), Sampling(max_new_tokens=12, ignore_eos=True)
    llm = LLM(source, threads=1, next_n=2, draft_model_path=engine)
    assert llm.generate([IDS], sampling) == LLM(source, threads=1).generate([IDS], sampling)
    assert llm._runtime.engine.accepted > 0


def test_ascend_refuses_it_in_one_line(made):
    source, checkpoint, _ = made("llama")
    for model, quant in ((source, "int4"), (checkpoint, "auto")):
        with pytest.raises(UserError, match=r"^the ascend backend has no int4; [^\n]*$"):
            LLM(model, quant=quant, device="npu")


@pytest.mark.parametrize("family", ["llama", "granitemoe", "deepseek_v3", "gemma3_text", "qwen3_5_text"])
def test_the_bits_do_not_depend_on_batch_chunks_threads_or_mode(made, family, monkeypatch):
    monkeypatch.setattr(host, "allowed_cpus", lambda: 8)
    _, checkpoint, _ = made(family)
    expected = logits(checkpoint)
    for tokens, threads, mode in ((1, 1, "replay"), (2, 2, "eager"), (3, 1, "replay"), (9, 3, "replay")):
        assert torch.equal(
            LLM(checkpoint, max_step_tokens=tokens, threads=threads, exe_mode=mode).logits(IDS), expected
        )
    llm, sampling = LLM(checkpoint, threads=2), Sampling(max_new_tokens=20, temperature=1.0, seed=3, ignore_eos=True)
    prompts = [tiny.tokens(length, seed=length) for length in (1, 7, 16, 33, 40)]
    assert llm.generate(prompts, sampling) == [llm.generate([prompt], sampling)[0] for prompt in prompts]


def test_an_mtp_layer_drafts(made):
    _, _, engine = made("deepseek_v3")
    sampling = Sampling(max_new_tokens=12, ignore_eos=True)
    llm = LLM(engine, threads=1, next_n=2, drafter="mtp")
    assert llm.generate([IDS], sampling) == LLM(engine, threads=1).generate([IDS], sampling)
    assert llm._runtime.engine.drafted >= 12


def test_other_programs_can_read_a_checkpoint(made):
    """By the formula in docs/formats.md."""
    source, checkpoint, _ = made("llama")
    tensors, name = safetensors.torch.load_file(checkpoint / "weights.safetensors"), "model.layers.0.mlp.down_proj"
    values, scales, units = (tensors[f"{name}.weight_{role}"] for role in ("int4", "scale", "unit"))
    hadamard, i = torch.ones(1, 1), torch.arange(64)
    for _ in range(6):
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    levels = (values[..., i // 8 * 4 + i % 4] >> (i & 4) & 15) - 8
    rotated = levels * scales[..., i // 2 % 2] * units[..., None, None]
    restored = (rotated @ hadamard / 8 * tensors["rotation_signs"]).flatten(1)[:, :101]
    original = safetensors.torch.load_file(source / "model.safetensors")[f"{name}.weight"]
    assert (restored - original).std() < 0.12 * original.std()


def test_a_tied_embedding_is_stored_once_and_older_readers_refuse_the_files(made):
    _, checkpoint, engine = made("qwen3")
    for folder, version, expected in (
        (checkpoint, 3, {"model.embed_tokens.weight_int8", "model.embed_tokens.weight_scale"}),
        (engine, 4, {"packed.model.embed_tokens.weight", "packed.model.embed_tokens.signs"}),
    ):
        manifest = json.loads((folder / "treadle.json").read_text())
        assert manifest["version"] == version
        assert {name for name in manifest["tensors"] if "embed_tokens" in name or "lm_head" in name} == expected


@pytest.mark.parametrize("name", ["checkpoint_v2", "engine_v3"])
def test_released_formats_still_open(name):
    """Written from a random tied Llama. The logits are transformers', for the weights that docs/formats.md gives."""
    recorded = json.loads((RELEASED / "expected.json").read_text())
    expected = torch.tensor(recorded["logits"])
    assert distance(logits(RELEASED / name, recorded["token_ids"])[:, : expected.shape[1]], expected) < 0.03


def test_a_taken_folder_is_refused_before_the_long_work(made, monkeypatch):
    source, checkpoint, _ = made("llama")
    monkeypatch.setattr(samples, "SEQUENCES", None)
    with pytest.raises(UserError, match="not an empty folder"):
        convert_to_int4(source, checkpoint)


RANK_PROGRAM = """
import json, os, sys, torch
from treadle import LLM
cases, ids, folder = json.loads(sys.argv[1])
torch.save([LLM(**keywords, threads=1).logits(ids) for keywords in cases], f"{folder}/{os.environ['RANK']}.pt")
"""


def test_two_ranks_hold_slices_of_it(made, tmp_path):
    plans = {
        "llama": ("attn", "dense", "embed", "lmhead"),
        "qwen3": ("attn", "lmhead"),
        "grok-1": ("moe", "embed"),
        "granitemoe": ("attn", "moe"),
        "deepseek_v3": ("attn", "shared"),
        "gemma3_text": ("attn", "dense"),
        "qwen3_5_text": ("attn", "embed"),
    }
    cases = []
    for family, kinds in plans.items():
        source, checkpoint, _ = made(family)
        plan = [f"parallel_config.{key}=2" for key in ("world_size", *(f"{kind}_tp_size" for kind in kinds))]
        engine = build_engine(checkpoint, tmp_path / family, *(f"--set={each}" for each in plan))
        cases += [{"model": str(checkpoint), "set": plan}, {"model": str(engine)}]
        cases.append({"model": str(source), "set": plan, "quant": "int4"})
    (script := tmp_path / "ranks.py").write_text(RANK_PROGRAM)
    options = Options(accelerator="cpu", devices="2", python=sys.executable)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    outcome = launch(
        make_plan([str(script), json.dumps([cases, IDS, str(tmp_path)])], options, environment=environment)
    )
    assert outcome.exit_code == 0, outcome.report
    results = iter(torch.load(tmp_path / "0.pt"))
    for family, from_checkpoint, from_engine, rounded in zip(plans, results, results, results, strict=True):
        source, checkpoint, _ = made(family)
        assert torch.equal(from_checkpoint, from_engine)
        assert distance(from_checkpoint, logits(checkpoint)) < 0.05
        exact = logits(source, quant="none")
        assert distance(rounded, exact) < 1.2 * distance(logits(source, quant="int4"), exact)


CONVERT_AND_PRINT_PEAK = """
import sys, torch
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
before = peak()
from treadle.cli import convert
convert.run(["--quant=int4", "--model", sys.argv[1], "--output-dir", sys.argv[2]])
print(peak() - before)
"""


@pytest.mark.slow
def test_a_real_model_calibrates_in_bounded_memory_and_errs_far_less(tmp_path):
    source, checkpoint = real_model.folder(), tmp_path / "checkpoint"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    peak = subprocess.check_output([sys.executable, "-c", CONVERT_AND_PRINT_PEAK, source, checkpoint], env=environment)
    assert int(peak.split()[-1]) < 3 * 113e6 + 200e6  # What any conversion may take, by its largest tensor in float32.
    assert sum(path.stat().st_size for path in checkpoint.iterdir()) < 91_726_880  # llama.cpp's Q4_0 file.
    ids = LLM(source).encode(json.__doc__)[:512]
    exact = logits(source, ids, quant="none", dtype="float32").log_softmax(-1)

    def divergence(model):
        return (exact.exp() * (exact - logits(model, ids, quant="int4").log_softmax(-1))).sum(-1).mean()

    assert divergence(checkpoint) < 2 / 3 * divergence(source)
