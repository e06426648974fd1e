"""From a checked body to the runtime's requests. It tokenises and compiles, so it runs off the event loop."""

from typing import Any, NamedTuple

from treadle.config.sampling import Sampling
from treadle.runtime.prompts import Prompts
from treadle.runtime.requests import Decoding, Generation
from treadle.server import config
from treadle.server.bodies import Chat, Completion, Detokenize, Tokenize
from treadle.server.errors import ApiError
from treadle_common.errors import UserError

_COMPLETION_TOKENS = 16  # OpenAI's default. A chat's is all that fits.


class _Given(NamedTuple):
    token_ids: list[int]
    echo: str | None


class Intake:
    def __init__(self, prompts: Prompts) -> None:
        self._prompts = prompts
        _ = prompts.grammars  # Now, and not in a second for which no stream would move.

    def requests(self, body: Completion | Chat) -> list[Generation]:
        """`n` for each prompt, in the order of their indices."""
        prompts, asked = self._prompts, body.asked_tokens()
        if isinstance(body, Chat):
            if body.top_logprobs and not body.logprobs:
                raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
            default, top = prompts.context, body.top_logprobs if body.logprobs else None
            conversation = prompts.chat([message.for_template() for message in body.messages], must_fit=True)
            given = [_Given(self._fitted(conversation, "the conversation", "messages", asked), None)]
        else:
            default, top = _COMPLETION_TOKENS, body.logprobs
            given = [self._prompt(body, index) for index in range(len(body.prompt))]
        most = default if asked is None else asked
        if top is not None:
            scored = sum(min(len(ids) + most, prompts.context) - len(ids) * (echo is None) for ids, echo in given)
            if (count := scored * body.n * (top + 1)) > config.MAX_LOGPROBS:
                problem = f"the reply could hold {count} logprobs, and the limit is {config.MAX_LOGPROBS}"
                raise ApiError(f"{problem}; ask for fewer tokens, prompts or alternatives", "logprobs")

        decoding = self._decoding(body, max(most, 1), top)
        return [
            Generation(
                index * body.n + choice, ids, decoding, choice=choice, echo=echo, wants_tokens=most > 0
            ).as_reply(isinstance(body, Chat))
            for index, (ids, echo) in enumerate(given)
            for choice in range(body.n)
        ]

    def tokenize(self, body: Tokenize) -> dict[str, Any]:
        if body.messages and body.prompt is None:
            tokens = self._prompts.chat([message.for_template() for message in body.messages])
        elif body.prompt is not None and not body.messages:
            tokens = self._prompts.encode(body.prompt, "the prompt", body.add_special_tokens, must_fit=False)
        else:
            raise ApiError("give either prompt or messages", "prompt")
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self._prompts.context}

    def detokenize(self, body: Detokenize) -> dict[str, Any]:
        self._prompts.check_ids(body.tokens, "tokens")
        return {"prompt": self._prompts.tokenizer.decode(body.tokens, keep_special=True)}

    def _decoding(self, body: Completion | Chat, max_new_tokens: int, logprobs: int | None) -> Decoding:
        self._prompts.check_ids(list(body.logit_bias), "logit_bias")
        self._prompts.check_ids(body.stop_token_ids, "stop_token_ids")
        schema = body.response_format.definition() if body.response_format else None
        if (schema is not None or body.regex is not None) and body.ignore_eos:
            raise ApiError(
                "ignore_eos cannot go with a JSON response_format or a regex, which ends the answer", "ignore_eos"
            )
        fields: dict[str, Any] = {name: value for name, value in body if name in Sampling.__dataclass_fields__} | {
            "max_new_tokens": max_new_tokens,
            "top_k": body.top_k if 0 < body.top_k < self._prompts.vocabulary else 0,
            "stop": [stop for stop in body.stop if stop],
            "json_schema": schema,
            "logprobs": logprobs,
        }
        try:
            return Decoding(Sampling(**fields), self._prompts)
        except UserError as error:  # All else has been checked.
            param = "regex" if schema is None else "response_format"
            raise ApiError(f"{param}: {error}", param) from error

    def _prompt(self, body: Completion, index: int) -> _Given:
        prompt, name = body.prompt[index], f"prompt {index}" if len(body.prompt) > 1 else "the prompt"
        is_text = isinstance(prompt, str)
        ids = self._prompts.encode(prompt, name) if is_text and prompt else list(prompt)
        ids = self._fitted(ids, name, "prompt", body.asked_tokens())
        if not body.echo:
            return _Given(ids, None)
        return _Given(ids, prompt if is_text else self._prompts.tokenizer.decode(ids, keep_special=True))

    def _fitted(self, ids: list[int], name: str, param: str, asked: int | None) -> list[int]:
        """A length that was asked for must fit. A default one is cut at the end of the context."""
        room, context = 1 if asked is None else asked, self._prompts.context
        if len(ids) + room > context:
            problem = f"{name} has {len(ids)} tokens and the answer needs {room}, but the context holds {context}"
            raise ApiError(f"{problem}; shorten it, or lower max_tokens", param, "context_length_exceeded")
        return self._prompts.token_ids(ids, name, room)
