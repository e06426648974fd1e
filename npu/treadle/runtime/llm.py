"""`LLM`: text in, text out."""

import collections
import contextlib
import dataclasses
import inspect
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from treadle.config.options import Options, PathLike
from treadle.config.sampling import Sampling
from treadle.engine.sampling.logprobs import Logprob
from treadle.runtime.joint_calls import JointCalls
from treadle.runtime.outputs import Output, Piece
from treadle.runtime.prompts import Prompt
from treadle.runtime.runtime import Runtime
from treadle.runtime.settings import resolve

Samplings = Sampling | Sequence[Sampling] | None


class LLM:
    """A loaded model and its engine. The keywords mirror the flags; docs/python.md lists them.

    Calls from several threads share the engine's batches. With several ranks, every rank makes each call.
    """

    def __init__(self, model: PathLike | None = None, **options: Any) -> None:
        # None and "auto" mean the default of any keyword.
        options = {
            name: value for name, value in options.items() if value not in (None, "auto") or name not in vars(Options())
        }
        self._runtime = runtime = Runtime(resolve(Options(model=model, **options)))
        self._prompts, self._joint = runtime.prompts, runtime.executor and JointCalls(runtime.executor)

    @property
    def max_context(self) -> int:
        """The most tokens in a prompt and its continuation together."""
        return self._prompts.context

    def generate(self, prompts: str | Iterable[Prompt], sampling: Samplings = None) -> list[Output]:
        """Continues each prompt, which is text or token ids. `sampling` is for all of them, or a list of one each."""
        outputs = {piece.index: piece.output for piece in self.stream(prompts, sampling) if piece.output}
        return [outputs[index] for index in range(len(outputs))]

    def stream(self, prompts: str | Iterable[Prompt], sampling: Samplings = None) -> Generator[Piece, None, None]:
        """As `generate`, but yields a piece for each new token. Closing the generator cancels what is unfinished."""
        if self._joint:
            return self._joint_stream(self._joint, prompts, sampling)
        return self._runtime.stream(self._runtime.requests(prompts, sampling))

    def logits(self, prompt: Prompt) -> torch.Tensor:
        """Float32 `[tokens, vocabulary]`, through the kernels and cache that generation uses."""

        def token_ids() -> list[int]:
            return self._prompts.token_ids(prompt, "the prompt", room=0)

        if not (joint := self._joint):
            return self._runtime.logits(token_ids())
        with joint.gather(token_ids) as (prompts, own):
            results = [
                torch.empty(len(each), self._prompts.vocabulary, dtype=torch.float32, device="cpu") for each in prompts
            ]

            def score() -> Iterator[None]:
                results[:] = map(self._runtime.logits, prompts)
                yield

            list(joint.relay(score))
            for logits in results:
                joint.ranks.broadcast(logits)
            return results[own]

    def encode(self, text: str) -> list[int]:
        """The token ids that `generate` makes of a prompt."""
        return self._prompts.tokenizer.encode(text)

    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The prompt that asks for the assistant's next message, by the model's chat template."""
        return self._prompts.chat(messages)

    def _joint_stream(
        self, joint: JointCalls, prompts: str | Iterable[Prompt], sampling: Samplings
    ) -> Generator[Piece, None, None]:
        runtime = self._runtime

        def own_call() -> list[Any]:
            return [(each.token_ids, vars(each.sampling)) for each in runtime.requests(prompts, sampling)]

        def work() -> Iterator[Any]:
            joined = [each for call in calls for each in call]
            requests = runtime.requests([ids for ids, _ in joined], [Sampling(**fields) for _, fields in joined])
            return map(dataclasses.asdict, runtime.stream(requests))

        with joint.gather(own_call) as (calls, own), contextlib.closing(joint.relay(work)) as pieces:
            first = sum(map(len, calls[:own]))
            try:
                for fields in pieces:
                    if 0 <= (index := fields["index"] - first) < len(calls[own]):
                        output = fields["output"] and Output(**_restored(fields["output"]))
                        yield dataclasses.replace(Piece(**_restored(fields)), index=index, output=output)
            except GeneratorExit:
                # The others still need this rank, unless it leads and they have only its own prompts.
                if joint.ranks.rank or len(calls) > 1:
                    collections.deque(pieces, maxlen=0)


def _restored(fields: dict[str, Any]) -> dict[str, Any]:
    scores = fields["logprobs"]
    return fields | {"logprobs": scores and [Logprob(**each | {"top": [*map(tuple, each["top"])]}) for each in scores]}


_keywords = dict(inspect.signature(Options).parameters)
_model = _keywords.pop("model").replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
LLM.__signature__ = inspect.Signature([_model, *_keywords.values()])  # type: ignore[attr-defined]
