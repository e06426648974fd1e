"""OpenAI's /v1/completions."""

import json
from collections.abc import Sequence
from typing import Any

import pydantic

from treadle.engine.sampling.logprobs import Logprob
from treadle.runtime.outputs import Output, Piece
from treadle.server import config
from treadle.server.dialects.choices import Choices, ChoicesReply, TopCount


class Completion(Choices):
    harmless = Choices.harmless | {"suffix": ("",)}
    prompt_param = "prompt"
    prompt: list[Any]
    """Of strings or of lists of token ids, whichever form it came in."""
    echo: bool = False
    logprobs: TopCount | None = None

    @pydantic.field_validator("prompt", mode="before")
    @classmethod
    def _list_of_prompts(cls, prompt: Any) -> Any:
        # By hand, because a union would report each of a million wrong items for each of its members.
        if isinstance(prompt, str) or _is_ids(prompt):
            return [prompt]
        if not (isinstance(prompt, list) and all(isinstance(each, str) or _is_ids(each) for each in prompt)):
            raise ValueError("it must be text, token ids, or a list of either")
        if len(prompt) > config.MAX_PROMPTS:
            raise ValueError(f"it holds {len(prompt)} prompts, and the limit is {config.MAX_PROMPTS}")
        return prompt

    def choice_count(self) -> int:
        return self.n * len(self.prompt)

    def alternatives(self) -> int | None:
        return self.logprobs


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)


class CompletionReply(ChoicesReply[Completion]):
    _ID, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def _delta(self, piece: Piece) -> str:
        return f'"text":{json.dumps(piece.text)}'

    def _content(self, output: Output) -> str:
        return f'"text":{json.dumps(output.text)}'

    def _logprobs(self, scores: Sequence[Logprob]) -> str:
        tokens = json.dumps([self._spelling(score.token_id)[0] for score in scores])
        own, offsets = json.dumps([score.logprob for score in scores]), [score.offset for score in scores]
        top = ",".join(json.dumps(self._alternatives(score)) for score in scores)
        return f'{{"tokens":{tokens},"token_logprobs":{own},"top_logprobs":[{top}],"text_offset":{offsets}}}'

    def _alternatives(self, score: Logprob) -> dict[str, float] | None:
        if score.logprob is None:
            return None
        alternatives: dict[str, float] = {}
        for token_id, logprob in [*score.top, (score.token_id, score.logprob)]:
            alternatives.setdefault(self._spelling(token_id)[0], logprob)  # Of two that are spelt alike, the likelier.
        return alternatives
