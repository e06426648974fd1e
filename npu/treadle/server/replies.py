"""OpenAI's reply formats. A stream's events and a whole reply are built from the same deltas by the same code."""

import abc
import json
import time
from collections.abc import Sequence
from typing import Any

from treadle.server.answers import Delta
from treadle.server.bodies import Generate
from treadle.server.logprobs import Score
from treadle.text.tokenizer import Tokenizer

_REASONS = {None: "null", "stop": '"stop"', "length": '"length"'}


class Reply(abc.ABC):
    """Joins strings, since a dict and `json.dumps` for each token would take a visible share of a step."""

    _ID: str
    _WHOLE: str
    _CHUNK: str

    def __init__(self, request_id: str, model: str, body: Generate, prompt_tokens: int, tokenizer: Tokenizer) -> None:
        self._body, self._tokenizer = body, tokenizer
        self._prompt_tokens, self._new_tokens = prompt_tokens, 0
        self._started: set[int] = set()
        self._spellings: dict[int, tuple[str, bytes]] = {}
        head = f'{{"id":"{self._ID}-{request_id}","created":{int(time.time())},"model":{json.dumps(model)},"object":'
        self._whole_head = f'{head}"{self._WHOLE}","choices":['
        self._chunk_head = f'data: {head}"{self._CHUNK}","choices":['

    def events(self, deltas: Sequence[Delta]) -> str:
        """One for each token, even if its text is held back: clients time tokens by events."""
        events = []
        for index, token_id, text, reason, scores in deltas:
            token_ids = [] if token_id is None else [token_id]
            self._new_tokens += len(token_ids)
            choice = self._choice(index, self._piece(text, index not in self._started), token_ids, reason, scores)
            self._started.add(index)
            usage = self._usage() if self._body.stream_options.continuous_usage_stats else ""
            events.append(f"{self._chunk_head}{choice}]{usage}}}\n\n")
        return "".join(events)

    def last_events(self) -> str:
        usage = f"{self._chunk_head}]{self._usage()}}}\n\n" if self._body.stream_options.include_usage else ""
        return f"{usage}data: [DONE]\n\n"

    def whole(self, deltas: Sequence[Delta]) -> str:
        by_choice: list[list[Delta]] = [[] for _ in range(self._body.choice_count())]
        for delta in deltas:
            by_choice[delta.choice].append(delta)
        choices = []
        for index, own in enumerate(by_choice):
            token_ids = [delta.token_id for delta in own if delta.token_id is not None]
            self._new_tokens += len(token_ids)
            content = self._content("".join(delta.text for delta in own))
            scores = [score for delta in own for score in delta.scores]
            choices.append(self._choice(index, content, token_ids, own[-1].finish_reason, scores))
        return f"{self._whole_head}{','.join(choices)}]{self._usage()}}}"

    def _choice(self, index: int, content: str, ids: list[int], reason: str | None, scores: Sequence[Score]) -> str:
        logprobs = self._logprobs(scores) if scores else "null"
        extra = f',"token_ids":{ids}' if self._body.return_token_ids else ""
        return f'{{"index":{index},{content},"logprobs":{logprobs},"finish_reason":{_REASONS[reason]}{extra}}}'

    def _usage(self) -> str:
        prompt, new = self._prompt_tokens, self._new_tokens
        return f',"usage":{{"prompt_tokens":{prompt},"completion_tokens":{new},"total_tokens":{prompt + new}}}'

    def _spelling(self, token_id: int) -> tuple[str, bytes]:
        if token_id not in self._spellings:
            raw = self._tokenizer.token_bytes(token_id)
            try:
                text = raw.decode()
            except UnicodeDecodeError:
                text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
            self._spellings[token_id] = text, raw
        return self._spellings[token_id]

    @abc.abstractmethod
    def _piece(self, text: str, is_first: bool) -> str: ...

    @abc.abstractmethod
    def _content(self, text: str) -> str: ...

    @abc.abstractmethod
    def _logprobs(self, scores: Sequence[Score]) -> str:
        """Encodes a token at a time: one call for a long answer would hold the GIL, and with it the engine."""


class CompletionReply(Reply):
    _ID, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def _piece(self, text: str, is_first: bool) -> str:
        return self._content(text)

    def _content(self, text: str) -> str:
        return f'"text":{json.dumps(text)}'

    def _logprobs(self, scores: Sequence[Score]) -> str:
        tokens = json.dumps([self._spelling(score.token_id)[0] for score in scores])
        own, offsets = json.dumps([score.logprob for score in scores]), [score.offset for score in scores]
        top = ",".join(json.dumps(self._alternatives(score)) for score in scores)
        return f'{{"tokens":{tokens},"token_logprobs":{own},"top_logprobs":[{top}],"text_offset":{offsets}}}'

    def _alternatives(self, score: Score) -> dict[str, float] | None:
        if score.logprob is None:
            return None
        alternatives: dict[str, float] = {}
        for token_id, logprob in [*score.top, (score.token_id, score.logprob)]:
            alternatives.setdefault(self._spelling(token_id)[0], logprob)  # Of two that are spelt alike, the likelier.
        return alternatives


class ChatReply(Reply):
    _ID, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _piece(self, text: str, is_first: bool) -> str:
        role = '"role":"assistant",' if is_first else ""
        return f'"delta":{{{role}"content":{json.dumps(text)}}}'

    def _content(self, text: str) -> str:
        return f'"message":{{"role":"assistant","content":{json.dumps(text)},"refusal":null}}'

    def _logprobs(self, scores: Sequence[Score]) -> str:
        entries = (
            self._entry(score.token_id, score.logprob) | {"top_logprobs": [self._entry(*each) for each in score.top]}
            for score in scores
        )
        return f'{{"content":[{",".join(map(json.dumps, entries))}],"refusal":null}}'

    def _entry(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        text, raw = self._spelling(token_id)
        return {"token": text, "logprob": logprob, "bytes": list(raw)}
