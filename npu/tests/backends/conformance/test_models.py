"""Whole models through `LLM`, against the reference backend. Every row counts."""

import dataclasses

import pytest
import torch

from npu.tests import tiny
from npu.tests.backends.conformance.targets import interpreted, on_every_target, row_errors
from treadle import LLM, Sampling
from treadle.weights.formats import SCHEMES, Int8Weight

MODELS = {family: (family, "none") for family in tiny.FAMILIES}
MODELS |= {f"{family}-int8": (family, "int8") for family in ("llama", "qwen3_moe", "gemma3_text", "qwen3_5_text")}
# Narrow numbers may tip a close choice of experts, which changes a whole row. So there every token takes every expert,
# and choosing is left to float32 and to the operators' own tests.
ALL_EXPERTS = {
    "mixtral": {"num_experts_per_tok": 5},
    "qwen3_moe": {"num_experts_per_tok": 7},
    "granitemoe": {"num_experts_per_tok": 5},
    "deepseek_v3": {"num_experts_per_tok": 12, "topk_group": 4},
    "grok-1": {"num_experts_per_tok": 4},
}


@on_every_target("family quant", MODELS, long=set(MODELS) - {"qwen3_moe"})
def test_a_model_agrees_with_the_reference(tmp_path, monkeypatch, target, family, quant):
    is_exact = (target.dtype, quant) == ("float32", "none")
    tiny.write_model(tmp_path, family, dtype=torch.bfloat16, **{} if is_exact else ALL_EXPERTS.get(family, {}))
    shared = {"max_step_tokens": 40, "max_batch_size": 4, "max_context": 128, "threads": 1}
    # Ascend rounds to an int8 of its own, whose error would add to the reference's.
    oracle_quant = "none" if target.backend == "ascend" else quant
    with monkeypatch.context() as patch:
        if target.backend == "cuda" and tiny.FAMILIES[family].get("tie_word_embeddings"):  # It reads the head's rows.
            patch.setitem(SCHEMES, "int8", SCHEMES["int8"]._replace(embedding=Int8Weight))
        oracle = LLM(tmp_path, backend="reference", device="cpu", dtype="float32", quant=oracle_quant, **shared)
    llm = LLM(tmp_path, quant=quant, **dataclasses.asdict(target), **shared)
    tolerance = max(2 * target.tolerance(), 0.06 if quant == "int8" and target.backend != "cuda" else 0)
    if target.backend == "cuda":  # It rounds no inputs, so neither may the reference.
        monkeypatch.setattr(Int8Weight, "multiply", lambda weight, x: x @ weight.restored(x.shape[1]).T)

    prompt = tiny.tokens(43)
    assert row_errors(llm.logits(prompt), oracle.logits(prompt)).max() < tolerance

    prompts = [tiny.tokens(count, seed=count) for count in (2, 15, 31)]
    outputs = llm.generate(prompts, Sampling(max_new_tokens=3 if target.is_interpreted else 20, ignore_eos=True))
    for prompt, output in zip(prompts, outputs, strict=True):
        logits = oracle.logits(prompt + output.token_ids)[len(prompt) - 1 : -1]
        chosen = logits.gather(1, torch.tensor(output.token_ids)[:, None])[:, 0]
        assert ((logits.amax(1) - chosen) / logits.std(1)).max() < 2 * tolerance


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.MORE_FAMILIES)
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_cuda_backend_mixes_its_kernels_with_the_defaults(tmp_path, device, family):
    shared = {"quant": "none", "dtype": "float32", "max_step_tokens": 16, "max_batch_size": 2, "max_context": 64}
    prompt, folder = tiny.tokens(33 if device == "cuda" else 17), tiny.write_model(tmp_path, family)
    expected = LLM(folder, backend="reference", device="cpu", **shared).logits(prompt)
    assert row_errors(LLM(folder, backend="cuda", device=device, **shared).logits(prompt), expected).max() < 4e-4
