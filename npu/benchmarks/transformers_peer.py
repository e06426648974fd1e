"""The peer for unquantised models: transformers, which on a GPU is compiled."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from treadle_common.errors import UserError


class TransformersPeer:
    """A model in the shape of a folder's config.json. Its weights are random, which a dense model's speed ignores."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        try:
            import transformers
        except ImportError as error:
            raise UserError("this peer needs transformers; pip install transformers") from error
        self._library: Any = transformers
        config = self._library.AutoConfig.from_pretrained(folder)
        with device:
            self._model = self._library.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        self._model.generation_config.eos_token_id = None
        self.version: str = transformers.__version__
        self.is_compiled = False
        """Whether the latest workload uses torch.compile."""

    def decoder(self, batch_size: int, tokens: int) -> Callable[[], float]:
        """A warmed-up workload, which returns the batch's new tokens a second, from prompts of one token."""
        model = self._model
        torch.compiler.reset()  # After another batch size, it would compile for any size, which is slower.
        # One cache for every run, because the compiled graph holds its address.
        cache = self._library.StaticCache(config=model.config, max_cache_len=1 + tokens)

        def decode() -> float:
            prompts = torch.randint(model.config.vocab_size, (batch_size, 1), device=model.device)
            settings = {"attention_mask": torch.ones_like(prompts), "do_sample": False, "max_new_tokens": tokens}
            start = time.perf_counter()
            new_tokens: int = model.generate(prompts, past_key_values=cache, **settings).cpu()[:, 1:].numel()
            seconds = time.perf_counter() - start
            cache.reset()
            return new_tokens / seconds

        decode()  # Compiles,
        decode()  # and records its CUDA graph.
        self.is_compiled = hasattr(model, "_compiled_call")  # `generate` chooses.
        return decode

    def prefiller(self, tokens: int) -> Callable[[], float]:
        """A warmed-up workload, which returns prompt tokens a second up to the first new token. It fills no cache."""
        model = self._model
        torch.compiler.reset()
        self.is_compiled = model.device.type == "cuda"
        forward = torch.compile(model.forward, dynamic=False, disable=not self.is_compiled)

        @torch.no_grad()
        def prefill() -> float:
            prompt = torch.randint(model.config.vocab_size, (1, tokens), device=model.device)
            start = time.perf_counter()
            forward(prompt, use_cache=False, logits_to_keep=1).logits.argmax().item()
            return tokens / (time.perf_counter() - start)

        prefill()
        return prefill
