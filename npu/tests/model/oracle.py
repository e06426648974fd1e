"""transformers' model for a checkpoint, and the comparisons with it."""

import json

import torch
import transformers

from npu.tests import tiny
from treadle import LLM

_STEP_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}


def oracle(folder):
    """It must find every tensor that it needs, and no other. Only eager attention caps scores."""
    kind, config = transformers.AutoModelForCausalLM, json.loads((folder / "config.json").read_text())
    settings = {"dtype": torch.float32, "experts_implementation": "eager", "attn_implementation": "eager"}
    if config["model_type"] == "step3p5":  # transformers has it only inside the multimodal model.
        kind = transformers.AutoModelForImageTextToText
        settings["config"] = transformers.Step3p7Config(text_config=config, vision_config=_STEP_TOWER)
    model, loading = kind.from_pretrained(folder, output_loading_info=True, **settings)
    assert not [key for keys in loading.values() for key in keys if "vision" not in key and "projector" not in key]
    return model.eval().requires_grad_(False)


def logits_of(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].detach()


def check_every_backend(folder, ids, expected):
    for backend in ("cpu", "reference"):
        # Steps of one token are cached decoding.
        for step_tokens in (512, 1):
            llm = LLM(folder, quant="none", dtype="float32", backend=backend, max_step_tokens=step_tokens)
            torch.testing.assert_close(llm.logits(ids), expected, atol=2e-4, rtol=0)
        for narrow in ({"quant": "int8"}, {"quant": "none", "dtype": "bfloat16"}):
            # The median, since rounding now and then changes a token's experts. A wrong model is off by about 1.
            error = (LLM(folder, backend=backend, **narrow).logits(ids) - expected).abs().median() / expected.std()
            assert 0 < error < 0.05


def check_logits(folder, model, length=50, **settings):
    tiny.write_tokenizer(folder)
    logits = LLM(folder, quant="none", dtype="float32", **settings).logits(ids := tiny.tokens(length))
    torch.testing.assert_close(logits, logits_of(model, ids), atol=2e-4, rtol=0)
