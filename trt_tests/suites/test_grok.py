"""Grok-1 with int8 weights and bfloat16, split over eight GPUs, on both engines."""

import os

import pytest

from treadle_qualify import Task, TensorRTLLM, Treadle, gates, llm_models_root, unmet
from treadle_qualify.fixtures import Qualify

pytestmark = [pytest.mark.skip_less_device(8), pytest.mark.skip_less_device_memory(80000)]

TASK = Task(timeout=4 * 3600)
GATES = [gates.Rouge(15), gates.WrongArticle()]


@pytest.mark.multi_gpu
def test_treadle(qualify: Qualify, grok_code_root: str) -> None:
    model = os.path.join(llm_models_root(), "grok-1-safetensors")
    if not os.path.isdir(model):
        unmet("hpcai-tech/grok-1, saved as safetensors", f"no folder {model}")
    vocab_file = os.path.join(grok_code_root, "tokenizer.model")
    qualify(
        Treadle(model, quant="int8", dtype="bfloat16", device="cuda", tp=8, vocab_file=vocab_file), GATES, task=TASK
    )


@pytest.mark.trtllm
def test_tensorrt_llm(
    qualify: Qualify,
    llm_root: str,
    grok_model_root: str,
    grok_code_root: str,
    llm_datasets_root: str,
    llm_rouge_root: str,
) -> None:
    places = [os.path.join(llm_root, "examples", place) for place in ("grok", "models/contrib/grok")]
    if not (example := next(filter(os.path.isdir, places), None)):
        unmet("a checkout of TensorRT-LLM 1.2 or earlier in LLM_ROOT", f"no Grok example in {llm_root}")
    engine = TensorRTLLM(
        grok_code_root,
        example_root=example,
        dtype="bfloat16",
        weight_only=True,
        tp=8,
        weights_dir=grok_model_root,
        vocab_file=os.path.join(grok_code_root, "tokenizer.model"),
        dataset_dir=llm_datasets_root,
        rouge_dir=llm_rouge_root,
    )
    qualify(engine, GATES, task=TASK)
