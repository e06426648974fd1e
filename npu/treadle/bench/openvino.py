"""The second peer: OpenVINO GenAI, in this process, on the GGUF file that llama.cpp runs."""

import importlib
import time
from pathlib import Path
from typing import Any

import numpy as np

from treadle_common.errors import UserError


class OpenVino:
    def __init__(self, gguf: Path, threads: int, vocabulary: int) -> None:
        try:
            self._genai, self._core = map(importlib.import_module, ("openvino_genai", "openvino"))
        except ImportError as error:
            raise UserError(f"OpenVINO cannot be imported ({error}); pip install openvino-genai") from error
        try:
            self._pipeline = self._genai.LLMPipeline(str(gguf), "CPU", INFERENCE_NUM_THREADS=threads)
        except (RuntimeError, LookupError) as error:  # The second, for an architecture that it lacks.
            reason = str(error).strip().rpartition("\n")[2]
            raise UserError(f"OpenVINO cannot run {gguf}: {reason}") from error
        self._vocabulary, self._random = vocabulary, np.random.default_rng()
        self._generate(1, 32, 2)  # The warm-up.

    def prefill(self, tokens: int) -> list[float]:
        start = time.perf_counter()
        self._generate(1, tokens, 1)
        return [tokens / (time.perf_counter() - start)]

    def decode(self, tokens: int, batch_size: int = 1, context: int = 0) -> list[float]:
        metrics = self._generate(batch_size, context or 1, tokens + 1).perf_metrics
        milliseconds = metrics.get_generate_duration().mean - metrics.get_ttft().mean
        return [batch_size * tokens / milliseconds * 1000]

    def _generate(self, batch_size: int, prompt_tokens: int, new_tokens: int) -> Any:
        """From fresh token ids, which it cannot find in its cache."""
        ids = self._random.integers(self._vocabulary, size=(batch_size, prompt_tokens))
        inputs = self._genai.TokenizedInputs(self._core.Tensor(ids), self._core.Tensor(np.ones_like(ids)))
        return self._pipeline.generate(inputs, max_new_tokens=new_tokens, ignore_eos=True, do_sample=False)
