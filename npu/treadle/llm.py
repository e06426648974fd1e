"""`LLM`: text in, text out."""

import collections
import contextlib
import os
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence

import torch

from treadle.engine.request import Request
from treadle.outputs import Output, Piece
from treadle.prompts import Prompt
from treadle.requests import Generation, Scoring
from treadle.runtime import Runtime
from treadle.settings import BackendName, Device, Dtype, ExeMode, Quant, Sampling, Settings
from treadle_common.errors import UserError


class LLM:
    """A loaded model and its engine. The keywords mirror the flags; docs/python.md lists them.

    Calls from several threads share the engine's batches.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        vocab_file: str | os.PathLike[str] | None = None,
        quant: Quant = "auto",
        dtype: Dtype = "auto",
        device: Device = "auto",
        backend: BackendName = "auto",
        exe_mode: ExeMode = "replay",
        threads: int | None = None,
        max_context: int | None = None,
        kv_cache_bytes: int | None = None,
        max_batch_size: int = 64,
        max_step_tokens: int = 512,
    ) -> None:
        settings = Settings(
            quant=quant,
            dtype=dtype,
            device=device,
            backend=backend,
            exe_mode=exe_mode,
            threads=threads,
            max_context=max_context,
            kv_cache_bytes=kv_cache_bytes,
            max_batch_size=max_batch_size,
            max_step_tokens=max_step_tokens,
        )
        self._runtime = Runtime(model, settings, revision, vocab_file)
        self._prompts, self._engine = self._runtime.prompts, self._runtime.engine
        self._lock = threading.Lock()

    @property
    def max_context(self) -> int:
        """The most tokens in a prompt and its continuation together."""
        return self._prompts.context

    def generate(
        self, prompts: str | Iterable[Prompt], sampling: Sampling | Sequence[Sampling] | None = None
    ) -> list[Output]:
        """Continues each prompt, which is text or token ids. `sampling` is for all of them, or a list of one each."""
        outputs = {piece.index: piece.output for piece in self.stream(prompts, sampling) if piece.output}
        return [outputs[index] for index in range(len(outputs))]

    def stream(
        self, prompts: str | Iterable[Prompt], sampling: Sampling | Sequence[Sampling] | None = None
    ) -> Generator[Piece, None, None]:
        """As `generate`, but yields a piece for each new token. Closing the generator cancels what is unfinished."""
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        samplings = sampling if isinstance(sampling, Sequence) else [sampling or Sampling()] * len(prompts)
        if len(samplings) != len(prompts) or not all(isinstance(each, Sampling) for each in samplings):
            raise UserError(f"sampling must be a Sampling, or a list of one for each of the {len(prompts)} prompts")
        pieces: collections.deque[Piece] = collections.deque()
        requests = [
            Generation(
                index,
                self._prompts.token_ids(prompt, f"prompt {index + 1}" if len(prompts) > 1 else "the prompt", room=1),
                samplings[index],
                context=self.max_context,
                eos_ids=self._prompts.eos_ids,
                tokenizer=self._prompts.tokenizer,
                pieces=pieces,
            )
            for index, prompt in enumerate(prompts)
        ]

        def drain() -> Generator[Piece, None, None]:
            with contextlib.closing(self._drive(requests)) as steps:
                for _ in steps:
                    while pieces:
                        yield pieces.popleft()

        return drain()

    def logits(self, prompt: Prompt) -> torch.Tensor:
        """Float32 `[tokens, vocabulary]`, through the kernels and cache that generation uses."""
        token_ids = self._prompts.token_ids(prompt, "the prompt", room=0)
        logits = torch.empty(len(token_ids), self._prompts.vocabulary, dtype=torch.float32, device="cpu")
        collections.deque(self._drive([Scoring(token_ids, logits.numpy())]), maxlen=0)
        return logits

    def encode(self, text: str) -> list[int]:
        """The token ids that `generate` makes of a prompt."""
        return self._prompts.tokenizer.encode(text)

    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The prompt that asks for the assistant's next message, by the model's chat template."""
        return self._prompts.chat(messages)

    def _drive(self, requests: Sequence[Request]) -> Generator[None, None, None]:
        """Steps the engine until the requests are done, and yields after each step."""
        unfinished = collections.deque(requests)
        try:
            with self._lock:
                for request in requests:
                    self._engine.add(request)
            while unfinished:
                with self._lock:
                    if not unfinished[0].done:
                        self._engine.step()
                    while unfinished and unfinished[0].done:
                        if error := unfinished.popleft().error:
                            raise error
                yield
        finally:
            self._engine.cancel(unfinished)
