"""From a checked body to the runtime's requests. It tokenises and compiles, so it runs off the event loop."""

from typing import Any, NamedTuple

from treadle.config.sampling import Sampling
from treadle.runtime.prompts import TooLong, Turn
from treadle.runtime.requests import Decoding, Generation
from treadle.runtime.runtime import Runtime
from treadle.server import config
from treadle.server.dialects.bodies import Conversing, Generate
from treadle.server.dialects.completions import Completion
from treadle.server.dialects.tokens import Detokenize, Tokenize
from treadle.server.errors import OVERFLOW, ApiError
from treadle_common.errors import UserError

_COMPLETION_TOKENS = 16  # OpenAI's default. A chat's is all that fits.


class _Given(NamedTuple):
    token_ids: list[int]
    echo: str | None = None
    turn: Turn | None = None


class Intake:
    def __init__(self, runtime: Runtime) -> None:
        self._prompts, self._defaults = runtime.prompts, runtime.sampling_defaults
        if not runtime.source.spec.pooling:
            _ = self._prompts.grammars  # Now, and not in a second for which no stream would move.

    def requests(self, body: Generate) -> list[Generation]:
        """`n` for each prompt, in the order of their indices."""
        context, top = self._prompts.context, body.alternatives()
        try:
            if isinstance(body, Completion):
                default, given = _COMPLETION_TOKENS, [self._prompt(body, index) for index in range(len(body.prompt))]
            else:
                default, given = context, [self._turn(body)]
        except TooLong as error:  # So long that it was not counted.
            raise ApiError(f"{body.overflow(None, context)}; {error}", body.prompt_param, OVERFLOW) from error
        most = self._defaults.get("max_new_tokens", default) if (asked := body.asked_tokens()) is None else asked
        if top is not None:
            scored = sum(min(len(ids) + most, context) - len(ids) * (echo is None) for ids, echo, _ in given)
            if (count := scored * body.n * (top + 1)) > config.MAX_LOGPROBS:
                problem = f"the reply could hold {count} logprobs, and the limit is {config.MAX_LOGPROBS}"
                raise ApiError(f"{problem}; ask for fewer tokens, prompts or alternatives", "logprobs")

        decoding = self._decoding(body, max(most, 1), given[0].turn)
        return [
            Generation(index * body.n + choice, ids, decoding, choice=choice, echo=echo, wants_tokens=most > 0)
            for index, (ids, echo, _) in enumerate(given)
            for choice in range(body.n)
        ]

    def tokenize(self, body: Tokenize) -> dict[str, Any]:
        if body.messages and body.prompt is None:
            tokens = self._prompts.chat(body.conversation())
        elif body.prompt is not None and not (body.messages or body.tools):
            tokens = self._prompts.encode(body.prompt, "the prompt", body.add_special_tokens, must_fit=False)
        else:
            raise ApiError("give either prompt or messages", "prompt")
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self._prompts.context}

    def count_tokens(self, body: Conversing) -> dict[str, Any]:
        return {"input_tokens": len(self._prompts.chat(body.conversation()))}

    def detokenize(self, body: Detokenize) -> dict[str, Any]:
        self._prompts.check_ids(body.tokens, "tokens")
        return {"prompt": self._prompts.tokenizer.decode(body.tokens, keep_special=True)}

    def _decoding(self, body: Generate, max_new_tokens: int, turn: Turn | None) -> Decoding:
        self._prompts.check_ids(list(body.logit_bias), "logit_bias")
        self._prompts.check_ids(body.stop_token_ids, "stop_token_ids")
        if body.ignore_eos and (params := body.constraints()):
            raise ApiError(f"ignore_eos cannot go with {params[0]}, which ends the answer", "ignore_eos")
        fields = {name: value for name, value in body if name in Sampling.__dataclass_fields__}
        fields |= {name: value for name, value in self._defaults.items() if name not in body.model_fields_set}
        fields |= {
            "adapter": body.model if body.model in self._prompts.adapters else None,
            "max_new_tokens": max_new_tokens,
            "top_k": fields["top_k"] if 0 < fields["top_k"] < self._prompts.vocabulary else 0,
            "stop": [stop for stop in body.stop if stop],
            "logprobs": body.alternatives(),
        }
        if schema := body.answer_schema():
            fields |= {"json_schema": schema.definition, "strict": schema.strict}
        sampling = Sampling(**fields)
        try:
            return Decoding(sampling, self._prompts, turn)
        except UserError as error:  # All else has been checked.
            params = body.constraints()
            if len(params) != 1:
                raise
            raise ApiError(f"{params[0]}: {error}", params[0]) from error

    def _turn(self, body: Generate) -> _Given:
        assert isinstance(body, Conversing)
        turn = self._prompts.turn(body.conversation())
        return _Given(self._fitted(body, turn.token_ids, "the conversation"), turn=turn)

    def _prompt(self, body: Completion, index: int) -> _Given:
        prompt, name = body.prompt[index], f"prompt {index}" if len(body.prompt) > 1 else "the prompt"
        is_text = isinstance(prompt, str)
        ids = self._fitted(body, self._prompts.encode(prompt, name) if is_text and prompt else list(prompt), name)
        if not body.echo:
            return _Given(ids)
        return _Given(ids, prompt if is_text else self._prompts.tokenizer.decode(ids, keep_special=True))

    def _fitted(self, body: Generate, ids: list[int], name: str) -> list[int]:
        asked, context = body.asked_tokens(), self._prompts.context
        room = asked if asked is not None and body.length_must_fit else 1
        if len(ids) + room > context:
            problem = f"{name} has {len(ids)} tokens and the answer needs {room}, but the context holds {context}"
            cure = "shorten it, or lower max_tokens" if room > 1 else "shorten it"
            raise ApiError(f"{body.overflow(len(ids), context)}; {problem}; {cure}", body.prompt_param, OVERFLOW)
        return self._prompts.token_ids(ids, name, room)
