"""FP8 checkpoints, `treadle convert` and `treadle build`."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import sentencepiece
import torch

from npu.tests import tiny
from treadle import LLM, Sampling, UserError
from treadle.cli import build, convert, evaluate
from treadle.runtime.calibration import samples
from treadle.runtime.source import open_source

IDS = tiny.tokens(40)
RELEASED = Path(__file__).parents[1] / "formats"


def export(source, root, *flags, build_flags=()):
    convert.run([f"--model={source}", f"--output-dir={root}/checkpoint", *flags])
    build.run([f"--checkpoint-dir={root}/checkpoint", f"--output-dir={root}/engine", *build_flags])
    return root / "checkpoint", root / "engine"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    source = tiny.write_model(root / "source")
    return source, *export(source, root, build_flags=["--max-context=100"])


@pytest.mark.parametrize(
    "family", [*tiny.FAMILIES, *(pytest.param(each, marks=pytest.mark.slow) for each in tiny.MORE_FAMILIES)]
)
@pytest.mark.parametrize(("quant", "dtype"), [("int8", "auto"), ("none", "float16")])
def test_every_form_gives_the_same_bits(tmp_path, family, quant, dtype):
    source = tiny.write_model(tmp_path / "source", family, dtype=torch.bfloat16 if quant == "int8" else torch.float32)
    checkpoint, engine = export(source, tmp_path, f"--quant={quant}", f"--dtype={dtype}")
    expected = LLM(source, quant=quant, dtype=dtype).logits(IDS)
    assert torch.equal(LLM(checkpoint, quant=quant).logits(IDS), expected)
    assert torch.equal(LLM(engine).logits(IDS), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.MORE_FAMILIES)
def test_calibration_reaches_every_matrix(tmp_path, monkeypatch, family):
    monkeypatch.setattr(samples, "SEQUENCES", 18)
    monkeypatch.setattr(samples, "LENGTH", 100)
    source = tiny.write_model(tmp_path / "source", family)
    checkpoint, engine = export(source, tmp_path, "--quant=int4")
    ids = tiny.tokens(400)  # Enough for a steady median, where rounding changes many a token's experts.
    monkeypatch.setattr("treadle.runtime.source.int8_matrices", lambda *_: [])  # The same matrices in four bits.
    exact, plain = (LLM(source, quant=quant).logits(ids) for quant in ("none", "int4"))
    calibrated = LLM(checkpoint).logits(ids)
    assert torch.equal(calibrated, LLM(engine).logits(ids))
    assert (calibrated - exact).std(1).median() < (plain - exact).std(1).median() < 0.7 * exact.std()


def test_other_programs_can_read_a_checkpoint_and_undo_its_rotation(made):
    source, checkpoint, _ = made
    tensors = safetensors.torch.load_file(checkpoint / "weights.safetensors")
    hadamard = torch.ones(1, 1)
    for _ in range(6):
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    rotated = tensors["lm_head.weight_int8"] * tensors["lm_head.weight_scale"].float()[..., None]
    restored = (rotated @ hadamard / 8 * tensors["rotation_signs"]).flatten(1)[:, :78]
    original = safetensors.torch.load_file(source / "model.safetensors")["lm_head.weight"]
    assert (restored - original).std() < 0.01 * original.std()


@pytest.mark.parametrize("settings", [{"backend": "reference"}, {"quant": "none"}], ids=str)
def test_any_backend_can_use_or_undo_the_rotation(made, settings):
    expected = LLM(made[0], quant="none").logits(IDS)
    assert 0 < (LLM(made[1], **settings).logits(IDS) - expected).std() < 0.05 * expected.std()


def test_fp8_blocks(tmp_path):
    """Blocks of 16 by 32 leave partial ones at both edges, and the shards part each weight from its scales."""
    exact = {}

    def to_fp8(tensors):
        for name, weight in list(tensors.items()):
            exact[name] = tensors.pop(name)
            tensors[name] = weight
            if "proj" in name:
                scales = (1 + torch.rand(-(-len(weight) // 16), -(-weight.shape[1] // 32))) / 500
                spread = torch.kron(scales, torch.ones(16, 32))[: len(weight), : weight.shape[1]]
                tensors[name], tensors[f"{name}_scale_inv"] = (
                    (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn),
                    scales,
                )
                exact[name] = tensors[name].float() * spread

    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 32]}
    fp8 = tiny.write_model(tmp_path / "fp8", "deepseek_v3", shards=2, edit=to_fp8, quantization_config=settings)
    plain = tiny.write_model(tmp_path / "plain", "deepseek_v3", edit=lambda tensors: tensors.update(exact))
    assert torch.equal(LLM(fp8, quant="none").logits(IDS), LLM(plain, quant="none").logits(IDS))
    assert torch.equal(LLM(export(fp8, tmp_path)[1]).logits(IDS), LLM(plain).logits(IDS))


def test_a_vocab_file_travels_with_the_model(tmp_path):
    source, model = tiny.write_model(tmp_path / "source", "grok-1"), io.BytesIO()
    (source / "tokenizer.json").unlink()
    sentences = iter(["the treadle turns the wheel", "a foot works the treadle"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, model_type="bpe", vocab_size=290, byte_fallback=True
    )
    (vocab := tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    with pytest.raises(UserError, match="--vocab-file"):
        LLM(source)
    with pytest.raises(UserError, match="as a SentencePiece model"):
        LLM(source, vocab_file=source / "config.json")
    processor, prompt = sentencepiece.SentencePieceProcessor(str(vocab)), "the wheel é"
    llm = LLM(export(source, tmp_path, f"--vocab-file={vocab}")[1])
    assert llm.encode(prompt) == processor.encode(prompt)
    output = llm.generate(prompt, Sampling(max_new_tokens=30, temperature=2.0, seed=0, ignore_eos=True))[0]
    assert prompt + output.text == processor.decode([i for i in llm.encode(prompt) + output.token_ids if i < 290])


def test_xais_pickles_are_refused(tmp_path):
    (tmp_path / "ckpt-0").mkdir()
    with pytest.raises(UserError, match=r"pickles.*hpcai-tech/grok-1"):
        LLM(tmp_path)


@pytest.mark.parametrize("name", ["checkpoint_v1", "engine_v1", "hybrid/checkpoint_v3", "hybrid/engine_v4"])
def test_released_formats_still_open(name):
    """Written from a random DeepSeek-V3 or Qwen3.5; the logits are transformers' for the unquantised model."""
    recorded = json.loads((RELEASED / name).with_name("expected.json").read_text())
    logits, expected = LLM(RELEASED / name).logits(recorded["token_ids"]), torch.tensor(recorded["logits"])
    assert (logits[:, : expected.shape[1]] - expected).std() < 0.1 * expected.std()


