"""`LLM`: text in, text out."""

import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from treadle.config.options import Options, PathLike
from treadle.config.sampling import Sampling
from treadle.engine.sampling.logprobs import Logprob
from treadle.runtime.joint_calls import JointCalls
from treadle.runtime.outputs import Output, Piece, ToolCall, ToolCallDelta
from treadle.runtime.prompts import Prompt
from treadle.runtime.runtime import Runtime
from treadle.runtime.settings import resolve
from treadle.text.conversation import Conversation, Message
from treadle_common.errors import UserError

Samplings = Sampling | Sequence[Sampling] | None
Conversations = Iterable[Sequence[Message]] | Sequence[Message]
_Asked = str | Iterable[Prompt | Conversation]
_Event = TypeVar("_Event", Output, Piece)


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
        return _outputs(self._stream(prompts, sampling))

    def stream(self, prompts: str | Iterable[Prompt], sampling: Samplings = None) -> Generator[Piece, None, None]:
        """As `generate`, but yields a piece for each new token. Closing the generator cancels what is unfinished."""
        return self._stream(prompts, sampling)

    def chat(self, conversations: Conversations, sampling: Samplings = None, **asked: Any) -> list[Output]:
        """The assistant's next message in each conversation, which is a list of messages as OpenAI spells them.

        The keywords are `tools`, `tool_choice`, `parallel_tool_calls`, `chat_template_kwargs`, `reasoning_effort` and
        `continue_final_message`.
        """
        return _outputs(self.stream_chat(conversations, sampling, **asked))

    def stream_chat(
        self, conversations: Conversations, sampling: Samplings = None, **asked: Any
    ) -> Generator[Piece, None, None]:
        """As `chat`, but yields a piece for each new token."""
        given: list[Any] = list(conversations)
        given = [given] if given and isinstance(given[0], Mapping) else given
        # Made as they are read, so that on several ranks all learn of a bad one.
        return self._stream((Conversation(messages, **asked) for messages in given), sampling)

    def logits(self, prompt: Prompt) -> torch.Tensor:
        """Float32 `[tokens, vocabulary]`, through the kernels and cache that generation uses."""

        self._runtime.check_generates()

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

    def embed(
        self, texts: str | Iterable[Prompt], *, prompt_name: str | None = None, dimensions: int | None = None
    ) -> torch.Tensor:
        """Float32 `[texts, width]`, pooled and normalised as the checkpoint says. A text may be token ids."""
        embeddings = functools.partial(
            self._runtime.embedder.embeddings, prompt_name=prompt_name, dimensions=dimensions
        )
        embeddings([])  # Bad keywords are refused even if there is no text.
        rows = list(self._runtime.pooled(_listed(texts), embeddings))
        return torch.from_numpy(np.array(rows, np.float32).reshape(-1, dimensions or self._runtime.embedder.width))

    def rerank(self, query: str, texts: str | Iterable[str]) -> list[float]:
        """For each text, the reranker's own score, before any sigmoid."""
        scores = functools.partial(self._runtime.embedder.scores, query)
        scores([])
        return [row.item() for row in self._runtime.pooled(_listed(texts), scores)]

    def encode(self, text: str) -> list[int]:
        """The token ids that `generate` makes of a prompt."""
        return self._prompts.tokenizer.encode(text)

    def chat_prompt(self, messages: Sequence[Message]) -> list[int]:
        """The prompt that asks for the assistant's next message, by the model's chat template."""
        return self._prompts.chat(messages)

    def _stream(self, prompts: _Asked, sampling: Samplings) -> Generator[Piece, None, None]:
        if self._joint:
            return self._joint_stream(self._joint, prompts, sampling)
        return self._runtime.stream(self._runtime.requests(prompts, sampling))

    def _joint_stream(self, joint: JointCalls, prompts: _Asked, sampling: Samplings) -> Generator[Piece, None, None]:
        runtime = self._runtime

        def own_call() -> list[Any]:
            given = [prompts] if isinstance(prompts, str) else list(prompts)
            return [
                (vars(prompt) if isinstance(prompt, Conversation) else request.token_ids, vars(request.sampling))
                for prompt, request in zip(given, runtime.requests(given, sampling), strict=True)
            ]

        def work() -> Iterator[Any]:
            joined = [each for call in calls for each in call]
            given = [Conversation(**prompt) if isinstance(prompt, dict) else prompt for prompt, _ in joined]
            requests = runtime.requests(given, [Sampling(**fields) for _, fields in joined])
            return map(dataclasses.asdict, runtime.stream(requests))

        with joint.gather(own_call) as (calls, own), contextlib.closing(joint.relay(work)) as pieces:
            first = sum(map(len, calls[:own]))
            try:
                for fields in pieces:
                    if 0 <= (index := fields["index"] - first) < len(calls[own]):
                        output = fields["output"] and _restored(Output, fields["output"], ToolCall)
                        yield _restored(Piece, fields | {"index": index, "output": output}, ToolCallDelta)
            except GeneratorExit:
                # The others still need this rank, unless it leads and they have only its own prompts.
                if joint.ranks.rank or len(calls) > 1:
                    collections.deque(pieces, maxlen=0)


def _listed(texts: str | Iterable[Any]) -> list[Any]:
    if not isinstance(texts, Iterable) or isinstance(texts, Mapping):
        raise UserError(f"texts must be a string or a list, not {type(texts).__name__}")
    return [texts] if isinstance(texts, str) else list(texts)


def _outputs(pieces: Iterable[Piece]) -> list[Output]:
    outputs = {piece.index: piece.output for piece in pieces if piece.output}
    return [outputs[index] for index in range(len(outputs))]


def _logprob(fields: dict[str, Any]) -> Logprob:
    return Logprob(fields["token_id"], fields["offset"], fields["logprob"], list(map(tuple, fields["top"])))


def _restored(kind: type[_Event], fields: dict[str, Any], call_kind: type) -> _Event:
    """From the plain values in which it came from rank 0."""
    fields = dict(fields)
    calls = [call_kind(**call) for call in fields["tool_calls"]]
    fields["tool_calls"] = tuple(calls) if kind is Piece else calls
    if fields["logprobs"]:
        fields["logprobs"] = list(map(_logprob, fields["logprobs"]))
    if cut := fields.get("cut_call"):
        fields["cut_call"] = ToolCallDelta(**cut)
    return kind(**fields)


_keywords = dict(inspect.signature(Options).parameters)
_model = _keywords.pop("model").replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
LLM.__signature__ = inspect.Signature([_model, *_keywords.values()])  # type: ignore[attr-defined]
