"""Checkpoints that other libraries quantised, against the same model with those libraries' unpacked weights."""

import json
import random

import pytest
import safetensors.torch
import torch

from npu.tests import tiny
from npu.tests.weights.make_packed_layers import CASES
from npu.tests.weights.packed_model import write
from treadle import LLM, UserError

IDS = tiny.tokens(30)


def errors(folder, floats):
    """With the weights widened to float32, and as the model runs by default."""
    expected, widened = (LLM(each, quant="none", dtype="float32").logits(IDS) for each in (floats, folder))
    return [(each - expected).norm() / expected.norm() for each in (widened, LLM(folder).logits(IDS))]


@pytest.mark.parametrize("case", CASES)
def test_gptq_and_awq(tmp_path, caplog, case):
    widened, native = errors(write(tmp_path, case), tmp_path / "floats")
    assert widened == 0
    assert native < 0.02
    assert ("load as int8" in caplog.text) == (case == "gptq_groups_of_16")


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gptq", {"bits": 3}, "bits is 3"),
        ("gptq", {"checkpoint_format": "marlin"}, 'not "marlin"'),
        ("gptq", {"dynamic": {"-:.*up_proj": {}}}, "dynamic is"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format is"),
        ("gptq", {"rotation": "hadamard"}, "rotation is hadamard"),
        ("awq", {"adapter": {"name": "lora"}}, "adapter is"),
        ("gptq", {"bits": 8}, "qzeros has shape"),
        ("gptq_desc_act", {"group_size": 128}, "g_idx does not put 128 inputs in each group"),
        ("awq", {"version": "gemv"}, "version is gemv"),
    ],
)
def test_refusals(tmp_path, case, changes, message):
    with pytest.raises(UserError, match=message):
        LLM(write(tmp_path, case, **changes))


def test_what_says_how_to_unpack_must_be_there(tmp_path):
    with pytest.raises(UserError, match=r"there is no \S+g_idx"):
        LLM(write(tmp_path, "gptq_desc_act", lambda tensors: tensors.pop("g_idx")))
    config = json.loads((write(tmp_path, "gptq") / "config.json").read_text())
    (tmp_path / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="has GPTQ or AWQ weights, but"):
        LLM(tmp_path)


@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_a_damaged_layer_loads_or_is_refused(tmp_path, count):
    chance, refused = random.Random(count), 0
    changes = [
        torch.flatten,
        torch.Tensor.char,
        torch.Tensor.float,
        torch.Tensor.long,
        torch.neg,
        lambda t: t[:1],
        lambda t: t[None],
    ]

    def damage(tensors):
        tensor = tensors.pop(name := chance.choice(sorted(tensors)))
        tensors.update({name: chance.choice(changes)(tensor)} if chance.random() < 0.9 else {})

    for _ in range(count):
        try:
            LLM(write(tmp_path, chance.choice(list(CASES)), damage))
        except UserError:
            refused += 1
    assert refused > count / 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "changes", "format", "most_bits"),
    [
        ("W8A8", {}, "int-quantized", 8.5),
        ("W8A8", {"symmetric": False, "strategy": "tensor"}, "int-quantized", 8.5),
        ("W8A16", {}, "pack-quantized", 8.5),
        ("W4A16", {}, "pack-quantized", 4.25),
        ("W4A16_ASYM", {}, "pack-quantized", 4.25),
        ("W4A16_ASYM", {"group_size": 32}, "pack-quantized", 5),
        ("W4A8", {}, "int-quantized", 4.25),
        ("FP8", {}, "float-quantized", 8.25),
        ("FP8_DYNAMIC", {}, "float-quantized", 8.25),
        ("FP8_BLOCK", {}, "float-quantized", 8.25),
    ],
)
def test_compressed_tensors(tmp_path, caplog, preset, changes, format, most_bits):
    import transformers
    from compressed_tensors import ModelCompressor, quantization

    floats = tiny.write_model(tmp_path / "floats", hidden_size=384, intermediate_size=256, head_dim=64)
    model, scheme = (
        transformers.AutoModelForCausalLM.from_pretrained(floats),
        quantization.preset_name_to_scheme(preset, ["Linear"]),
    )
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    layers = {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
    for layer in layers.values():
        most = 448 if "FP8" in preset else 1 << scheme.weights.num_bits - 1
        layer.weight_scale.data = ((1 + torch.rand_like(layer.weight_scale)) * 0.15 / most).bfloat16().float()
        if not scheme.weights.symmetric:
            layer.weight_zero_point.data = torch.randint_like(layer.weight_zero_point, -3, 4)
    compressor, folder = ModelCompressor.from_pretrained_model(model, quantization_format=format), tmp_path / "packed"
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    tiny.write_tokenizer(folder)
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["format"] == format
    compressor.decompress_model(model)
    unpacked = {f"{name}.weight": each.weight.data.float() for name, each in layers.items()}
    tiny.write_model(
        floats, hidden_size=384, intermediate_size=256, head_dim=64, edit=lambda tensors: tensors.update(unpacked)
    )

    widened, native = errors(folder, floats)
    assert widened < 1e-5
    assert native < 0.04
    assert ("some FP8 weights load as int8" in caplog.text) == ("FP8" in preset)
    in_layers = LLM(folder)._runtime.placement.weight_bytes - 4 * model.lm_head.weight.numel()
    assert 8 * in_layers <= most_bits * sum(each.numel() for each in unpacked.values())


@pytest.mark.slow
def test_gpt_oss_keeps_its_mxfp4(tmp_path, caplog):
    from transformers.integrations import mxfp4

    sizes, stored = {"hidden_size": 96, "intermediate_size": 64, "num_experts_per_tok": 6}, {}
    generator = torch.Generator().manual_seed(0)

    def round_off(tensors):
        stored.update(tensors)
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, width, rows = stored.pop(name).shape
            blocks = torch.randint(256, (experts, rows, width // 32, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
            stored.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            tensors[name] = mxfp4.convert_moe_packed_tensors(blocks, scales).float().contiguous()

    floats = tiny.write_model(tmp_path / "floats", "gpt_oss", edit=round_off, **sizes)
    tiny.write_model(tmp_path, "gpt_oss", quantization_config={"quant_method": "mxfp4"}, **sizes)
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    with caplog.at_level("INFO", "treadle"):
        widened, native = errors(tmp_path, floats)
    assert widened == 0
    assert native < 0.04
    assert "MXFP4 weights (" in caplog.text
