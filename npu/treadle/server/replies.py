"""OpenAI's reply formats. A stream's events and a whole reply are built from the same pieces by the same code."""

import abc
import json
import os
import time
from collections.abc import Sequence
from typing import Any

from treadle.engine.sampling.logprobs import Logprob
from treadle.runtime.outputs import Piece
from treadle.server.bodies import Generate
from treadle.text.tokenizer import Tokenizer

_PADDED = 128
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

    def events(self, pieces: Sequence[Piece]) -> str:
        """One for each token, even if its text is held back: clients time tokens by events."""
        events, options = [], self._body.stream_options
        for piece in pieces:
            token_ids = [] if piece.token_id is None else [piece.token_id]
            reason = piece.output.finish_reason if piece.output else None
            self._new_tokens += len(token_ids)
            content = self._piece(piece.text, piece.index not in self._started)
            choice = self._choice(piece.index, content, token_ids, reason, piece.logprobs)
            self._started.add(piece.index)
            rest = self._usage() if options.continuous_usage_stats else ',"usage":null' * options.include_usage
            if options.include_obfuscation:  # So that an event's size does not tell an eavesdropper its token's.
                rest += f',"obfuscation":"{os.urandom(_PADDED // 2).hex()[: -len(choice) % _PADDED]}"'
            events.append(f"{self._chunk_head}{choice}]{rest}}}\n\n")
        return "".join(events)

    def last_events(self) -> str:
        usage = f"{self._chunk_head}]{self._usage()}}}\n\n" if self._body.stream_options.include_usage else ""
        return f"{usage}data: [DONE]\n\n"

    def whole(self, pieces: Sequence[Piece]) -> str:
        choices = []
        for index, output in sorted((piece.index, piece.output) for piece in pieces if piece.output):
            self._new_tokens += len(output.token_ids)
            content = self._content(output.text)
            choices.append(self._choice(index, content, output.token_ids, output.finish_reason, output.logprobs or ()))
        return f"{self._whole_head}{','.join(choices)}]{self._usage()}}}"

    def _choice(self, index: int, content: str, ids: list[int], reason: str | None, scores: Sequence[Logprob]) -> str:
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
    def _logprobs(self, scores: Sequence[Logprob]) -> str:
        """Encodes a token at a time: one call for a long answer would hold the GIL, and with it the engine."""


class CompletionReply(Reply):
    _ID, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def _piece(self, text: str, is_first: bool) -> str:
        return self._content(text)

    def _content(self, text: str) -> str:
        return f'"text":{json.dumps(text)}'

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


class ChatReply(Reply):
    _ID, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _piece(self, text: str, is_first: bool) -> str:
        role = '"role":"assistant",' if is_first else ""
        return f'"delta":{{{role}"content":{json.dumps(text)}}}'

    def _content(self, text: str) -> str:
        return f'"message":{{"role":"assistant","content":{json.dumps(text)},"refusal":null}}'

    def _logprobs(self, scores: Sequence[Logprob]) -> str:
        entries = (
            self._entry(score.token_id, score.logprob) | {"top_logprobs": [self._entry(*each) for each in score.top]}
            for score in scores
        )
        return f'{{"content":[{",".join(map(json.dumps, entries))}],"refusal":null}}'

    def _entry(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        text, raw = self._spelling(token_id)
        return {"token": text, "logprob": logprob, "bytes": list(raw)}
