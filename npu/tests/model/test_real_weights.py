"""Published checkpoints, as the hub has them."""

import pytest
import torch
import transformers

from npu.tests import real_model
from npu.tests.model.oracle import logits_of
from treadle import LLM, Sampling

pytestmark = pytest.mark.slow

TEXT = (
    "A treadle is a lever worked by the foot. Before electric motors, it drove looms, lathes and sewing machines, and"
)


@pytest.mark.parametrize(
    ("name", "repository"), [("openai-community/gpt2", "gpt2"), ("ibm-granite/granite-4.0-350m", "granite_4_350m")]
)
def test_a_real_model_agrees_with_transformers(name, repository):
    folder = real_model.folder(name, repository)
    llm = LLM(folder, quant="none", dtype="float32", max_context=256)
    prompt = llm.encode(TEXT)
    assert prompt == transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    new = llm.generate([prompt], Sampling(max_new_tokens=16, ignore_eos=True))[0].token_ids
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), prompt + new)
    torch.testing.assert_close(llm.logits(prompt + new), expected, atol=1e-3, rtol=0)
    assert new == expected[len(prompt) - 1 : -1].argmax(-1).tolist()
    ours, theirs = LLM(folder, max_context=256).logits(prompt + new).log_softmax(-1), expected.log_softmax(-1)
    assert (theirs.exp() * (theirs - ours)).sum(-1).mean() < 0.02
