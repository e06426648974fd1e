"""`LLM`: text in, text out."""

import collections
import contextlib
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence

import torch

from treadle.configure import PathLike, configure
from treadle.engine.request import Request
from treadle.joint_calls import Job, JointCalls
from treadle.outputs import Output, Piece
from treadle.prompts import Prompt
from treadle.requests import Generation, Scoring
from treadle.runtime import Runtime
from treadle.settings import BackendName, Device, DrafterName, Dtype, ExeMode, Quant, Sampling
from treadle_common.errors import UserError


class LLM:
    """A loaded model and its engine. The keywords mirror the flags; docs/python.md lists them.

    Calls from several threads share the engine's batches. With several ranks, every rank makes each call.
    """

    def __init__(
        self,
        model: PathLike | None = None,
        *,
        revision: str | None = None,
        vocab_file: PathLike | None = None,
        recipe: PathLike | None = None,
        set: Sequence[str] = (),
        quant: Quant = "auto",
        dtype: Dtype = "auto",
        device: Device = "auto",
        backend: BackendName = "auto",
        exe_mode: ExeMode = "auto",
        threads: int | None = None,
        max_context: int | None = None,
        kv_cache_bytes: int | None = None,
        max_batch_size: int | None = None,
        max_step_tokens: int | None = None,
        next_n: int | None = None,
        drafter: DrafterName = "auto",
        draft_model_path: PathLike | None = None,
    ) -> None:
        keywords = {name: value for name, value in locals().items() if name not in ("self", "revision", "vocab_file")}
        runtime = Runtime(*configure(**keywords), revision, vocab_file)
        self._attach(runtime, JointCalls(runtime.crew) if runtime.crew else None)

    @classmethod
    def _leading(cls, runtime: Runtime) -> "LLM":
        """For a command, whose other ranks only follow."""
        llm = cls.__new__(cls)
        llm._attach(runtime, None)
        return llm

    def _attach(self, runtime: Runtime, joint: JointCalls | None) -> None:
        self._runtime, self._joint = runtime, joint
        self._prompts, self._engine = runtime.prompts, runtime.engine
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
        if self._joint:
            return self._joint.stream(lambda: self._job(prompts, sampling), self._run)
        steps = self._run(self._job(prompts, sampling))

        def drain() -> Generator[Piece, None, None]:
            with contextlib.closing(steps):
                for pieces in steps:
                    yield from pieces

        return drain()

    def logits(self, prompt: Prompt) -> torch.Tensor:
        """Float32 `[tokens, vocabulary]`, through the kernels and cache that generation uses."""

        def token_ids() -> list[int]:
            return self._prompts.token_ids(prompt, "the prompt", room=0)

        def room_for(token_ids: list[int]) -> torch.Tensor:
            return torch.empty(len(token_ids), self._prompts.vocabulary, dtype=torch.float32, device="cpu")

        def score(token_ids: list[int]) -> torch.Tensor:
            logits = room_for(token_ids)
            collections.deque(self._drive([Scoring(token_ids, logits.numpy())]), maxlen=0)
            return logits

        return self._joint.logits(token_ids, score, room_for) if self._joint else score(token_ids())

    def encode(self, text: str) -> list[int]:
        """The token ids that `generate` makes of a prompt."""
        return self._prompts.tokenizer.encode(text)

    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The prompt that asks for the assistant's next message, by the model's chat template."""
        return self._prompts.chat(messages)

    def _job(self, prompts: str | Iterable[Prompt], sampling: Sampling | Sequence[Sampling] | None) -> Job:
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        sampling = self._runtime.settings.sampling if sampling is None else sampling
        samplings = sampling if isinstance(sampling, Sequence) else [sampling] * len(prompts)
        if len(samplings) != len(prompts) or not all(isinstance(each, Sampling) for each in samplings):
            raise UserError(f"sampling must be a Sampling, or a list of one for each of the {len(prompts)} prompts")
        names = [f"prompt {index + 1}" for index in range(len(prompts))] if len(prompts) > 1 else ["the prompt"]
        return [
            (self._prompts.token_ids(self._prompts.cut(prompt, self._runtime.settings.prompt_cap), name, room=1), each)
            for prompt, name, each in zip(prompts, names, samplings, strict=False)
        ]

    def _run(self, job: Job) -> Generator[list[Piece], None, None]:
        """Each step's pieces."""
        prompts, pieces = self._prompts, collections.deque[Piece]()
        requests = [
            Generation(
                index,
                token_ids,
                sampling,
                context=prompts.context,
                eos_ids=prompts.eos_ids,
                tokenizer=prompts.tokenizer,
                pieces=pieces,
            )
            for index, (token_ids, sampling) in enumerate(job)
        ]
        with contextlib.closing(self._drive(requests)) as steps:
            for _ in steps:
                yield [pieces.popleft() for _ in range(len(pieces))]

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
            if self._runtime.trace:
                self._runtime.trace.save()
