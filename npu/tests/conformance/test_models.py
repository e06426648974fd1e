"""Whole models through `LLM`, against the reference backend."""

import dataclasses

import torch

from npu.tests import tiny
from npu.tests.conformance.targets import on_every_target, row_errors
from treadle import LLM, Sampling

MODELS = {family: (family, "none") for family in tiny.FAMILIES}
MODELS |= {f"{family}-int8": (family, "int8") for family in ("llama", "qwen3_moe")}


@on_every_target("family quant", MODELS, long=set(MODELS) - {"qwen3_moe"})
def test_a_model_agrees_with_the_reference(tmp_path, target, family, quant):
    tiny.write_model(tmp_path, family, dtype=torch.bfloat16)
    shared = {"max_step_tokens": 40, "max_batch_size": 4, "max_context": 128, "threads": 1}
    # Ascend rounds to an int8 of its own, whose error would add to the reference's.
    oracle_quant = quant if target.backend == "cuda" else "none"
    oracle = LLM(tmp_path, backend="reference", device="cpu", dtype="float32", quant=oracle_quant, **shared)
    llm = LLM(tmp_path, quant=quant, **dataclasses.asdict(target), **shared)
    # The reference also quantises the inputs of an int8 matrix.
    tolerance = max(2 * target.tolerance(), 0.06 if quant == "int8" else 0)
    # Narrow numbers may tip a close choice of experts, which changes a whole row.
    share = 1.0 if (target.dtype, quant) == ("float32", "none") else 0.8

    prompt = tiny.tokens(43)
    assert row_errors(llm.logits(prompt), oracle.logits(prompt)).quantile(share) < tolerance

    prompts = [tiny.tokens(count, seed=count) for count in (2, 15, 31)]
    outputs = llm.generate(prompts, Sampling(max_new_tokens=3 if target.is_interpreted else 20, ignore_eos=True))
    shortfalls = []
    for prompt, output in zip(prompts, outputs, strict=True):
        logits = oracle.logits(prompt + output.token_ids)[len(prompt) - 1 : -1]
        chosen = logits.gather(1, torch.tensor(output.token_ids)[:, None])[:, 0]
        shortfalls.append((logits.amax(1) - chosen) / logits.std(1))
    assert torch.cat(shortfalls).quantile(share) < 2 * tolerance