@pytest.mark.parametrize(
    ("name", "shape"),
    [("packed.lm_head.0.weight", None), ("model.embed_tokens.weight", None), ("model.embed_tokens.weight", (1, 1))],
    ids=["missing", "checksum", "shape"],
)
def test_swapped_rank_files_are_named(tmp_path, name, shape):
    engine = shutil.copytree(RELEASED / "engine_v2_ranks", tmp_path / "engine", copy_function=shutil.copyfile)
    for rank in (0, 1):
        file = f"weights.rank{rank}.safetensors"
        shutil.copyfile(RELEASED / "engine_v2_ranks" / file, engine / f"weights.rank{1 - rank}.safetensors")
    with pytest.raises(UserError, match="were the ranks' files swapped"):
        open_source(engine).tensors.read(name, shape)


def test_a_key_that_a_release_let_pass_is_only_warned_of_in_what_it_converted(tmp_path, caplog):
    folder = shutil.copytree(RELEASED / "checkpoint_v1", tmp_path / "copy", copy_function=shutil.copyfile)
    config, manifest = (json.loads((folder / name).read_text()) for name in ("config.json", "treadle.json"))
    (folder / "config.json").write_text(json.dumps(config | {"topk_method": "greedy"}))
    manifest["files"]["config.json"] = hashlib.sha256((folder / "config.json").read_bytes()).hexdigest()
    (folder / "treadle.json").write_text(json.dumps(manifest))
    assert torch.equal(LLM(folder).logits([1, 2, 3]), LLM(RELEASED / "checkpoint_v1").logits([1, 2, 3]))
    assert caplog.text.count("topk_method must be noaux_tc") == 1


def test_an_old_checksum_still_finds_damage(tmp_path):
    path = (
        shutil.copytree(RELEASED / "engine_v1", tmp_path / "copy", copy_function=shutil.copyfile)
        / "weights.safetensors"
    )
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))
    with pytest.raises(UserError, match="wrong checksum"):
        LLM(path.parent)


def swap_two_rows(data):
    """Inside one block of 4 KiB, of the last tensor that is large enough."""
    size = int.from_bytes(data[:8], "little")
    spans = [entry["data_offsets"] for entry in json.loads(data[8 : 8 + size]).values()]
    at = 8 + size + max(start for start, end in spans if end - start >= 4096)
    return data[:at] + data[at + 64 : at + 128] + data[at : at + 64] + data[at + 128 :]


def flip_a_bit(data):
    return data[:-5000] + bytes([data[-5000] ^ 1]) + data[-4999:]


@pytest.mark.parametrize("which", [1, 2], ids=["checkpoint", "engine"])
@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weights.safetensors", flip_a_bit, "weights.safetensors is damaged"),
        ("weights.safetensors", swap_two_rows, "weights.safetensors is damaged"),
        ("weights.safetensors", lambda data: data[:-1], "weights.safetensors is truncated"),
        ("weights.safetensors", None, "weights.safetensors is missing"),
        ("config.json", lambda data: data.replace(b"512", b"513"), "config.json is missing, damaged or edited"),
        ("treadle.json", lambda data: data.replace(b'"version": ', b'"version": 9'), "version 9[34] .* reads up to"),
        ("treadle.json", lambda data: data[:50], "treadle.json is not valid JSON"),
        ("treadle.json", None, "unfinished"),
    ],
)
def test_damage_is_refused_by_name(made, tmp_path, which, name, damage, message):
    path = shutil.copytree(made[which], tmp_path / "copy") / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(UserError, match=message):
        LLM(path.parent)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda"}, "an engine for cpu, not cuda"),
        ({"backend": "reference"}, "not the reference backend"),
        ({"quant": "none"}, "built with quant int8"),
        ({"max_context": 101}, "built for 100 positions"),
    ],
)
def test_an_engine_keeps_to_what_it_was_built_for(made, settings, message):
    with pytest.raises(UserError, match=message):
        LLM(made[2], **settings)


def test_eval_needs_an_unconverted_baseline_of_the_same_vocabulary(made, tmp_path):
    flags = [f"--model={made[2]}", f"--text-file={__file__}", "--window=8"]
    other = tiny.write_model(tmp_path, vocab_size=300)
    for baseline, message in ((made[1], "is converted"), (other, "different vocabularies")):
        with pytest.raises(UserError, match=message):
            evaluate.run([*flags, f"--baseline={baseline}"])


def test_the_current_folder_is_not_replaced(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="current folder"):
        convert.run([f"--model={made[0]}", "--output-dir=."])


def test_build_takes_no_hub_name(tmp_path):
    with pytest.raises(UserError, match="no folder owner/model; make a checkpoint with `treadle convert`"):
        build.run(["--checkpoint-dir=owner/model", f"--output-dir={tmp_path}/engine"])


def test_nothing_is_overwritten(made):
    source, checkpoint, engine = made
    for target in made:
        with pytest.raises(UserError, match="not an empty folder"):
            convert.run([f"--model={source}", f"--output-dir={target}"])
    with pytest.raises(UserError, match="not a Treadle checkpoint"):
        build.run([f"--checkpoint-dir={source}", f"--output-dir={engine}2"])
    assert torch.equal(LLM(source).logits(IDS), LLM(checkpoint).logits(IDS))


def run_convert(source, output, before="", after=""):
    program = f"import os, resource, sys, torch\n{before}\n"
    program += f"from treadle.cli import convert\nconvert.run(sys.argv[1:])\n{after}"
    command = [sys.executable, "-c", program, f"--model={source}", f"--output-dir={output}"]
    return subprocess.run(
        command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, capture_output=True, text=True
    )


def test_a_kill_leaves_nothing_that_loads_and_the_next_run_clears_it(made, tmp_path):
    kill = "import shutil; shutil.copyfile = lambda *_: os.kill(os.getpid(), 9)"
    assert run_convert(made[0], tmp_path / "out", before=kill).returncode == -9
    (leftover,) = tmp_path.iterdir()
    with pytest.raises(UserError, match="unfinished"):
        LLM(leftover)
    convert.run([f"--model={made[0]}", f"--output-dir={tmp_path}/out"])
    assert os.listdir(tmp_path) == ["out"]


def test_a_full_disk_leaves_nothing(made, tmp_path):
    result = run_convert(
        made[0], tmp_path / "out", before="resource.setrlimit(resource.RLIMIT_FSIZE, (99_999, 99_999))"
    )
    assert "UserError: cannot write" in result.stderr
    assert os.listdir(tmp_path) == []


def test_converting_takes_the_memory_of_a_tensor_not_of_the_model(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16}
    source = tiny.write_model(tmp_path / "source", **sizes)
    peak = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024"
    result = run_convert(source, tmp_path / "out", before=f"before = {peak}", after=f"print({peak} - before)")
    assert int(result.stdout.split()[-1]) < 80e6 < (source / "model.safetensors").stat().st_size / 2
